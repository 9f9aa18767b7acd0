import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from weightsmith.sources.expansion import expand


def weights(path, name="w"):
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file({name: np.ones(2, np.float32)}, path)


def relatives(*locations):
    return [item.relative for item in expand(locations).items]


def test_a_folder_gives_each_model_once_and_all_that_is_named_like_one(tmp_path):
    for name in "ab":
        weights(tmp_path / f"big/{name}.safetensors", name)
    index = {"weight_map": {name: f"{name}.safetensors" for name in "ab"}}
    (tmp_path / "big/model.safetensors.index.json").write_text(json.dumps(index))
    weights(tmp_path / "no_suffix")
    for name in ("README.md", "config.json", "BROKEN.PT", "broken.bin", "._a.pt"):
        (tmp_path / name).write_text("{}")
    assert relatives(tmp_path) == ["BROKEN.PT", "big/model.safetensors.index.json", "broken.bin", "no_suffix"]


def test_a_data_file_belongs_to_its_graph(tmp_path):
    onnx = pytest.importorskip("onnx")
    graph = onnx.helper.make_graph([], "g", [], [], [onnx.numpy_helper.from_array(np.ones(999), "w")])
    onnx.save(
        onnx.helper.make_model(graph), tmp_path / "m.onnx", save_as_external_data=True, location="m.bin"
    )
    assert relatives(tmp_path) == ["m.onnx"]


def test_a_folder_of_lists_gives_each_file_once_and_names_the_line_of_a_missing_one(tmp_path):
    weights(tmp_path / "data/a.safetensors")
    (tmp_path / "lists").mkdir()
    (tmp_path / "lists/one.csv").write_text("name\n..\\data\\gone.pt\n../data/a.safetensors\none.csv\n")
    (tmp_path / "lists/two.CSV").write_text("name\n../data\n")
    (tmp_path / "lists/wrong.csv").write_text("path\n../data\n")
    found = expand([tmp_path / "lists"])
    assert [item.relative for item in found.items] == ["a.safetensors"]
    missing, wrong = (failure.error for failure in found.failures)
    assert "gone.pt does not exist. It is named on line 2 of" in missing
    assert "wrong.csv has no `name` column" in wrong


def test_other_tables_beside_weights_are_noted_and_no_failure(tmp_path, notes):
    weights(tmp_path / "a.safetensors")
    (tmp_path / "labels.csv").write_text("id,name\n0,cat\n")
    (tmp_path / "list.csv").write_text("name\na.safetensors\n")
    found = expand([tmp_path])
    assert (len(found.items), found.failures) == (1, [])
    assert ["labels.csv" in note for note in notes] == [True]


def test_what_holds_nothing_is_a_failure(tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "list.csv").write_text("name\n")
    found = expand([tmp_path / "empty", tmp_path / "list.csv", tmp_path / "gone"])
    assert (len(found.failures), found.items) == (3, [])


def test_a_name_may_start_with_a_tilde(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    weights(tmp_path / "~1.safetensors")
    (tmp_path / "list.csv").write_text("name\n~1.safetensors\n")
    assert relatives("list.csv") == relatives(".") == ["~1.safetensors"]
