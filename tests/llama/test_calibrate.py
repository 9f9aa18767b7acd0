"""Statistics from llama.cpp, beside llama-imatrix's sums and torch's gradients."""

import gguf
import numpy as np
import pytest

import weightsmith as ws
from tests.formats.llama_cpp import make_model, run
from tests.llama.models import make_gguf
from weightsmith.formats.statistics import open_statistics
from weightsmith.llama import calibration
from weightsmith.sources.source import open_source


def statistics_of(source, **options):
    report = ws.calibrate(source, force=True, threads=1, **options)
    return dict(open_statistics(report.output, open_source(source).model()))


@pytest.mark.parametrize("architecture", ["olmoe", "jamba", "deepseek2"])
def test_each_diagonal_is_llama_imatrixs(tmp_path, text, architecture):
    floats = make_gguf(tmp_path / "model.gguf", architecture)
    run("llama-imatrix", "-m", floats, "-f", text, "-o", tmp_path / "i.gguf", "-c", 128, "-t", 1)
    theirs = {each.name: each.data for each in gguf.GGUFReader(tmp_path / "i.gguf").tensors}
    ours = statistics_of(floats, text=text, blend=False, tokens=10**6)
    names = [name for name in ours if name.startswith("blk.")]
    assert {f"{name}.in_sum2" for name in names} == {n for n in theirs if "sum2" in n and "gate_inp" not in n}
    for name in names:
        powers = np.einsum("gii->gi", ours[name].hessian)
        expected = theirs[f"{name}.in_sum2"].reshape(powers.shape) / theirs[f"{name}.counts"].reshape(-1, 1)
        assert np.linalg.norm(powers - expected) < 0.03 * np.linalg.norm(expected), name


def test_hessians_are_torchs_and_probes_find_what_its_gradients_do(tmp_path, text):
    make_model(folder := tmp_path / "model", "qwen2", tie_word_embeddings=False, max_position_embeddings=37)
    ws.convert(folder, floats := tmp_path / "model.gguf")
    ours, torchs = (statistics_of(each, text=text, blend=False, tokens=2048) for each in (floats, folder))
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN2, 2)
    assert len(ours) == len(torchs) == 16
    for name, expected in torchs.items():
        found = ours[names.get_name(name, (".weight",))]
        costs = [each.sensitivity.sum() * np.trace(each.hessian[0]) for each in (found, expected)]
        assert 0.4 < costs[0] / costs[1] < 2, name
        if "embed" not in name:
            np.testing.assert_allclose(found.hessian, expected.hessian, atol=0.01 * expected.hessian.max())


def test_a_massive_activation_is_kept_in_view_but_does_not_swamp_the_hessian(tmp_path):
    def change(writer, arrays):
        arrays["token_embd.weight"][::100, 0] = 100
        arrays["blk.0.ffn_up.weight"][0] = 3000 * np.eye(64)[0]
        arrays["blk.0.ffn_up.bias"][0] = -15000
        arrays["blk.0.ffn_norm.weight"][0] = 1
        arrays["blk.0.ffn_down.weight"][:, 0] = 0
        arrays["output.weight"] = arrays["token_embd.weight"][:, 1:].take(range(64), axis=1, mode="wrap")

    layers = statistics_of(make_gguf(tmp_path / "model.gguf", change=change), tokens=2048)
    massive, *others = layers["blk.0.ffn_down.weight"].hessian[0].diagonal()
    assert 10 * sum(others) < massive < 200 * sum(others)  # whole, it would be 100,000 times


def test_an_encoder_and_its_decoder_share_no_hessian_though_their_graphs_share_memory(tmp_path, text):
    layers = statistics_of(make_gguf(tmp_path / "model.gguf", "t5"), text=text, tokens=256)
    sides = [
        {each.hessian.tobytes() for n, each in layers.items() if n.startswith(x)} for x in ("enc", "dec")
    ]
    assert (len(sides[0]), sides[0] & sides[1]) == (4 * 6, set())


def test_what_does_not_fit_is_summed_in_further_passes_over_the_same_text(floats, monkeypatch):
    whole = statistics_of(floats, tokens=1024)
    monkeypatch.setattr(calibration, "_room", lambda model_bytes: 300_000)
    for name, layer in statistics_of(floats, tokens=1024).items():
        np.testing.assert_allclose(layer.hessian, whole[name].hessian, atol=0.02 * layer.hessian.max())


def test_a_run_that_is_cut_short_goes_on_to_the_same_file(floats, tmp_path, monkeypatch):
    ws.calibrate(floats, tmp_path / "whole", tokens=1024, threads=1)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):  # noqa: PT012
        patch.setattr(calibration, "calibrated_in", lambda *_: 1 / 0)
        ws.calibrate(floats, tmp_path / "resumed", tokens=1024, threads=1)
    (kept,) = tmp_path.glob(".resumed*/*/text.npy")
    kept.write_bytes(kept.read_bytes()[:128].replace(b"(8,", b"(0,"))  # so it shows if the text is run again
    report = ws.calibrate(floats, tmp_path / "resumed", tokens=1024, threads=1)
    assert "cut short" in " ".join(report.notes)
    assert (tmp_path / "whole").read_bytes() == (tmp_path / "resumed").read_bytes()


def test_a_template_that_fails_costs_only_the_chats(tmp_path):
    def change(writer, arrays):
        writer.add_chat_template("{{ raise_exception('No system message') }}")

    report = ws.calibrate(make_gguf(tmp_path / "model.gguf", change=change), tokens=512, threads=1)
    assert (report.tokens, report.unreached) == (512, [])
    assert "No system message" in " ".join(report.notes)


def test_a_build_with_no_gpu_says_so(floats):
    with pytest.raises(ws.UsageError, match="cpu, cuda"):
        ws.calibrate(floats, device="tpu")
    import llama_cpp

    notes = ws.calibrate(floats, device="cuda", tokens=512, threads=1).notes
    assert any("finds no GPU" in each for each in notes) != llama_cpp.llama_supports_gpu_offload()
