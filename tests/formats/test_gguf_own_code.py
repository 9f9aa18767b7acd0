"""A model whose config names code of its own, which llama.cpp cannot run."""

import json

import pytest

import weightsmith as ws
from tests.formats.llama_cpp import make_model


def converted(folder, auto_map):
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"auto_map": auto_map}))
    ws.convert(folder, folder.with_suffix(".gguf"), force=True)
    return folder.with_suffix(".gguf").read_bytes()


def test_a_class_of_its_own_is_refused_and_an_old_auto_map_is_not(tmp_path):
    make_model(folder := tmp_path / "model", "llama")
    old = {"AutoConfig": "old.OldConfig", "AutoModelForCausalLM": "owner/repo--old.LlamaForCausalLM"}
    assert converted(folder, old) == converted(folder, None)
    with pytest.raises(ws.WeightsmithError, match=r"own\.LlamaBidirectionalModel.*remove auto_map"):
        converted(folder, {"AutoModel": "own.LlamaBidirectionalModel"})
