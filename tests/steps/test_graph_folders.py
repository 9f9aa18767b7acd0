"""Folders of ONNX graphs, as Optimum and transformers.js read them."""

import json
import shutil

import numpy as np
import onnx
import pytest
import transformers as tf
from PIL import Image
from tokenizers import Tokenizer

import weightsmith as ws
from benchmarks.plain_client import Client
from tests.jobs.test_generators import PROMPT
from tests.torch.export.test_pretrained import bert
from tests.torch.export.tiny_generators import save_generator
from weightsmith.core.errors import InputError, OutputError, UsageError
from weightsmith.onnx.graph import files


def fields(path):
    return json.loads(path.read_text())


def names(folder):
    return {path.name for path in folder.iterdir()}


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    """An export past the limit of one file, of a base with an adapter that has its own template and end."""
    peft, home = pytest.importorskip("peft"), tmp_path_factory.mktemp("chat")
    model = save_generator("llama", home / "base")
    (home / "base/chat_template.jinja").write_text("the base's")
    peft.get_peft_model(model, peft.LoraConfig(target_modules=["v_proj"])).save_pretrained(home / "lora")
    tokenizer = tf.AutoTokenizer.from_pretrained(home / "base", eos_token="w7")
    tokenizer.chat_template = {"default": "the adapter's", "tool_use": "for tools"}
    tokenizer.save_pretrained(home / "lora")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(files, "MOST_INLINE_BYTES", 1000)
        ws.export(home / "base", home / "out", adapter=home / "lora", any_base=True, cache=True)
    return home / "out"


def test_the_adapters_templates_and_end_token_are_where_transformers_js_reads_them(chat):
    settings = fields(chat / "tokenizer_config.json")
    templates = {each["name"]: each["template"] for each in settings["chat_template"]}
    assert templates == {"default": "the adapter's", "tool_use": "for tools"}
    assert tf.AutoTokenizer.from_pretrained(chat).chat_template == templates
    assert settings["eos_token"] == "w7"
    assert 7 in fields(chat / "generation_config.json")["eos_token_id"]


def assert_has_external_data(folder):
    assert {name for name in names(folder) if "onnx" in name} == {"model.onnx", "model.onnx_data"}
    settings = fields(folder / "config.json")["transformers.js_config"]
    assert settings == {"use_external_data_format": {"model.onnx": 1}}
    assert Client(folder).generate(PROMPT, 2).shape == (1, 2)


def test_data_past_the_limit_has_the_name_that_clients_fetch(chat, tmp_path):
    assert_has_external_data(chat)
    ws.prune(chat, tmp_path / "pruned", sparsity=0.1)
    assert_has_external_data(tmp_path / "pruned")


def test_a_result_that_fits_one_file_names_no_data_and_replaces_the_old(chat, tmp_path):
    output = shutil.copytree(chat, tmp_path / "out")
    ws.quantize(chat, output, precision="float16", force=True)
    assert names(output) == names(chat) - {"model.onnx_data"}
    assert "transformers.js_config" not in fields(output / "config.json")


def test_a_folder_of_an_earlier_release_opens_and_its_result_suits_the_clients(chat, tmp_path, monkeypatch):
    old = shutil.copytree(chat, tmp_path / "old", ignore=shutil.ignore_patterns("*.onnx*", "additional*"))
    graph = onnx.load(chat / "model.onnx")
    onnx.save(graph, old / "model.onnx", save_as_external_data=True, location="model.onnx.data")
    for name, key in (("config.json", "transformers.js_config"), ("tokenizer_config.json", "chat_template")):
        (old / name).write_text(json.dumps({k: v for k, v in fields(old / name).items() if k != key}))
    monkeypatch.setattr(files, "MOST_INLINE_BYTES", 1000)
    ws.quantize(old, precision="float16")
    assert_has_external_data(tmp_path / "old_float16")
    assert fields(tmp_path / "old_float16/tokenizer_config.json")["chat_template"] == "the adapter's"


def test_a_tokenizer_in_several_files_is_whole_in_the_two_that_transformers_js_reads(tmp_path):
    bert().save_pretrained(source := tmp_path / "m")
    (source / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\ncat\n")
    (source / "added_tokens.json").write_text('{"<new>": 6}')
    (source / ".env").write_text("secret")
    ws.export(source, f"{source}/onnx/")
    ws.export(source, f"{source}/onnx/", force=True, shape="input_ids=1x4")
    assert ".env" not in names(source / "onnx")
    assert Tokenizer.from_file(str(source / "onnx/tokenizer.json")).encode("Cat <new>").ids == [2, 5, 6, 3]
    assert fields(source / "onnx/tokenizer_config.json")["pad_token"] == "[PAD]"
    with pytest.raises(OutputError, match="inputs are never changed"):
        ws.export(source, source, force=True)


def test_no_tokenizer_is_made_up_and_a_damaged_one_is_refused(tmp_path):
    bert().save_pretrained(source := tmp_path / "m")
    (source / "tokenizer_config.json").write_text('{"tokenizer_class": "BertTokenizer"}')
    assert "has no vocab.txt" in " ".join(ws.export(source, tmp_path / "e").notes)
    assert "tokenizer.json" not in names(tmp_path / "e")
    with pytest.raises(InputError, match=r"has no vocab\.txt"):
        ws.quantize(tmp_path / "e", precision="int8", text=__file__)
    (source / "tokenizer.json").write_text('{"model": ')
    with pytest.raises(InputError, match="not valid JSON"):
        ws.export(source, tmp_path / "other")


@pytest.mark.parametrize("name", ["preprocessor_config.json", "processor_config.json"])
def test_preprocessing_travels_through_prune_and_quantize_and_a_lone_graph_says_how(name, tmp_path):
    config = tf.ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[1], layer_type="basic")
    tf.ResNetForImageClassification(config).save_pretrained(source := tmp_path / "m")
    settings = {"size": {"height": 16, "width": 16}, "image_mean": [0.5] * 3, "image_std": [0.25] * 3}
    (source / name).write_text(json.dumps(settings if name[:3] == "pre" else {"image_processor": settings}))
    (photos := tmp_path / "photos").mkdir()
    for index, pixels in enumerate(
        np.random.default_rng(0).integers(256, size=(8, 20, 24, 3), dtype=np.uint8)
    ):
        Image.fromarray(pixels).save(photos / f"{index}.png")
    ws.export(source, tmp_path / "e", shape="pixel_values=1x3x16x16")
    ws.prune(tmp_path / "e", channels=True, sparsity=0.25, inputs=photos)
    report = ws.quantize(tmp_path / "e_pruned", precision="int8", inputs=photos)
    assert any(f"by {name}: RGB, resized to 16x16" in note for note in report.notes)
    assert names(tmp_path / "e_pruned_int8") == {"config.json", "model.onnx", name}

    ws.quantize(tmp_path / "e", lone := tmp_path / "lone.onnx", precision="float16")
    with pytest.raises(UsageError, match="-o NAME/"):
        ws.compare(lone, lone, inputs=photos)
    with pytest.raises(InputError, match="-o NAME/"):
        ws.quantize(lone, precision="int8", text=source / name)
