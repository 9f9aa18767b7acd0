"""Changing a model's folder, converting it to GGUF, and reading the result."""

import json

import gguf
import pytest

import weightsmith as ws


def converted(source, **options):
    path = source.with_name("model.gguf")
    ws.convert(source, path, force=True, **options)
    return path


def refusal(folder, **options):
    with pytest.raises(ws.WeightsmithError) as caught:
        converted(folder, **options)
    assert not folder.with_name("model.gguf").exists()
    return str(caught.value)


def edit(path, *, without=(), **changes):
    fields = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps({k: v for k, v in fields.items() if k not in without} | changes))


def field(path, key):
    found = gguf.GGUFReader(path).get_field(key)
    return found and found.contents()
