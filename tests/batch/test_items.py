"""What a batch takes as one item, and where its output goes."""

import json
import os

import numpy as np
import onnx
import pytest
from safetensors.numpy import load_file

import weightsmith as ws
from tests.batch.stores import contents, flat_store, sharded, weights
from weightsmith.batch.runner import run_batch
from weightsmith.core.errors import OutputError, UsageError


@pytest.fixture
def store(tmp_path):
    root = tmp_path / "store"
    weights(root / "loose/a.safetensors")
    np.savez(root / "loose/b.npz", **{"layer.weight": np.linspace(-1, 1, 64, dtype=np.float32).reshape(8, 8)})
    (sharded(root / "llama") / "config.json").write_text("{}")
    weights(root / "run/step-1/model.safetensors", 1)
    weights(root / "run/step-1/optimizer.pt", 2, "state.0.exp_avg")
    (root / "run/step-1/random_states_0.pkl").write_bytes(b"state")
    return root


def test_pack_keeps_folders_together_and_unpack_gives_the_store_back(store, tmp_path):
    (store / "README.md").write_text("A store.")
    report = run_batch("pack", store, tmp_path / "packed")
    names = ["llama.wsz", "loose/a.safetensors.wsz", "loose/b.npz.wsz", "run/step-1.wsz"]
    assert list(contents(tmp_path / "packed")) == names
    assert "1 file that no model owns, such as README.md" in report.notes[0]
    run_batch("unpack", tmp_path / "packed", tmp_path / "back")
    (store / "README.md").unlink()
    assert contents(tmp_path / "back") == contents(store)


def test_a_store_passes_only_if_archives_hold_all_of_it(cli, store):
    weights(sharded(store / "mixed") / "other.safetensors")
    run_batch("pack", store, packed := store.with_name("packed"))
    assert cli("verify", packed, "--against", store).status == 0
    (store / "README.md").write_text("A store.")
    (packed / "loose/b.npz.wsz").unlink()
    outcome = cli("verify", packed, "--against", store, "--json")
    assert (outcome.status, list(outcome.json["differences"])) == (3, ["README.md", "loose/b.npz"])
    assert "keep the originals" in cli("verify", packed, "--against", store).stdout


def test_the_report_names_an_archive_that_had_no_original(cli, store):
    run_batch("pack", store, packed := store.with_name("packed"))
    (store / "loose/b.npz").unlink()
    notes = cli("verify", packed, "--against", store, "--json", "-q").json["notes"]
    assert any("without an original" in each and "b.npz.wsz" in each for each in notes)


def test_a_store_that_holds_its_archives_or_an_empty_folder_does_not_pass(store):
    packed = run_batch("pack", store, store / "packed")
    (store / "logs").mkdir()
    report = run_batch("verify", store / "packed", against=store)
    assert not report.passed
    assert report.differences.keys() == {"logs/", *(item.output for item in packed.items)}


@pytest.mark.parametrize("name", ["old.wsz", "old.safetensors.wsz", "loose/a.wsz"])
def test_an_archive_in_a_store_is_verified_against_its_twin(store, tmp_path, name):
    ws.pack(weights(tmp_path / "gone.safetensors", 5), store / name)
    run_batch("pack", store, tmp_path / "packed")
    assert run_batch("verify", tmp_path / "packed", against=store).passed
    ws.pack(weights(tmp_path / "gone.safetensors", 6), store / name, force=True)
    assert run_batch("verify", tmp_path / "packed", against=store).passed is False


def test_force_does_not_replace_the_base_of_another_item(tmp_path):
    base = weights(tmp_path / "out/a.safetensors")
    ws.pack(weights(tmp_path / "b.safetensors"), tmp_path / "store/b.safetensors.wsz", base=base)
    weights(tmp_path / "store/a.safetensors", 1)
    before = base.read_bytes()
    report = run_batch("quantize", tmp_path / "store", tmp_path / "out", scale=4, force=True)
    assert ["is an input of" in failure.error for failure in report.failures] == [True]
    assert (report.done, base.read_bytes()) == (1, before)


@pytest.mark.parametrize(
    ("verb", "options"),
    [
        ("quantize", {"precision": "int8"}),
        ("prune", {"channels": True, "no_calibration": True, "sparsity": 0.5}),
    ],
)
def test_a_graph_that_is_written_without_its_folder_gets_a_suffix(tmp_path, verb, options):
    (folder := tmp_path / "store/net-0.5B").mkdir(parents=True)
    (folder / "config.json").write_text("{}")
    layers = {name: np.random.default_rng(0).standard_normal((64, 64), np.float32) for name in "ab"}
    graph = onnx.parser.parse_model(
        """<ir_version: 8, opset_import: ["": 17]> net (float[N, 64] x) => (float[N, 64] y)
        { h = MatMul(x, a)  r = Relu(h)  y = MatMul(r, b) }"""
    )
    graph.graph.initializer.extend(
        onnx.numpy_helper.from_array(array, name) for name, array in layers.items()
    )
    onnx.save(graph, folder / "model.onnx")
    assert run_batch(verb, tmp_path / "store", tmp_path / "out", **options).failures == []
    assert list(contents(tmp_path / "out")) == ["net-0.5B.onnx"]


def test_a_store_that_holds_a_base_does_not_pass(store, tmp_path):
    run_batch("pack", store, tmp_path / "packed")
    base = store / "loose/a.safetensors"
    ws.pack(store / "run/step-1", archive := tmp_path / "packed/run/step-1.wsz", base=base, force=True)
    report = run_batch("verify", tmp_path / "packed", against=store)
    assert (report.passed, report.differences) == (False, {str(base): f"is a base of {archive}"})


def test_the_final_model_of_a_training_run_keeps_its_config(store, tmp_path):
    weights(store / "run/model.safetensors", 3)
    (store / "run/config.json").write_text("{}")
    np.savez(store / "run/training_args.npz")
    (store / "run/step-1/random_states_0.pkl").unlink()
    report = run_batch("convert", store / "run", tmp_path / "out")
    assert (report.failures, list(contents(tmp_path / "out"))) == (
        [],
        ["run/config.json", "run/model.safetensors"],
    )
    assert ws.compare(store / "run/model.safetensors", tmp_path / "out/run").identical
    assert "step-1/model.safetensors" in report.notes[0]
    assert list(ws.load(store / "run", member="step-1")) == ["layer.weight"]


def test_training_state_beside_several_models_is_no_item(store, tmp_path):
    weights(store / "run/step-1/ema.safetensors")
    report = run_batch("prune", store / "run", tmp_path / "out", sparsity=0.5)
    assert (report.done, report.failures) == (2, [])
    assert "optimizer.pt" in report.notes[0]


@pytest.mark.parametrize(("verb", "options"), [("quantize", {"scale": 4}), ("prune", {"sparsity": 0.5})])
def test_damaged_training_state_is_not_copied_in_silence(store, tmp_path, verb, options):
    os.truncate(store / "run/step-1/optimizer.pt", 100)
    (failure,) = run_batch(verb, store, tmp_path / "out", **options).failures
    assert "optimizer.pt" in failure.error


@pytest.mark.parametrize(
    ("pattern", "names"),
    [
        ("m*", ["m.safetensors.index.json.wsz"]),
        ("m-*", ["m.safetensors.index.json.wsz"]),
        ("m-0000[12]-*", [f"m-0000{n}-of-00003.safetensors.wsz" for n in (1, 2)]),
    ],
)
def test_shards_that_are_all_named_are_one_item(tmp_path, pattern, names):
    shards = {
        f"w{n}": weights(tmp_path / f"m-0000{n}-of-00003.safetensors", n, f"w{n}").name for n in (1, 2, 3)
    }
    (tmp_path / "m.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    run_batch("pack", list(tmp_path.glob(pattern)), tmp_path / "out")
    assert list(contents(tmp_path / "out")) == names


@pytest.mark.parametrize(("verb", "options"), [("quantize", {"scale": 4}), ("prune", {"sparsity": 0.5})])
@pytest.mark.parametrize("packed", [False, True])
def test_a_rewritten_store_has_the_same_files_and_exact_training_state(
    store, tmp_path, verb, options, packed
):
    if packed:
        (store / "run/step-1/optimizer.pt").unlink()
        run_batch("pack", store, tmp_path / "packed")
    report = run_batch(verb, tmp_path / "packed" if packed else store, tmp_path / "out", **options)
    before, after = contents(store), contents(tmp_path / "out")
    assert (report.done, report.failures, list(after)) == (4, [], list(before))
    changed = {name for name in before if before[name] != after[name]}
    assert changed == {name for name in before if name.endswith((".safetensors", ".npz"))}


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ({}, ["llama/model.safetensors", "loose/a.safetensors", "loose/b.safetensors"]),
        ({"format": "pt"}, ["llama.pt", "loose/a.pt", "loose/b.pt", "run/step-1.pt"]),
        ({"max_shard_size": "1GB"}, ["loose/a/model.safetensors", "loose/b/model.safetensors"]),
    ],
)
def test_convert_names_outputs_by_their_format(store, tmp_path, options, names):
    assert run_batch("convert", store, tmp_path / "out", **options).done == 4
    assert set(names) <= contents(tmp_path / "out").keys()


def test_shards_beside_another_model_get_a_folder_of_their_own(tmp_path):
    weights(sharded(tmp_path / "store") / "other.safetensors")
    assert run_batch("quantize", tmp_path / "store", tmp_path / "out", scale=4).done == 2
    assert sorted(ws.load(tmp_path / "out/model")) == ["a.weight", "b.weight"]


def test_an_onnx_model_keeps_its_data_file(tmp_path):
    onnx = pytest.importorskip("onnx")
    values = np.linspace(-1, 1, 1024, dtype=np.float32).reshape(32, 32)
    node = onnx.helper.make_node("MatMul", ["x", "w"], ["y"])
    graph = onnx.helper.make_graph([node], "g", [], [], [onnx.numpy_helper.from_array(values, "w")])
    (store := tmp_path / "store").mkdir()
    onnx.save(onnx.helper.make_model(graph), store / "m.onnx", save_as_external_data=True, location="m.bin")
    assert run_batch("quantize", store, tmp_path / "out", scale=4).done == 1
    stored = onnx.load(tmp_path / "out/m.onnx").graph.initializer[0]
    np.testing.assert_array_equal(onnx.numpy_helper.to_array(stored), np.round(values * 4) / 4)
    (tmp_path / "out/m.bin").unlink()
    assert run_batch("quantize", store, tmp_path / "out", scale=4).done == 1


def test_a_folder_its_entries_and_a_list_of_them_give_one_tree(store, tmp_path):
    rows = ["llama", "loose/a.safetensors", "loose/b.npz", "run"]
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "elsewhere/list.csv").write_text("\n".join(["name", *(str(store / row) for row in rows)]))
    run_batch("pack", store, tmp_path / "1")
    run_batch("pack", store.iterdir(), tmp_path / "2")
    run_batch("pack", tmp_path / "elsewhere/list.csv", tmp_path / "3")
    assert contents(tmp_path / "1") == contents(tmp_path / "2") == contents(tmp_path / "3")


def test_a_failure_is_named_and_the_rest_go_on(store, tmp_path):
    (store / "broken.pt").write_text("not weights")
    (store / "loose/loop.safetensors").symlink_to("loop.safetensors")
    (store / "loose/up").symlink_to("..")
    report = run_batch("pack", [store, tmp_path / "gone.pt"], tmp_path / "out")
    assert report.done == 4
    failed = [os.path.basename(failure.source) for failure in report.failures]
    assert failed == ["gone.pt", "broken.pt", "loop.safetensors"]
    assert all(failure.source in failure.error for failure in report.failures)


@pytest.mark.parametrize("names", [("a/m.pt", "b/m.pt"), ("a/m.pt", "b/M.pt"), ("a/m.pt", "a/m.bin")])
def test_outputs_that_collide_are_refused_before_any_work(tmp_path, names):
    sources = [weights(tmp_path / name) for name in ("first.pt", *names)]
    with pytest.raises(OutputError, match="would both be written to"):
        run_batch("convert", sources, tmp_path / "out", force=True)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("verb", "inside"), [("convert", "loose"), ("pack", "llama/out")])
def test_an_output_never_lands_on_or_in_a_source(store, verb, inside):
    before = contents(store)
    with pytest.raises(OutputError, match="would change the source"):
        run_batch(verb, store / inside.split("/")[0], store / inside, force=True)
    assert contents(store) == before


@pytest.mark.parametrize("out", [".", "packed", "loose/packed"])
def test_outputs_among_the_sources_are_not_taken_as_sources(store, out):
    assert run_batch("pack", store, store / out).done == 4
    again = run_batch("pack", store, store / out)
    assert (again.done, again.skipped, again.failures, again.notes) == (0, 4, [], [])


def test_without_an_output_folder_each_named_source_has_its_output_beside_it(store):
    report = run_batch("quantize", [store / "llama", store / "loose/a.safetensors"], scale=4)
    assert [os.path.relpath(item.output, store) for item in report.items] == [
        "llama_quantized",
        "loose/a_quantized.safetensors",
    ]


@pytest.mark.parametrize("options", [{"bits": -1}, {"bitz": 4}, {"jobs": 0}, {"jobs": 2, "cluster": "x"}])
def test_wrong_options_are_one_error(store, tmp_path, options):
    with pytest.raises(UsageError):
        run_batch("pack", store, tmp_path / "out", **options)
    assert not [path for path in tmp_path.glob("out/**/*") if path.is_file()]


def test_a_verb_that_only_reads_writes_each_report(tmp_path):
    store = flat_store(tmp_path / "store", 2)
    reference = store / "m00.safetensors"
    for _ in range(2):
        report = run_batch("compare", store, tmp_path / "out", a=reference, atol=0)
        assert [item.passed for item in report.items] == [True, False]
    assert (report.done, report.passed) == (2, False)
    written = json.loads((tmp_path / "out/m01.safetensors.compare.json").read_text())
    a, b = (load_file(path)["layer.weight"] for path in sorted(store.iterdir()))
    assert written["max_error"] == pytest.approx(np.abs(a - b).max())


def test_stored_reports_hold_no_time_that_would_differ_between_runs(store, tmp_path):
    for out in ("first", "second"):
        run_batch("survey", store, tmp_path / out, scale=256)
    assert contents(tmp_path / "first") == contents(tmp_path / "second") != {}
