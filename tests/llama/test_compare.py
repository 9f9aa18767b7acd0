"""Comparing GGUF files by running them."""

import re
import subprocess
import sys

import pytest

import weightsmith as ws
from tests.formats.llama_cpp import llama_tokens, run
from tests.llama.models import make_gguf


def quantised(floats, precision):
    return ws.quantize(floats, precision=precision, no_calibration=True).output


@pytest.mark.parametrize("has_start", [False, True])
def test_the_figures_are_llama_perplexitys(tmp_path, text, has_start):
    floats = make_gguf(tmp_path / "model.gguf", change=lambda writer, _: writer.add_add_bos_token(has_start))
    words = text.read_text()[:3000]
    while (excess := (len(llama_tokens(floats, words)) - has_start) % 128) > 1 or words[-1].isspace():
        words = words[: -max(1, excess // 2)]
    (text := tmp_path / "text").write_text(words)
    ours, options = quantised(floats, "q4_0"), ("-c", 128, "-t", 1, "--kl-divergence-base", tmp_path / "base")
    run("llama-perplexity", "-m", floats, "-f", text, "--no-escape", *options)
    tries = (run("llama-perplexity", "-m", ours, "--kl-divergence", *options) for _ in range(30))
    theirs = next((x for x in tries if "Same top p:" in x), "")  # it may exit before it has printed all
    found = ws.compare(floats, ours, text=text, threads=1).run
    figures = {
        "Mean +KLD": found.outputs[0].kl,
        "99.0% +KLD": found.outputs[0].kl_99,
        "Same top p": 100 * found.outputs[0].top1_agreement,
        r"Mean PPL\(Q\)": found.perplexity_b,
    }
    for label, figure in figures.items():
        assert figure == pytest.approx(float(re.search(label + r" *: +([\d.]+)", theirs)[1]), rel=0.05), label


def test_several_files_are_ranked_and_the_original_runs_once(floats, tmp_path, cli, monkeypatch):
    from weightsmith.llama import evaluator

    files = [quantised(floats, each) for each in ("q8_0", "q4_0")] + [
        make_gguf(tmp_path / "other.gguf", seed=1)
    ]
    loads, loaded = [], evaluator.loaded
    monkeypatch.setattr(
        evaluator, "loaded", lambda model, *rest: loads.append(model.label) or loaded(model, *rest)
    )
    monkeypatch.chdir(tmp_path)
    shown = cli(
        "compare", "model.gguf", *(str(each).rpartition("/")[2] for each in files), "--threads", 1
    ).stdout
    assert (loads.count("model.gguf"), len(loads)) == (1, 4)
    rows = [line.split()[:2] for line in shown.splitlines() if ".gguf" in line]
    assert [row[0] for row in rows] == ["model_Q4_0.gguf", "model_Q8_0.gguf", "other.gguf"]
    assert [row[1].endswith(".gguf") and row[1] for row in rows] == [False, False, "model_Q8_0.gguf"]
    assert all(each in shown for each in ("99th percentile", "same top 1", "own samples"))


def test_a_budget_needs_no_text_and_a_tolerance_asks_only_about_tensors(floats):
    ours = quantised(floats, "q4_0")
    assert [ws.compare(floats, ours, budget=f"kl={x}", threads=1).passed for x in (1e-4, 0.1)] == [
        False,
        True,
    ]
    report = ws.compare(floats, ours, atol=0.5)
    assert (report.run, report.passed) == (None, True)


def test_files_that_cannot_be_run_still_have_their_tensors_compared(tmp_path, text):
    floats = make_gguf(tmp_path / "model.gguf", named="tomorrow")
    report = ws.compare(floats, floats)
    assert (report.run, report.identical, "lacks 'tomorrow'" in report.notes[0]) == (None, True, True)
    with pytest.raises(ws.WeightsmithError, match="lacks 'tomorrow'"):
        ws.compare(floats, floats, text=text, threads=1)
    program = "import sys; sys.modules['llama_cpp'] = None; from weightsmith.cli.app import main; main()"
    done = subprocess.run([sys.executable, "-c", program, "compare", floats, floats], capture_output=True)
    assert (done.returncode, b"[llama]" in done.stdout + done.stderr) == (0, True)


def test_another_tokenizer_is_noted_and_another_kind_of_model_refused(floats, tmp_path, text):
    other = make_gguf(tmp_path / "other.gguf", change=lambda writer, _: writer.add_chat_template("{{ 1 }}"))
    report = ws.compare(floats, other, text=text, threads=1)
    assert (report.run.is_within(0), "tokenizer.chat_template" in report.notes[0]) == (True, True)
    with pytest.raises(ws.WeightsmithError, match="cannot be compared"):
        ws.compare(floats, make_gguf(tmp_path / "bert.gguf", "bert"), text=text, threads=1)
    with pytest.raises(ws.WeightsmithError, match="Convert that too"):
        ws.compare(floats, ws.convert(floats, tmp_path / "a.safetensors").output, text=text, threads=1)
