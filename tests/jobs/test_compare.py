import numpy as np
import pytest
from safetensors.numpy import save_file

import weightsmith as ws
from tests.jobs.matmul_graph import save_matmul

W = np.array([3, 4], np.float32)


@pytest.fixture
def pair(tmp_path):
    def write(a, b):
        save_file(a, tmp_path / "a.safetensors")
        np.savez(tmp_path / "b.npz", **b)
        return tmp_path / "a.safetensors", tmp_path / "b.npz"

    return write


def test_it_reports_names_shapes_and_errors_across_formats(cli, pair):
    files = pair({"w": W, "gone": W, "s": W}, {"w": np.float16([3, 4.5]), "new": W, "s": W[None]})
    report = ws.compare(*files)
    assert (report.missing, report.added, report.identical) == (["gone"], ["new"], False)
    assert [(each.name, each.shape_a, each.shape_b) for each in report.reshaped] == [("s", [2], [1, 2])]
    (w,) = report.tensors
    assert (w.max_error, w.rms_error, w.relative_error) == pytest.approx((0.5, 0.125**0.5, 0.1))
    outcome = cli("compare", *files)
    assert outcome.status == 0
    assert all(text in outcome.stdout for text in ("gone", "new", "float32 to float16", "[1, 2]"))


@pytest.mark.parametrize(
    ("b", "atol", "status"),
    [
        ({"w": W}, 0, 0),
        ({"w": W + 0.5}, 0.5, 0),
        ({"w": W + 0.5}, 0.49, 3),
        ({"w": W, "extra": W}, 0, 0),
        ({"other": W}, 1, 3),
        ({"w": W[None]}, 1, 3),
        ({"w": W * np.nan}, 1e30, 3),
        ({"w": W}, -1, 2),
        ({"w": W}, "nan", 2),
    ],
)
def test_atol_sets_the_exit_status(cli, pair, b, atol, status):
    assert cli("compare", *pair({"w": W}, b), "--atol", atol).status == status


def test_patterns_narrow_both_sides(pair):
    assert ws.compare(*pair({"w": W, "opt.m": W}, {"w": W, "opt.v": W}), exclude="opt").identical


def test_members_of_one_folder_can_be_compared(pair, tmp_path):
    a, _ = pair({"w": W}, {"w": W + 1})
    assert ws.compare(tmp_path, tmp_path, member="a.safetensors", member_b="b.npz").max_error == 1
    assert ws.compare(a, tmp_path, member="b.npz").max_error == 1


def test_with_inputs_atol_checks_the_outputs_of_a_model_or_its_archive(cli, tmp_path):
    a = save_matmul(tmp_path / "a.onnx", np.ones((3, 2)))
    ws.pack(save_matmul(tmp_path / "b.onnx", np.full((3, 2), 1.25), "renamed"), tmp_path / "b.wsz")
    np.savez(tmp_path / "x.npz", x=np.ones((4, 3), np.float32))
    command = "compare", a, tmp_path / "b.wsz", "--inputs", tmp_path / "x.npz"
    run = cli(*command, "--json").json["run"]
    assert (run["samples"], run["outputs"][0]["max_error"]) == (4, 0.75)
    assert [cli(*command, "--atol", atol).status for atol in (0.8, 0.7)] == [0, 3]


def test_inputs_need_graphs(cli, pair):
    a, b = pair({"w": W}, {"w": W})
    outcome = cli("compare", a, b, "--inputs", b)
    assert (outcome.status, "needs an ONNX model" in outcome.stderr) == (1, True)


def test_large_exact_tensors_do_not_dilute_the_overall_error(tmp_path):
    for name, value in {"a": 1.0, "b": 1.5}.items():
        ws.save({"weight": np.full(8, value), "running_var": np.full(8, 1e6)}, tmp_path / f"{name}.npz")
    assert ws.compare(tmp_path / "a.npz", tmp_path / "b.npz").relative_error == pytest.approx(0.5)
