# If this fails, a user's script has broken too: mend the library. Edit it only as CHANGELOG.md says.
# A later release gets a program of its own beside this one.
"""A user's script, written against Weightsmith 0.1.0. Run it in an empty folder.

It checks values and names. It does not check the wording of messages, nor that a report has no other fields.
"""

import contextlib
import csv
import io
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from importlib.metadata import entry_points
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
from numpy.testing import assert_allclose, assert_array_equal
from onnx import helper, numpy_helper
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import weightsmith as ws
import weightsmith.torch as wt
from weightsmith import golomb

random = np.random.RandomState(0)
WEIGHTS = {f"fc{n}.weight": random.normal(0, 0.1, (64, 64)).astype(np.float32) for n in (1, 2)}
TENSORS = {**WEIGHTS, "fc2.bias": random.normal(0, 0.1, 64).astype(np.float32)}
VALUES = 2 * 64 * 64 + 64
X = random.normal(size=(32, 64, 4, 4)).astype(np.float32)

INDEX = "model.safetensors.index.json"
SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
SHARDED, FOLDER = [*SHARDS, INDEX], ["config.json", "model.safetensors"]


def make_models():
    for folder in ("in/tiny", "in/split", "graphs/deep", "boxed"):
        os.makedirs(folder)
    save_file(TENSORS, "in/m.safetensors", metadata={"step": "7"})
    np.savez("in/n.npz", **TENSORS)
    save_file(TENSORS, "in/tiny/model.safetensors")
    Path("in/tiny/config.json").write_text("{}")
    places = {name: SHARDS[name.startswith("fc2")] for name in TENSORS}
    for shard in SHARDS:
        save_file({name: TENSORS[name] for name in places if places[name] == shard}, f"in/split/{shard}")
    Path("in/split", INDEX).write_text(json.dumps({"metadata": {}, "weight_map": places}))

    nodes = [
        helper.make_node("Conv", ["x", "fc1.weight"], ["hidden"], name="fc1"),
        helper.make_node("Relu", ["hidden"], ["active"]),
        helper.make_node("Conv", ["active", "fc2.weight"], ["y"], name="fc2"),
    ]
    x, y = ([helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["n", 64, 4, 4])] for name in "xy")
    filters = [numpy_helper.from_array(array[:, :, None, None], name) for name, array in WEIGHTS.items()]
    graph = helper.make_graph(nodes, "net", x, y, filters)
    model = helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 17)])
    for path in ("graphs/g.onnx", "graphs/deep/h.onnx", "boxed/model.onnx"):
        onnx.save(model, path)
    Path("boxed/config.json").write_text("{}")
    np.savez("x.npz", x=X)


@contextlib.contextmanager
def fresh_models():
    with tempfile.TemporaryDirectory(dir=os.getcwd()) as folder, contextlib.chdir(folder):
        make_models()
        yield


def files():
    return {
        path.as_posix() for path in Path().rglob("*") if path.is_file() and ".weightsmith" not in path.parts
    }


@contextlib.contextmanager
def writes(*names):
    before = files()
    yield
    assert files() - before == set(names), (sorted(files() - before), names)


@contextlib.contextmanager
def raises(kind):
    try:
        yield
    except kind:
        return
    raise AssertionError(f"no {kind.__name__}")


def under(folder, names):
    return [f"{folder}/{name}" for name in names]


def size(path):
    return os.path.getsize(path)


def command(line, status=0):
    """The JSON of the installed command. It runs in this process, to save a hundred starts."""
    (script,) = entry_points(group="console_scripts", name="weightsmith")
    sys.argv = ["weightsmith", *line.split(), "--json"]
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        try:
            ended = script.load()()
        except SystemExit as stop:
            ended = stop.code
    assert (ended or 0) == status, (line, ended)
    return json.loads(printed.getvalue())


def by_command(verb, sources, options):
    options = {name.replace("_", "-"): value for name, value in options.items()}
    flags = (f"--{name}" if value is True else f"--{name} {value}" for name, value in options.items())
    return command(" ".join([verb, sources, *flags]))


def by_function(verb, source, options):
    return getattr(ws, verb)(source, **options).to_dict()


def assert_tensors(found, expected):
    assert set(found) == set(expected)
    for name, array in expected.items():
        assert found[name].dtype == array.dtype, name
        assert_array_equal(found[name], array)


def rounded(scale):
    return {
        name: (np.rint(array.astype(float) * scale) / scale).astype(np.float32)
        for name, array in TENSORS.items()
    }


def threshold(arrays, share):
    magnitudes = np.sort(np.abs(np.concatenate([array.ravel() for array in arrays])))
    return magnitudes[int(magnitudes.size * share)]


def filters(path):
    return {one.name: numpy_helper.to_array(one)[:, :, 0, 0] for one in onnx.load(path).graph.initializer}


def drift(path):
    changed, original = (
        onnxruntime.InferenceSession(one).run(["y"], {"x": X})[0] for one in (path, "graphs/g.onnx")
    )
    return np.linalg.norm(changed - original) / np.linalg.norm(original)


SCALE, INTEGERS, HALF = {"scale": 256}, {"scale": 256, "integers": True}, {"sparsity": 0.5}
INT8, INT4, CHANNELS = (
    {"precision": "int8"},
    {"precision": "int4"},
    {"sparsity": 0.5, "channels": True, "no_calibration": True},
)
INPUTS = {"inputs": "x.npz"}

# A verb, its options, its source, its output, and the files in that if it is a folder.
DEFAULT_NAMES = [
    ("pack", {}, "in/m.safetensors", "in/m.safetensors.wsz", None),
    ("pack", {}, "in/tiny", "in/tiny.wsz", None),
    ("pack", {}, "in/tiny/", "in/tiny.wsz", None),
    ("pack", {}, f"in/split/{INDEX}", f"in/split/{INDEX}.wsz", None),
    ("pack", {"bits": 6}, "in/m.safetensors", "in/m.safetensors.wsz", None),
    ("quantize", SCALE, "in/m.safetensors", "in/m_quantized.safetensors", None),
    ("quantize", SCALE, "in/n.npz", "in/n_quantized.npz", None),
    ("quantize", SCALE, "graphs/g.onnx", "graphs/g_quantized.onnx", None),
    ("quantize", SCALE, "in/tiny", "in/tiny_quantized", FOLDER),
    ("quantize", SCALE, "in/split", "in/split_quantized", SHARDED),
    ("quantize", SCALE, f"in/split/{INDEX}", "in/split/model_quantized", SHARDED),
    ("quantize", INTEGERS, "in/m.safetensors", "in/m_integers.safetensors", None),
    ("quantize", INTEGERS, "in/n.npz", "in/n_integers.npz", None),
    ("quantize", INTEGERS, "graphs/g.onnx", "graphs/g_integers.safetensors", None),
    ("quantize", INTEGERS, "in/tiny", "in/tiny_integers.safetensors", None),
    (
        "quantize",
        INTEGERS,
        f"in/split/{INDEX}",
        "in/split/model.safetensors.index_integers.safetensors",
        None,
    ),
    ("quantize", INT8, "graphs/g.onnx", "graphs/g_int8.onnx", None),
    ("quantize", INT4, "graphs/g.onnx", "graphs/g_int4.onnx", None),
    ("quantize", INT8, "boxed", "boxed_int8.onnx", None),
    ("prune", HALF, "in/m.safetensors", "in/m_pruned.safetensors", None),
    ("prune", HALF, "graphs/g.onnx", "graphs/g_pruned.onnx", None),
    ("prune", HALF, "in/tiny", "in/tiny_pruned", FOLDER),
    ("prune", HALF, "in/split", "in/split_pruned", SHARDED),
    ("prune", HALF, f"in/split/{INDEX}", "in/split/model_pruned", SHARDED),
    ("prune", CHANNELS, "graphs/g.onnx", "graphs/g_pruned.onnx", None),
    ("prune", CHANNELS, "boxed", "boxed_pruned.onnx", None),
    ("calibrate", INPUTS, "graphs/g.onnx", "graphs/g.stats", None),
    ("calibrate", INPUTS, "boxed", "boxed.stats", None),
]

MIRROR = ["m.safetensors", "n.npz", *under("tiny", FOLDER), *under("split", SHARDED)]
ARCHIVES = ["m.safetensors.wsz", "n.npz.wsz", "tiny.wsz", "split.wsz"]
GRAPHS = ["g.onnx", "deep/h.onnx"]

# A verb, its options, its sources, and the files that appear in --out-dir.
BATCH_NAMES = [
    ("pack", {}, "in", ARCHIVES),
    ("pack", {}, "in graphs", [*under("in", ARCHIVES), "graphs/g.onnx.wsz", "graphs/deep/h.onnx.wsz"]),
    ("pack", {}, "in/m.safetensors in/tiny", ["m.safetensors.wsz", "tiny.wsz"]),
    ("pack", {}, f"in/split/{INDEX}", [f"{INDEX}.wsz"]),
    (
        "convert",
        {},
        "in",
        ["m.safetensors", "n.safetensors", *under("tiny", FOLDER), "split/model.safetensors"],
    ),
    ("convert", {}, f"in/split/{INDEX}", ["model.safetensors"]),
    ("convert", {"format": "npz"}, "in/m.safetensors", ["m.npz"]),
    ("convert", {"format": "pytorch"}, "in/m.safetensors", ["m.pt"]),
    ("quantize", SCALE, "in", MIRROR),
    ("quantize", SCALE, f"in/split/{INDEX}", under("model", SHARDED)),
    (
        "quantize",
        INTEGERS,
        "in",
        ["m.safetensors", "n.npz", "tiny/model.safetensors", "split/model.safetensors"],
    ),
    ("quantize", INTEGERS, f"in/split/{INDEX}", ["model.safetensors"]),
    ("quantize", INTEGERS, "graphs", ["g.safetensors", "deep/h.safetensors"]),
    ("quantize", INT8, "graphs", GRAPHS),
    ("quantize", INT4, "graphs", GRAPHS),
    ("prune", HALF, "in", MIRROR),
    ("prune", HALF, f"in/split/{INDEX}", under("model", SHARDED)),
    ("prune", CHANNELS, "graphs", GRAPHS),
    ("calibrate", INPUTS, "graphs", ["g.stats", "deep/h.stats"]),
    ("calibrate", INPUTS, "boxed", ["boxed.stats"]),
    ("inspect", {}, "graphs", ["g.onnx.inspect.json", "deep/h.onnx.inspect.json"]),
    ("survey", SCALE, "graphs", ["g.onnx.survey.json", "deep/h.onnx.survey.json"]),
]


def default_names():
    for verb, options, source, output, inside in DEFAULT_NAMES:
        for run in (by_function, by_command):
            with writes(*(under(output, inside) if inside else [output])):
                assert Path(run(verb, source, options)["output"]) == Path(output), (verb, options, source)
            (shutil.rmtree if inside else os.remove)(output)
    with writes("in/m_pruned.safetensors", *under("in/tiny_pruned", FOLDER)):
        command("prune in/m.safetensors in/tiny --sparsity 0.5")


def batch_names():
    for verb, options, sources, outputs in BATCH_NAMES:
        with writes(*under("out", outputs)):
            assert not ws.run_batch(verb, sources.split(), "out", **options).failures
        shutil.rmtree("out")
        with writes(*under("out", outputs)):
            by_command(verb, sources, {**options, "out-dir": "out"})
        shutil.rmtree("out")


def unpacked_names():
    for source, names in [
        ("m.safetensors", ["m.safetensors"]),
        ("tiny", under("tiny", FOLDER)),
        (f"split/{INDEX}", SHARDED),
    ]:
        archive = f"sent/{Path(source).name}.wsz"
        for run, options in [(by_function, {}), (by_command, {}), (by_command, {"out-dir": "sent/out"})]:
            folder = options.get("out-dir", "sent")
            os.mkdir("sent")
            ws.pack(f"in/{source}", archive)
            with writes(*under(folder, names)):
                run("unpack", archive, options)
            for name in names:
                assert Path(folder, name).read_bytes() == (Path("in", source).parent / name).read_bytes()
            shutil.rmtree("sent")


def converted_names():
    with raises(ws.UsageError), writes():
        ws.run_batch("convert", ["in/m.safetensors", "in/n.npz"])
    with writes(*under("copy", FOLDER)):
        ws.convert("in/tiny", "copy")
    with writes("joined/model.safetensors"):
        command(f"convert in/split/{INDEX} -o joined/")
    assert_tensors(load_file("joined/model.safetensors"), TENSORS)
    with writes(*SHARDED):
        command("convert in/n.npz --output model.safetensors --max-shard-size 20kB")
    assert_tensors({**load_file(SHARDS[0]), **load_file(SHARDS[1])}, TENSORS)


def folder_of_graphs():
    with writes("flat/g_pruned.onnx", "flat/h_pruned.onnx"):
        report = command("prune --target_dir graphs --pruned_saved_dir flat --percent 0.25")
    assert [model["weights_removed"] for model in report["models"]] == [2048, 2048]
    with writes("graphs/g_pruned.onnx", "graphs/deep/h_pruned.onnx"):
        command("prune --target_dir graphs")
    limit = threshold(WEIGHTS.values(), 0.05)
    assert_tensors(
        filters("graphs/g_pruned.onnx"), {name: w * (abs(w) >= limit) for name, w in WEIGHTS.items()}
    )
    with writes():
        report = command("prune --target_dir graphs")
    assert (len(report["models"]), len(report["skipped"]), len(report["failures"])) == (0, 4, 0)


def batches():
    report = ws.run_batch("pack", "in", "packed", jobs=1, threads=1)
    assert (report.verb, report.done, report.skipped, len(report.failures)) == ("pack", 4, 0, 0)
    assert sorted(item.report.output_bytes for item in report.items) == sorted(
        map(size, under("packed", ARCHIVES))
    )
    again = command("pack in --out-dir packed --jobs 1")
    assert (again["done"], again["skipped"]) == (0, 4)
    with writes(*under("checked", [f"{name}.verify.json" for name in ARCHIVES])):
        assert command("verify packed --against in --out-dir checked")["passed"] is True
    with writes(*under("back", MIRROR)):
        ws.run_batch(verb="unpack", src="packed", out_dir="back")
    assert all(Path("back", name).read_bytes() == Path("in", name).read_bytes() for name in MIRROR)
    with writes("compared/n.npz.compare.json"):
        command("compare in/m.safetensors in/n.npz --out-dir compared")

    Path("list.csv").write_text("name\nin/m.safetensors\nin/absent.safetensors\n")
    with writes("listed/in/m.safetensors.wsz"):
        report = command("pack list.csv --out-dir listed", status=1)
    assert [Path(failure["source"]).name for failure in report["failures"]] == ["absent.safetensors"]


def reading_and_saving():
    with ws.open("in/m.safetensors") as checkpoint:
        assert isinstance(checkpoint, ws.Checkpoint)
        assert checkpoint.metadata["step"] == "7"
        tensor = checkpoint["fc1.weight"]
        assert isinstance(tensor, ws.Tensor)
        assert (tensor.shape, tensor.dtype, tensor.ndim, tensor.size, tensor.nbytes) == (
            (64, 64),
            "float32",
            2,
            4096,
            16384,
        )
        assert_array_equal(tensor.numpy(), TENSORS["fc1.weight"])
        vector = checkpoint.flatten()
        assert_array_equal(vector, np.concatenate([TENSORS[name].ravel() for name in checkpoint]))
        assert_tensors(checkpoint.unflatten(vector / 2), {name: array / 2 for name, array in TENSORS.items()})
    assert_tensors(ws.load(Path("in/split")), TENSORS)
    assert_tensors(ws.load("in", member="n.npz"), TENSORS)
    assert torch.equal(
        ws.load("in/tiny", framework="torch")["fc2.bias"], torch.from_numpy(TENSORS["fc2.bias"])
    )

    ws.save(TENSORS, "saved.safetensors", metadata={"note": "kept"})
    assert_tensors(load_file("saved.safetensors"), TENSORS)
    assert safe_open("saved.safetensors", "np").metadata()["note"] == "kept"

    assert_array_equal(ws.decode(ws.encode(TENSORS["fc1.weight"])), TENSORS["fc1.weight"])
    assert_array_equal(
        ws.decode(ws.encode(TENSORS["fc1.weight"], scale=64), threads=1), rounded(64)["fc1.weight"]
    )
    assert golomb.encode([0, 1, -1], order=0, signed="h264") == bytes([0b1_010_011_0])
    assert list(golomb.decode(bytes([0b1_010_011_0]), count=3, order=0, signed="h264")) == [0, 1, -1]
    assert golomb.bit_length([0, 1, -1], order=0, signed="sign-bit") == 10


def packing():
    report = ws.pack("in/m.safetensors", "m.wsz")
    assert (report.source_bytes, report.output_bytes, report.lossy) == (
        size("in/m.safetensors"),
        size("m.wsz"),
        False,
    )
    assert json.loads(json.dumps(report.to_dict()))["output_bytes"] == size("m.wsz")
    assert ws.verify("m.wsz", against="in/m.safetensors").passed is True
    assert ws.verify("m.wsz", against="in/tiny/model.safetensors").passed is False

    report = ws.pack(src=Path("in/m.safetensors"), dst=Path("m.wsz"), bits=6, force=True, threads=1)
    assert report.lossy
    assert 5.5 < 8 * size("m.wsz") / VALUES <= 6
    restored = load_file(ws.unpack("m.wsz", "m.safetensors").output)
    assert_array_equal(restored["fc2.bias"], TENSORS["fc2.bias"])
    errors = {name: np.abs(restored[name] - array).max() for name, array in WEIGHTS.items()}
    assert {one.name for one in report.rounding.tensors} == set(WEIGHTS)
    assert 0 < max(errors.values()) < 0.02
    assert_allclose(report.rounding.error.max_error, max(errors.values()), rtol=1e-4)

    report = command("pack in/n.npz -o n.wsz --scale 64 --coder exp-golomb --exclude fc1 --threads 1")
    assert (report["lossy"], report["output_bytes"]) == (True, size("n.wsz"))
    assert_tensors(ws.load("n.wsz"), {**rounded(64), "fc1.weight": TENSORS["fc1.weight"]})

    command("pack in/tiny --base in/m.safetensors -o delta.wsz")
    assert size("delta.wsz") < size("in/m.safetensors") / 10
    os.rename("in/m.safetensors", "moved.safetensors")
    command("unpack delta.wsz --base moved.safetensors -o tuned")
    assert_tensors(load_file("tuned/model.safetensors"), TENSORS)


def inspecting():
    report = ws.inspect("in/m.safetensors", stats=True)
    assert (report.format, report.parameters, report.tensor_bytes) == ("safetensors", VALUES, 4 * VALUES)
    assert {one.name: one.stats.max for one in report.tensors} == {
        name: array.max() for name, array in TENSORS.items()
    }
    report = command("inspect graphs/g.onnx --shape x=2x64x4x4")
    assert (report["macs"], report["file_bytes"]) == (2 * 2 * 64 * 64 * 16, size("graphs/g.onnx"))
    assert [(one["dtype"], one["shape"]) for one in report["tensors"]] == [("float32", [64, 64, 1, 1])] * 2

    assert ws.compare("in/m.safetensors", "in/n.npz").identical is True
    save_file(
        {"fc1.weight": WEIGHTS["fc1.weight"] + 0.5, "fc2.weight": WEIGHTS["fc2.weight"], "new": X},
        "b.safetensors",
    )
    report = command("compare in/m.safetensors b.safetensors --atol 1", status=3)
    assert (report["passed"], report["missing"], report["added"]) == (False, ["fc2.bias"], ["new"])
    report = ws.compare(a="in/m.safetensors", b="b.safetensors", atol=0.6, include=["fc1"])
    assert report.passed is True
    assert_allclose(report.max_error, 0.5, rtol=1e-5)

    integers = np.rint(np.concatenate([array.ravel() for array in TENSORS.values()]).astype(float) * 256)
    shares = np.unique(integers, return_counts=True)[1] / VALUES
    row = ws.survey("in/m.safetensors", scale=[256, 1e4]).rows[0]
    assert (row.values, row.zeros, row.max_integer) == (VALUES, (integers == 0).sum(), integers.max())
    assert_allclose(row.entropy, -(shares * np.log2(shares)).sum())
    report = command("survey in/n.npz --scale 256 --order 0 --signed sign-bit --csv bits.csv")
    assert report["rows"][0]["exp_golomb_bits"] == (2 * np.floor(np.log2(abs(integers) + 1)) + 2).sum()
    assert [
        int(row["values"]) for row in csv.DictReader(Path("bits.csv").read_text("utf-8-sig").splitlines())
    ] == [VALUES]


def converting():
    state = {f"module.{name}": torch.from_numpy(array) for name, array in TENSORS.items()}
    torch.save({"state_dict": state, "epoch": 3}, "last.ckpt")
    report = ws.convert("last.ckpt", "half.safetensors", key="state_dict", dtype="float16")
    assert (report.tensor_count, report.parameters, report.format) == (3, VALUES, "safetensors")
    assert_tensors(
        load_file("half.safetensors"), {name: array.astype(np.float16) for name, array in TENSORS.items()}
    )
    command("convert in/m.safetensors -o last.pt --include fc2 --exclude bias --strip fc2.")
    loaded = torch.load("last.pt", weights_only=True)
    assert_tensors(
        {name: tensor.numpy() for name, tensor in loaded.items()}, {"weight": TENSORS["fc2.weight"]}
    )


def quantising():
    report = ws.quantize("in/m.safetensors", "q.safetensors", scale=256)
    assert_tensors(load_file("q.safetensors"), rounded(256))
    assert (report.scale, report.integers, report.error.values) == (256, False, VALUES)
    assert_allclose(
        report.error.max_error, max(abs(rounded(256)[name] - TENSORS[name]).max() for name in TENSORS)
    )
    command("quantize in/m.safetensors --scale 256 --integers -o i.safetensors")
    assert_tensors(
        load_file("i.safetensors"),
        {name: (array * 256).astype(np.int32) for name, array in rounded(256).items()},
    )
    assert float(safe_open("i.safetensors", "np").metadata()["weightsmith.scale"]) == 256

    report = ws.quantize("graphs/g.onnx", "small.onnx", precision="int8", inputs="x.npz")
    assert (report.precision, report.output_bytes) == ("int8", size("small.onnx"))
    assert size("small.onnx") < 0.75 * size("graphs/g.onnx")
    assert 0 < drift("small.onnx") < 0.05
    report = command("compare graphs/g.onnx small.onnx --inputs x.npz --budget error=0.05")
    (output,) = report["run"]["outputs"]
    assert output["name"] == "y"
    assert_allclose(output["relative_error"], drift("small.onnx"), rtol=0.01)
    with raises(ws.CheckError), writes():
        ws.quantize("graphs/g.onnx", precision="int8", inputs="x.npz", budget="error=1e-9")


def pruning():
    report = ws.prune("in/m.safetensors", "p.safetensors", sparsity=0.25)
    limit = threshold(WEIGHTS.values(), 0.25)
    assert (report.threshold, report.weights, report.weights_removed) == (limit, 8192, 2048)
    assert_tensors(
        load_file("p.safetensors"),
        {**TENSORS, **{name: w * (abs(w) >= limit) for name, w in WEIGHTS.items()}},
    )
    report = command("prune in/n.npz -o p.npz --sparsity 0.5 --scope tensor")
    assert {one["name"]: one["threshold"] for one in report["tensors"]} == {
        name: threshold([w], 0.5) for name, w in WEIGHTS.items()
    }
    command("prune in/n.npz -o p.npz --pattern 2:4 --force")
    fours = WEIGHTS["fc1.weight"].reshape(-1, 4)
    assert_array_equal(
        np.load("p.npz")["fc1.weight"].reshape(-1, 4), fours * (abs(fours) >= np.sort(abs(fours))[:, 2:3])
    )

    report = ws.prune("graphs/g.onnx", "narrow.onnx", sparsity=0.5, channels=True, no_calibration=True)
    assert {name: w.shape for name, w in filters("narrow.onnx").items()} == {
        "fc1.weight": (32, 64),
        "fc2.weight": (64, 32),
    }
    assert (64, 32) in [(group.width_before, group.width_after) for group in report.groups]

    report = ws.calibrate("graphs/g.onnx", "g.stats", inputs="x.npz")
    assert report.samples == len(X)
    assert {(one.name, one.inputs, one.outputs) for one in report.layers} == {
        (name, 64, 64) for name in WEIGHTS
    }
    ws.prune("graphs/g.onnx", "plain.onnx", sparsity=0.5, ops="Conv")
    command("prune graphs/g.onnx -o refitted.onnx --sparsity 0.5 --ops Conv --calibration g.stats")
    assert sum((w == 0).sum() for w in filters("refitted.onnx").values()) == 4096
    assert drift("refitted.onnx") < drift("plain.onnx")
    assert not ws.pack("graphs/g.onnx", "g.wsz", bits=6, calibration="g.stats").uncalibrated
    assert 0 < drift(ws.unpack("g.wsz", "g.onnx").output) < 0.1


def live_models():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.ReLU(), torch.nn.Linear(16, 4))
    example = torch.randn(32, 8)
    cost = wt.profile(model, example, optimizer="sgd")
    assert (cost.parameters, cost.macs, cost.modules["0"].parameters) == (212, 32 * (8 * 16 + 16 * 4), 144)

    with wt.freeze(model, train="2") as frozen:
        assert sum(one.numel() for one in frozen.trainable_parameters()) == 68
        frozen.verify()
        model[0].bias.data += 1
        with raises(ws.WeightsmithError):
            frozen.verify()
        model[0].bias.data -= 1
    assert model[0].weight.requires_grad

    with writes("live.stats", "live.onnx"):
        coverage = wt.calibrate(model, [example], "live.stats", logits=True)
        assert wt.export_onnx(model, example, "live.onnx", opset=17).passed
    assert {(one.name, one.vectors) for one in coverage.layers} == {("0.weight", 32), ("2.weight", 32)}
    (output,) = onnxruntime.InferenceSession("live.onnx").run(["output"], {"input": example[:5].numpy()})
    assert_allclose(output, model(example[:5]).detach(), atol=1e-5)


def errors():
    assert issubclass(ws.UsageError, ws.WeightsmithError)
    assert issubclass(ws.CheckError, ws.WeightsmithError)
    ws.pack("in/m.safetensors", "m.wsz")
    intact = Path("m.wsz").read_bytes()
    Path("cut.wsz").write_bytes(intact[:-100])
    with writes():
        with raises(ws.WeightsmithError):
            ws.pack("in/n.npz", "m.wsz")
        with raises(ws.WeightsmithError):
            ws.prune("in/n.npz", "in/n.npz", sparsity=0.5, force=True)
        with raises(ws.WeightsmithError):
            ws.open("absent.safetensors")
        with raises(ws.UsageError):
            ws.prune("in/n.npz", sparsity=1.5)
        for status, line in [
            (0, "verify m.wsz --quiet"),
            (1, "unpack cut.wsz -o cut.safetensors -q"),
            (2, "pack in/n.npz --bits 4 --scale 256"),
            (3, "verify m.wsz --against in/tiny/model.safetensors"),
        ]:
            done = subprocess.run(
                [Path(sysconfig.get_path("scripts"), "weightsmith"), *line.split()], capture_output=True
            )
            assert done.returncode == status, done
            assert b"Traceback" not in done.stderr, done
            assert status or not done.stdout
    assert Path("m.wsz").read_bytes() == intact


if __name__ == "__main__":
    for part in (
        default_names,
        batch_names,
        unpacked_names,
        converted_names,
        folder_of_graphs,
        batches,
        reading_and_saving,
        packing,
        inspecting,
        converting,
        quantising,
        pruning,
        live_models,
        errors,
    ):
        with fresh_models():
            part()
    print("finished")
