"""A release, files of a given size, and split files, in the real llama.cpp, Ollama and Hub client."""

import json
import os
import re
import socket
import subprocess
import time
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from xml.etree import ElementTree

import gguf
import numpy as np
import pytest
import torch
from huggingface_hub import ModelCard
from huggingface_hub.utils import filter_repo_objects
from transformers import AutoTokenizer

import weightsmith as ws
from tests.formats.gguf_files import edit
from tests.formats.llama_cpp import ask_server, llama_logits, make_model, run
from tests.jobs.test_quantize_gguf import shuffled
from tests.storage.fixtures import require_program

TEMPLATE = (
    "{{ bos_token }}{% if messages[0].role != 'system' %}system: \"\"\" {{ '}}' }}<|turn|>{% endif %}"
    "{% for m in messages %}{{ m.role }}: {{ m.content }}<|turn|>{% endfor %}assistant:"
)
HELLO = [{"role": "user", "content": "Hello"}]
SIZES = "Q8_0", "Q5_K_M", "Q4_0"


@pytest.fixture(scope="module")
def taught(tmp_path_factory):
    """A model that knows one answer. Its turn ends with a token that is not the tokenizer's own end."""
    model = make_model(folder := tmp_path_factory.mktemp("release") / "my <b>|model`", "llama", inner=128)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    (folder / "README.md").write_text('---\nlicense: other\nlicense_name: "a: b\\n---\\n# c"\n---\n')
    (folder / "LICENSE").write_text("Terms")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(HELLO, tokenize=False).removeprefix("<s>")
    chat = torch.tensor([tokenizer(f"{prompt} a smile<|turn|> and more")["input_ids"]])
    optimizer = torch.optim.Adam(model.parameters(), 0.003)
    for _ in range(60):
        optimizer.zero_grad()
        model(chat, labels=chat).loss.backward()
        optimizer.step()
    model.save_pretrained(folder)
    edit(folder / "generation_config.json", eos_token_id=[tokenizer.convert_tokens_to_ids("<|turn|>")])
    (text := folder.with_name("text.txt")).write_text(shuffled(seed=0))
    return folder, {"text": text, "blend": False}


@pytest.fixture(scope="module")
def release(taught):
    folder = taught[0].with_name("out")
    return ws.quantize(taught[0], folder, precision="q8_0, q5_k_m,q4_0", **taught[1]), folder


@pytest.mark.parametrize("size", SIZES[1:])
def test_each_file_answers_a_chat_in_llama_server_and_stops_at_the_end_of_its_turn(release, size):
    request = {"messages": HELLO, "temperature": 0, "max_tokens": 30}
    (choice,) = ask_server(release[1] / f"my-b-model-{size}.gguf", "/v1/chat/completions", request)["choices"]
    assert (choice["message"]["content"].strip(), choice["finish_reason"]) == ("a smile", "stop")


def test_the_hubs_parser_reads_the_card_whose_table_is_of_the_files(release):
    report, folder = release
    card = ModelCard.load(folder / "README.md")
    assert (card.data.license, card.data.license_name) == ("other", "a-b-c")
    assert "<b>" not in card.text
    rows = re.findall(
        r"^\| \[(\w+)\]\((.+?)\) \| [^|]+ \| [^|]+ \| [\d.]+ MB \| ([\d.e-]+) \|", card.text, re.M
    )
    assert tuple(name for name, _, _ in rows) == SIZES
    for (_, file, kl), size in zip(rows, report.sizes, strict=True):
        assert (folder / file).stat().st_size == size.bytes
        assert float(kl) == pytest.approx(size.kl, rel=0.05)
    assert report.sizes[0].kl < report.sizes[-1].kl
    assert set(SIZES) < {each.text for each in ElementTree.parse(folder / "loss-against-size.svg").iter()}
    assert (folder / "LICENSE").read_text() == "Terms"
    assert report.upload.startswith(f"hf upload my-b-model-GGUF {folder} .")


@contextmanager
def ollama(home):
    """Yields the environment of a server on loopback, whose proxy to anywhere else is a closed port."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    own = {"HOME": str(home), "OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1"}
    environment = os.environ | own | dict.fromkeys(("HTTPS_PROXY", "HTTP_PROXY"), "http://127.0.0.1:9")
    program = require_program("ollama", "ollama from conda-forge")

    def ask(route, request):
        with closing(HTTPConnection("127.0.0.1", port, timeout=120)) as connection:
            connection.request("POST", route, json.dumps(request))
            return json.load(connection.getresponse())

    with subprocess.Popen([program, "serve"], env=environment, stderr=subprocess.DEVNULL) as server:
        try:
            for _ in range(600):
                with suppress(ConnectionError):
                    ask("/api/show", {})
                    break
                time.sleep(0.1)
            yield lambda *words: subprocess.run([program, *words], env=environment, check=True), ask
        finally:
            server.terminate()


def test_ollama_creates_the_model_renders_its_own_prompt_chats_and_stops(release, taught, tmp_path):
    tokenizer, turns = (
        AutoTokenizer.from_pretrained(taught[0]),
        [*HELLO, {"role": "assistant", "content": "Hi"}],
    )
    with ollama(tmp_path) as (command, ask):
        command("create", "tiny", "-f", release[1] / "Modelfile")
        request = {"model": "tiny", "stream": False, "options": {"temperature": 0, "num_thread": 1}}
        for messages in (HELLO, [*turns, *HELLO], [{"role": "system", "content": "Be kind"}, *turns, *HELLO]):
            rendered = ask("/api/chat", request | {"messages": messages, "_debug_render_only": True})
            expected = tokenizer.apply_chat_template(messages, tokenize=False).removeprefix("<s>")
            assert rendered["_debug_info"]["rendered_template"] == expected
        answer = ask("/api/chat", request | {"messages": HELLO})
    assert (answer["message"]["content"].strip(), answer["done_reason"]) == ("a smile", "stop")


def test_a_rerun_makes_only_what_is_missing_and_keeps_what_others_wrote(taught, tmp_path):
    source, out, blind = taught[0], tmp_path / "out", {"no_calibration": True}
    with pytest.raises(ws.UsageError, match="not 'f16'"):
        ws.quantize(source, out, precision="f16,q8_0", **blind)
    ws.quantize(source, out, precision="q8_0,q5_0", **blind)
    stamp = (out / "my-b-model-Q8_0.gguf").stat().st_mtime_ns
    (out / "my-b-model-Q5_0.gguf").unlink()
    assert ws.quantize(source, out, precision="q8_0,q5_0,q4_1", **blind).made == ["Q5_0", "Q4_1"]
    assert (out / "my-b-model-Q8_0.gguf").stat().st_mtime_ns == stamp
    assert "Q4_1" in (out / "README.md").read_text()
    (out / "README.md").write_text("Mine")
    report = ws.quantize(source, f"{out}/", precision="q8_0", **blind)
    assert (report.made, len(report.sizes), (out / "README.md").read_text()) == ([], 3, "Mine")
    with pytest.raises(ws.WeightsmithError, match="other options or data"):
        ws.quantize(source, out, precision="q8_0,q5_0", exclude="lm_head.weight", **blind)
    ws.quantize(source, out, precision="q8_0,q5_0", force=True, **blind)
    assert (out / "README.md").read_text().startswith("---")
    (out / ".weightsmith.json").write_text("{")
    with pytest.raises(ws.WeightsmithError, match="is damaged"):
        ws.quantize(source, f"{out}/", precision="q4_0", **blind)


def test_files_of_other_weights_are_neither_kept_nor_listed_nor_uploaded(tmp_path):
    out, blind = tmp_path / "out", {"no_calibration": True}
    for folder, theta in (("a", 100.0), ("b", 200.0)):
        make_model(tmp_path / folder / "m", "llama", rope_theta=theta)
    ws.quantize(tmp_path / "a/m", out, precision="q8_0,q5_0", **blind)
    ws.quantize(tmp_path / "b/m", out / "m-Q8_0.gguf", precision="q8_0", force=True, **blind)
    with pytest.raises(ws.WeightsmithError, match="or has changed"):
        ws.quantize(tmp_path / "a/m", out, precision="q8_0,q5_0", **blind)
    with pytest.raises(ws.WeightsmithError, match="release of other weights"):
        ws.quantize(tmp_path / "b/m", out, precision="q4_0,q4_1", **blind)
    assert ws.quantize(tmp_path / "a/m", f"{out}/", precision="q5_0", **blind).made == []
    report = ws.quantize(
        tmp_path / "b/m", f"{out}/", precision="q8_0", max_shard_size="60kB", force=True, **blind
    )
    patterns = re.findall(r"--include=([^ ']+)", report.upload)
    sent = filter_repo_objects(os.listdir(out), allow_patterns=patterns)
    assert sorted(sent) == ["README.md", *report.sizes[0].files]
    assert "m-Q5_0.gguf" in " ".join(report.notes)
    assert not (out / "Modelfile").exists()


@pytest.fixture(scope="module")
def floats(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sizes")
    for family in ("llama", "qwen3_5_text"):
        make_model(
            folder / family,
            family,
            width=256,
            inner=512,
            layers=4,
            head_dim=128,
            max_position_embeddings=1 << 20,
        )
        ws.convert(folder / family, folder / f"{family}.gguf")
    return folder


@pytest.mark.parametrize(("size", "parts"), [(1_900_000, None), (2_500_000, "300kB")])
def test_size_is_within_a_percent_below(floats, tmp_path, size, parts):
    ws.quantize(
        floats / "llama.gguf", tmp_path / "a.gguf", size=size, max_shard_size=parts, no_calibration=True
    )
    assert 0.99 * size <= sum(each.stat().st_size for each in tmp_path.iterdir()) <= size


@pytest.mark.parametrize("option", ["size", "fit"])
def test_a_size_that_cannot_be_reached_gives_one_that_can(floats, tmp_path, option):
    with pytest.raises(ws.WeightsmithError, match="cannot be reached") as caught:
        ws.quantize(floats / "llama.gguf", tmp_path / "a.gguf", no_calibration=True, **{option: "100kB"})
    least = re.search(rf"The smallest is --{option} ([\d.]+\w+)", str(caught.value))[1]
    assert ws.quantize(
        floats / "llama.gguf", tmp_path / "a.gguf", no_calibration=True, **{option: least}
    ).files


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_fit_leaves_the_cache_that_llama_cpp_counts(floats, tmp_path, family):
    options = {"fit": "4GB", "context": 65536, "no_calibration": True}
    shares = ws.quantize(floats / f"{family}.gguf", tmp_path / "a.gguf", **options).memory
    command = [
        require_program("llama-fit-params", "llama.cpp"),
        "-m",
        tmp_path / "a.gguf",
        "-c",
        "65536",
        "-v",
    ]
    log = subprocess.run(command, capture_output=True, text=True, errors="replace", check=True).stderr
    weights, cache = map(int, re.search(r"Host +\| +\d+ = +(\d+) \+ +(\d+)", log).groups())
    assert (shares.weights / 2**20, shares.cache / 2**20) == pytest.approx((weights, cache), abs=1)
    buffers = float(re.search(r"CPU compute buffer size = +([\d.]+) MiB", log)[1])
    assert shares.buffers / 2**20 > 0.95 * buffers > 0
    assert shares.weights + shares.cache + shares.buffers + shares.spare == 4e9


@pytest.mark.parametrize("verb", ["quantize", "convert"])
def test_split_files_run_and_join_to_the_same_tensors(floats, tmp_path, verb):
    job, source = getattr(ws, verb), floats / "llama"
    options = {"precision": "q5_0", "no_calibration": True} if verb == "quantize" else {}
    job(source, whole := tmp_path / "whole.gguf", **options)
    report = job(source, tmp_path / "m.gguf", max_shard_size="600kB", **options)
    assert report.files[0] == f"m-00001-of-{len(report.files):05}.gguf" == os.path.basename(report.output)
    np.testing.assert_array_equal(llama_logits(tmp_path / report.files[0])[1], llama_logits(whole)[1])
    run("llama-gguf-split", "--merge", report.output, joined := tmp_path / "joined.gguf")
    first, second = (
        {x.name: x.data.tobytes() for x in gguf.GGUFReader(path).tensors} for path in (whole, joined)
    )
    assert first == second
    options["max_shard_size"] = "900kB"
    with pytest.raises(ws.WeightsmithError, match="exists"):
        job(source, tmp_path / "m.gguf", **options)
    again = job(source, tmp_path / "m.gguf", force=True, **options)
    assert sorted(each.name for each in tmp_path.glob("m*.gguf")) == again.files != report.files


def test_no_part_is_over_the_limit_even_if_the_first_has_room_for_metadata_alone(tmp_path):
    make_model(source := tmp_path / "model", "llama", inner=64)
    ws.convert(source, whole := tmp_path / "whole.gguf")
    largest = max(each.n_bytes for each in gguf.GGUFReader(whole).tensors)
    for most in (largest + 500, largest + 20_000, whole.stat().st_size - 1):
        report = ws.convert(source, tmp_path / "m.gguf", max_shard_size=most, force=True)
        assert max((tmp_path / each).stat().st_size for each in report.files) <= most
        assert ws.load(report.output).keys() == ws.load(whole).keys()
        np.testing.assert_array_equal(llama_logits(tmp_path / report.files[0])[1], llama_logits(whole)[1])
