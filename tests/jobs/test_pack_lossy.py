import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import helper, numpy_helper

import weightsmith as ws
from tests.archive.models import contents, saved, tuned, weights
from tests.codecs.shapes import BF16, normal


def model(seed=0):
    return {
        "embed.weight": normal((900, 128), BF16, seed),
        "conv.weight": normal((64, 32, 3, 3), np.float32, seed + 1),
        "fc.weight": normal((256, 300), np.float16, seed + 2),
        "fc.bias": normal(256, np.float32, seed + 3),
        "bn.running_var": 1 + normal(64, np.float32, seed + 4),
        "attention.mask": np.tril(np.ones((16, 16), np.float32)),
    }


def bits_per_value(report, tensors):
    return 8 * len(contents(report.output)) / sum(array.size for array in tensors.values())


def relative_error(before, after):
    before, after = np.asarray(before, np.float64), np.asarray(after, np.float64)
    return np.linalg.norm(after - before) / np.linalg.norm(before)


@pytest.mark.parametrize("coder", ["rans", "exp-golomb"])
@pytest.mark.parametrize("bits", [1.5, 3, 4.5, 9])
def test_the_archive_is_within_one_percent_under_the_size(tmp_path, bits, coder):
    report = ws.pack(saved(model(), tmp_path / "m"), bits=bits, coder=coder)
    assert 0.99 * bits <= bits_per_value(report, model()) <= bits
    assert report.rounding.bits_per_value == pytest.approx(bits_per_value(report, model()))
    assert ws.verify(report.output).lossy


def test_the_error_is_near_the_least_possible_and_is_reported_worst_first(tmp_path):
    tensors = {"a.weight": normal((512, 512)), "b.weight": 1e-20 * normal((512, 512), seed=1)}
    report = ws.pack(saved(tensors, tmp_path / "m"), bits=5)
    errors = {name: relative_error(tensors[name], after) for name, after in ws.load(report.output).items()}
    # Rounding normal values costs a quarter of a bit over the bound of 2^-bits.
    assert all(2**-5 < error < 2 ** -(5 - 0.33) for error in errors.values())
    assert {row.name: row.relative_error for row in report.rounding.tensors} == pytest.approx(
        errors, rel=1e-4
    )
    assert report.rounding.tensors[0].name == max(errors, key=errors.get)


def test_protected_tensors_stay_exact_unless_named(tmp_path):
    source = saved(model(), tmp_path / "m")

    def changed(**options):
        after = ws.load(ws.pack(source, bits=4, force=True, **options).output)
        return {name for name, array in model().items() if array.tobytes() != after[name].tobytes()}

    assert changed() == {"embed.weight", "conv.weight", "fc.weight"}
    assert changed(also="fc.bias", exclude="conv") == {"embed.weight", "fc.weight", "fc.bias"}


def test_zeros_stay_zero_and_what_is_not_finite_survives(tmp_path):
    array = normal((300, 300))
    array[::3], array[:, ::7] = 0, 0
    array[1, 1:4] = np.nan, np.inf, -np.inf
    after = ws.load(ws.pack(saved({"w.weight": array}, tmp_path / "m"), bits=3).output)["w.weight"]
    assert not after[array == 0].any()
    assert after[1, 1:4].tobytes() == array[1, 1:4].tobytes()
    assert relative_error(array[2:], after[2:]) < 0.15


def test_rounding_never_passes_the_largest_value_of_the_dtype(tmp_path):
    array = np.clip(1e6 * normal((200, 200)), -65504, 65504).astype(np.float16)
    after = ws.load(ws.pack(saved({"w.weight": array}, tmp_path / "m"), bits=2).output)["w.weight"]
    assert np.isfinite(after).all()


def test_a_column_that_barely_varies_keeps_its_detail(tmp_path):
    table = normal((4096, 64))
    table[:, 5] = 0.05 + table[:, 5] / 30
    after = ws.load(ws.pack(saved({"embed.weight": table}, tmp_path / "m"), bits=4.5).output)["embed.weight"]
    assert (after - table)[:, 5].std() < 0.2 * table[:, 5].std()


def test_a_long_flat_vector_is_rounded_like_a_matrix(tmp_path):
    gradient = normal(200_003) * np.repeat(np.float32([1, 1e-4]), [102_400, 97_603])
    torch.save(torch.from_numpy(gradient), tmp_path / "g.pt")
    after = torch.load(ws.unpack(ws.pack(tmp_path / "g.pt", bits=4.5).output, tmp_path / "out.pt").output)
    assert relative_error(gradient[102_400:], after[102_400:]) < 0.06


def test_lossless_is_used_when_it_fits(tmp_path):
    source = saved(model(), tmp_path / "m")
    report = ws.pack(source, bits=20)
    assert not report.lossy
    assert ws.verify(report.output, against=source).passed


def test_a_size_out_of_reach_says_the_smallest_that_can_be_had(tmp_path):
    source = saved(model(), tmp_path / "m")
    with pytest.raises(ws.WeightsmithError, match="smallest size is") as refusal:
        ws.pack(source, bits=0.01)
    assert [path.name for path in tmp_path.iterdir()] == ["m"]
    smallest = float(str(refusal.value).split("smallest size is ")[1].split()[0])
    assert bits_per_value(ws.pack(source, bits=smallest), model()) <= smallest


@pytest.mark.parametrize("coder", ["rans", "exp-golomb"])
@pytest.mark.parametrize("suffix", [".safetensors", ".pt", ".npz"])
def test_a_scale_gives_back_the_very_file_that_quantize_writes(tmp_path, coder, suffix):
    tensors = {name: array for name, array in weights().items() if array.dtype != BF16 or suffix != ".npz"}
    tensors["layers.0.fc.weight"][0, :3] = np.nan, -np.inf, -1e-9
    ws.save(tensors, source := tmp_path / f"m{suffix}")
    ws.unpack(ws.pack(source, scale=256, coder=coder).output, tmp_path / f"out{suffix}")
    assert contents(tmp_path / f"out{suffix}") == contents(ws.quantize(source, scale=256).output)


def test_an_overflow_writes_nothing(tmp_path, cli):
    outcome = cli("pack", saved({"w": np.float32([30, 1])}, tmp_path / "m"), "--scale", "1e8")
    assert (outcome.status, "'w'" in outcome.stderr, "71582788" in outcome.stderr) == (1, True, True)
    assert [path.name for path in tmp_path.iterdir()] == ["m"]


@pytest.mark.parametrize(
    "flags",
    [
        "--bits 0",
        "--bits nan",
        "--scale -1",
        "--scale inf",
        "--bits 4 --scale 9",
        "--coder exp-golomb",
        "--also x",
    ],
)
def test_senseless_options_are_usage_errors(tmp_path, cli, flags):
    assert cli("pack", saved(weights(), tmp_path / "m"), *flags.split()).status == 2


def test_errors_do_not_add_up_along_a_chain(tmp_path):
    tensors, base = {"w.weight": normal((200, 200))}, None
    sizes = []
    for step in range(6):
        tensors = tuned(tensors, step)
        report = ws.pack(saved(tensors, tmp_path / f"{step}"), scale=1e4, base=base)
        base = report.output
        sizes.append(report.output_bytes)
        expected = (np.rint(tensors["w.weight"].astype(np.float64) * 1e4) / 1e4).astype(np.float32)
        assert np.array_equal(ws.load(base)["w.weight"], expected)
    assert max(sizes[1:]) < 0.2 * sizes[0]


def test_with_a_base_the_same_size_buys_a_smaller_error(tmp_path):
    base = saved(before := {"w.weight": normal((300, 300))}, tmp_path / "base")
    report = ws.pack(saved(tuned(before), tmp_path / "later"), bits=2, base=base)
    assert 1.98 <= bits_per_value(report, before) <= 2
    assert relative_error(tuned(before)["w.weight"], ws.load(report.output)["w.weight"]) < 0.0005


@pytest.mark.parametrize("one_file", [False, True])
def test_training_resumes_with_its_optimiser_state_exact(tmp_path, one_file):
    def make():
        torch.manual_seed(0)
        net = torch.nn.Sequential(torch.nn.Linear(128, 256), torch.nn.Tanh(), torch.nn.Linear(256, 128))
        return net, torch.optim.Adam(net.parameters(), 1e-3)

    def train(net, optimizer):
        for _ in range(15):
            optimizer.zero_grad()
            (loss := (net(x) - x).square().mean()).backward()
            optimizer.step()
        return loss.item()

    net, optimizer = make()
    x = torch.randn(256, 128)
    train(net, optimizer)
    state = {"model": net.state_dict(), "optimizer": optimizer.state_dict()}
    (tmp_path / "run").mkdir()
    for name, part in {"all": state}.items() if one_file else state.items():
        torch.save(part, tmp_path / "run" / f"{name}.pt")
    (tmp_path / "run" / "log.bin").write_bytes(np.random.default_rng(0).bytes(50_000))

    report = ws.pack(tmp_path / "run", bits=6)
    ws.unpack(report.output, tmp_path / "out")
    assert report.rounding.values == sum(parameter.numel() for parameter in net.parameters())
    apart = report.rounding.optimizer_bytes + report.rounding.companion_bytes
    assert 5.94 <= 8 * (report.output_bytes - apart) / report.rounding.values <= 6
    loaded = {path.stem: torch.load(path) for path in (tmp_path / "out").glob("*.pt")}
    loaded = loaded.get("all", loaded)
    torch.testing.assert_close(loaded["optimizer"]["state"], state["optimizer"]["state"], rtol=0, atol=0)
    resumed, resumed_optimizer = make()
    resumed.load_state_dict(loaded["model"])
    resumed_optimizer.load_state_dict(loaded["optimizer"])
    assert train(resumed, resumed_optimizer) == pytest.approx(train(net, optimizer), rel=0.02)


def test_ties_and_transposed_views_come_back_as_they_were_laid_out(tmp_path):
    table, turned = torch.from_numpy(normal((300, 200))), torch.from_numpy(normal((100, 400), seed=1)).T
    torch.save({"embed.weight": table, "head.weight": table, "fc.weight": turned}, tmp_path / "m.pt")
    report = ws.pack(tmp_path / "m.pt", bits=6)
    after = torch.load(ws.unpack(report.output, tmp_path / "out.pt").output)
    assert 5.94 <= 8 * report.output_bytes / 100_000 <= 6
    assert after["embed.weight"].data_ptr() == after["head.weight"].data_ptr()
    assert after["fc.weight"].stride() == turned.stride()
    assert relative_error(turned, after["fc.weight"]) < 0.03


def test_a_deflated_member_keeps_none_of_its_old_values(tmp_path):
    np.savez_compressed(tmp_path / "m.npz", **(tensors := {"fc.weight": normal((300, 300))}))
    report = ws.pack(tmp_path / "m.npz", bits=4)
    assert bits_per_value(report, tensors) <= 4
    after = np.load(ws.unpack(report.output, tmp_path / "out.npz").output)
    assert relative_error(tensors["fc.weight"], after["fc.weight"]) < 0.09


@pytest.mark.parametrize("external", [False, True])
def test_an_onnx_model_still_runs_with_its_constants_exact(tmp_path, external):
    weight, offset = normal((200, 300)), normal((4, 300), seed=1)
    graph = helper.make_graph(
        [helper.make_node("MatMul", ["x", "w"], ["h"]), helper.make_node("Add", ["h", "c"], ["y"])],
        "g",
        [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, [4, 200])],
        [helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, [4, 300])],
        [numpy_helper.from_array(weight, "w"), numpy_helper.from_array(offset, "c")],
    )
    proto = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    onnx.save(proto, tmp_path / "m.onnx", save_as_external_data=external, location="m.data")
    report = ws.pack(tmp_path / "m.onnx", bits=6)
    assert 5.94 <= bits_per_value(report, {"w": weight, "c": offset}) <= 6
    session = onnxruntime.InferenceSession(ws.unpack(report.output, tmp_path / "out" / "m.onnx").output)
    x = normal((4, 200), seed=2)
    assert np.array_equal(session.run(None, {"x": 0 * x})[0], offset)
    assert relative_error(x @ weight, session.run(None, {"x": x})[0] - offset) < 0.04
