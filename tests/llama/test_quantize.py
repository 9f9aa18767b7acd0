"""Quantising GGUF files of architectures that we do not convert. The results run in another build."""

import os
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest

import weightsmith as ws
from tests.formats.llama_cpp import TEXT, ask_server, llama_logits, run
from tests.jobs.test_quantize_gguf import imatrix_of, kl, llama_quantized, tensor_bytes, types_in
from tests.llama.models import ARCHITECTURES, make_gguf, stored_as
from weightsmith.formats.gguf.presets import PRESETS


def llama_kl(floats, path):
    return kl(llama_logits(floats)[1], llama_logits(Path(path))[1])


def arrays_in(path):
    return {each.name: each.data for each in gguf.GGUFReader(path).tensors}


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_any_architecture_quantises_to_the_size_of_llama_quantizes_file_and_runs(
    tmp_path, text, architecture
):
    floats = make_gguf(tmp_path / "model.gguf", architecture)
    run("llama-quantize", floats, theirs := tmp_path / "theirs.gguf", "Q4_K_M", 1)
    report = ws.quantize(floats, text=text if architecture in ("bert", "t5") else None, threads=1)
    ours = tmp_path / "model_Q4_K_M.gguf"
    assert (report.output, report.engine, report.passed) == (str(ours), "llama.cpp", None)
    assert 0.98 * tensor_bytes(theirs) < tensor_bytes(ours) <= tensor_bytes(theirs)
    assert all(name.startswith("blk.4.") for name in report.uncalibrated)
    assert 0 < report.run.outputs[0].relative_error < 0.25
    if architecture == "bert":
        request = {"content": TEXT[:80]}, ["--embeddings"]
        first, second = (ask_server(x, "/embedding", *request)[0]["embedding"][0] for x in (floats, ours))
        assert 0.999 < np.dot(first, second) < 1
    elif architecture != "t5":  # which llama-results does not encode for
        assert llama_kl(floats, ours) < 0.03


def test_bits_go_to_the_matrices_that_matter(tmp_path):
    def change(writer, arrays):
        arrays["blk.0.ffn_down.weight"] *= 8
        arrays["blk.1.ffn_down.weight"] /= 8

    floats = make_gguf(tmp_path / "model.gguf", change=change)
    ws.quantize(floats, blind := tmp_path / "blind.gguf", bits=5, no_calibration=True)
    ws.quantize(floats, ours := tmp_path / "ours.gguf", bits=5, threads=1)
    bits = {name: gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[t]] for name, t in types_in(ours).items()}
    loud, faint = (np.divide(*bits[f"blk.{block}.ffn_down.weight"][::-1]) * 8 for block in (0, 1))
    assert loud > faint + 1
    assert llama_kl(floats, ours) < llama_kl(floats, blind) / 1.5


@pytest.mark.parametrize("size", [{"precision": "q3_k_s"}, {"precision": "q4_0"}, {"bits": 7}])
def test_a_prediction_layer_never_runs_and_so_gets_a_safe_type(tmp_path, size):
    report = ws.quantize(make_gguf(tmp_path / "model.gguf", "glm4"), **size, threads=1)
    unreached = {each.name: each.precision for each in report.layers if each.name.startswith("blk.4.")}
    assert (len(unreached), report.uncalibrated.keys()) == (7, unreached.keys())
    assert set(unreached.values()) <= (
        {"Q8_0"} if "bits" in size else {"Q5_0", "Q5_1", "Q5_K", "Q6_K", "Q8_0"}
    )


@pytest.mark.parametrize("architecture", ["olmoe", "jamba", "deepseek2"])
def test_every_preset_is_as_large_as_llama_quantizes(tmp_path, text, architecture):
    floats = make_gguf(tmp_path / "model.gguf", architecture)
    for preset in PRESETS:
        theirs = llama_quantized(floats, text, preset)
        ours = ws.quantize(floats, precision=preset, no_calibration=True).output
        assert 0.98 * tensor_bytes(theirs) < tensor_bytes(ours) <= tensor_bytes(theirs), preset


def test_a_budget_is_measured_on_the_file(floats):
    report = ws.quantize(floats, budget="kl=0.002", threads=1)
    assert 0.001 < report.run.outputs[0].kl <= 0.002
    assert ws.compare(floats, report.output, threads=1).run.outputs == report.run.outputs


def test_metadata_and_other_tensors_are_carried_over_to_the_byte(tmp_path):
    def change(writer, arrays):
        writer.add_custom_alignment(64)
        writer.add_file_type(1)
        writer.add_string("quantize.imatrix.file", "old.dat")
        writer.add_array("own.nested", [[1, 2], [3]])
        writer.add_key_value("own.bytes", b"\xff\xfe", gguf.GGUFValueType.STRING)
        writer.add_int8("own.small", -3)
        arrays["own.table.weight"] = np.arange(64, dtype=np.int32).reshape(2, 32)
        arrays["own.kernel.weight"] = np.ones((4, 8, 3), np.float16)

    floats = make_gguf(tmp_path / "model.gguf", "jamba", change=change)
    ours = ws.quantize(floats, precision="q4_0", no_calibration=True).output
    before, after = (
        {key: [bytes(part) for part in field.parts] for key, field in gguf.GGUFReader(each).fields.items()}
        for each in (floats, ours)
    )
    changed = {key for key in before | after if before.get(key) != after.get(key)}
    assert changed == {"general.file_type", "general.quantization_version", "quantize.imatrix.file"}
    kept = [name for name, type in types_in(ours).items() if type != "Q4_0"]
    assert {"own.table.weight", "own.kernel.weight", "blk.0.ssm_conv1d.weight"} < set(kept)
    assert all(arrays_in(floats)[name].tobytes() == arrays_in(ours)[name].tobytes() for name in kept)


def test_parts_an_archive_and_a_statistics_file_all_give_the_same_file(floats, tmp_path):
    (tmp_path / "parts").mkdir()
    first = make_gguf(tmp_path / "parts/model.gguf", split_max_tensors=11, small_first_shard=True)
    ways = [
        (floats, {}),
        (floats, {"calibration": ws.calibrate(floats, threads=1).output}),
        (first.with_name(first.name.replace("00001", "00003")), {}),
        (ws.pack(tmp_path / "parts").output, {}),
    ]
    for number, (source, options) in enumerate(ways):
        ws.quantize(source, tmp_path / f"{number}.gguf", threads=1, **options)
    assert len({(tmp_path / f"{number}.gguf").read_bytes() for number in range(len(ways))}) == 1


def test_a_split_model_that_lacks_a_part_is_refused(tmp_path):
    first = make_gguf(tmp_path / "model.gguf", split_max_tensors=11)
    first.with_name(first.name.replace("00001", "00003")).unlink()
    with pytest.raises(ws.WeightsmithError, match="Missing beside it: model-00003"):
        ws.quantize(first, no_calibration=True)


def test_an_embedder_is_rounded_by_its_statistics_and_is_told_not_to_be_measured_on_their_text(
    tmp_path, text
):
    floats = make_gguf(tmp_path / "model.gguf", "bert")
    options = {"calibration": ws.calibrate(floats, text=text, threads=1).output, "force": True, "threads": 1}
    report = ws.quantize(floats, **options)
    assert (report.run, report.engine, "--text" in report.notes[0]) == (None, None, True)
    assert "was calibrated on" in ws.quantize(floats, text=text, **options).notes[0]


def test_q8_0_is_rounded_again_and_mxfp4_is_copied(tmp_path):
    def change(*arguments):
        stored_as("MXFP4", "_exps")(*arguments)
        stored_as("Q8_0", "attn_q.", "attn_v.")(*arguments)

    source = make_gguf(tmp_path / "model.gguf", "olmoe", change=change)
    ours = ws.quantize(source, precision="q5_0", exclude="attn_v", threads=1).output
    types = types_in(ours)
    assert [types[f"blk.0.{x}.weight"] for x in ("attn_q", "attn_v", "ffn_up_exps")] == [
        "Q5_0",
        "Q8_0",
        "MXFP4",
    ]
    for name in ("blk.0.attn_v.weight", "blk.1.ffn_down_exps.weight"):
        assert arrays_in(source)[name].tobytes() == arrays_in(ours)[name].tobytes()
    assert llama_kl(source, ours) < 0.03
    same, name = ws.quantize(source, precision="q8_0", no_calibration=True).output, "blk.0.attn_q.weight"
    assert arrays_in(source)[name].tobytes() == arrays_in(same)[name].tobytes()


def test_an_importance_matrix_of_either_layout_helps_with_no_run(tmp_path, text):
    def change(writer, arrays):
        for name in (name for name in arrays if name.endswith("_norm.weight")):
            arrays[name] *= np.where(np.arange(64) % 16, 0.1, 4)

    floats = make_gguf(tmp_path / "model.gguf", "olmoe", change=change)
    files = imatrix_of(floats, text), imatrix_of(floats, text, "imatrix.dat", "--output-format", "dat")
    blind = llama_kl(floats, ws.quantize(floats, precision="q4_0", no_calibration=True).output)
    for imatrix in files:
        report = ws.quantize(floats, precision="q4_0", imatrix=imatrix, force=True)
        assert (report.run, report.calibration, report.uncalibrated) == (None, str(imatrix), {})
        assert llama_kl(floats, floats.with_name("model_Q4_0.gguf")) < 0.8 * blind


def test_an_importance_matrix_for_another_model_names_a_tensor_that_differs(tmp_path, text, floats):
    imatrix = imatrix_of(floats, text)

    def wider(writer, arrays):
        arrays["blk.1.ffn_down.weight"] = np.tile(arrays["blk.1.ffn_down.weight"], 2)

    others = {
        "has 'blk.0.ffn_down.weight', which the model lacks": {"architecture": "olmoe"},
        "256 inputs for 'blk.1.ffn_down.weight'": {"change": wider},
        "nothing for 'blk.2.attn_q.weight'": {"architecture": "glm4"},
    }
    for said, options in others.items():
        with pytest.raises(ws.WeightsmithError, match=said):
            ws.quantize(make_gguf(tmp_path / "other.gguf", **options), imatrix=imatrix)
    for wrong in (text, floats):
        with pytest.raises(ws.WeightsmithError, match="no importance matrix"):
            ws.quantize(tmp_path / "other.gguf", imatrix=wrong)
    with pytest.raises(ws.WeightsmithError, match="an imatrix, and no model"):
        ws.quantize(imatrix, no_calibration=True)


def _without_a_tensor(writer, arrays):
    del arrays["blk.1.ffn_up.weight"]


def _aborting(writer, arrays):
    arrays["output_norm.weight"] = stored = gguf.quantize(
        arrays["output_norm.weight"], gguf.GGMLQuantizationType.Q8_0
    )
    arrays["output_norm.weight"] = stored, gguf.GGMLQuantizationType.Q8_0


def _overflowing(writer, arrays):
    arrays["output_norm.weight"][0] = np.inf


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"named": "tomorrow"}, ["lacks 'tomorrow'", "--upgrade", "--imatrix", "--no-calibration"]),
        ({"change": stored_as("Q4_0", "attn_k")}, ["already quantised", "'blk.0.attn_k.weight' is Q4_0"]),
        ({"change": _without_a_tensor}, ["llama.cpp cannot run", "blk.1.ffn_up.weight"]),
        ({"change": _aborting}, ["llama.cpp crashed on", "q8_0"]),
        ({"change": _overflowing}, ["NaN or infinity"]),
        ({"architecture": "bert"}, ["--text"]),
        ({"endianess": gguf.GGUFEndian.BIG}, ["big-endian"]),
    ],
)
def test_what_cannot_be_run_is_a_message_and_leaves_nothing(tmp_path, cli, monkeypatch, options, said):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    make_gguf(tmp_path / "model.gguf", **options)
    for verb in ("quantize", "calibrate")[: 1 if "already quantised" in said else 2]:
        outcome = cli(verb, "model.gguf", "--threads", 1)
        message = " ".join(outcome.stderr.split())
        assert (outcome.status, [each for each in said if each not in message]) == (1, []), message
        assert os.listdir() == ["model.gguf"]


def test_with_no_extra_it_still_rounds_any_architecture(tmp_path):
    floats = make_gguf(tmp_path / "model.gguf", named="tomorrow")
    program = "import sys; sys.modules.update(torch=None, llama_cpp=None); "
    program += "from weightsmith.cli.app import main; main()"
    command = [sys.executable, "-c", program, "quantize", floats]
    refused = subprocess.run(command, capture_output=True, text=True)
    assert (refused.returncode, "[llama]" in refused.stderr, "--imatrix" in refused.stderr) == (1, True, True)
    subprocess.run([*command, "--no-calibration"], check=True)
    assert types_in(tmp_path / "model_Q4_K_M.gguf")["blk.0.ffn_down.weight"].endswith(("_K", "_XS"))
