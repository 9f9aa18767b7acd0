"""Real reports have the fields that docs/json.md lists, with the listed types."""

import re
from pathlib import Path

import numpy as np
import onnx
import pytest
import transformers

import weightsmith as ws
from tests.formats.llama_cpp import TEXT, make_model
from tests.formats.test_adapters import adapted
from tests.onnx.precision.models import correlated, perceptron
from weightsmith.cli.app import VERBS

PAGE = (Path(__file__).parents[2] / "docs/json.md").read_text(encoding="utf-8")
SECTIONS = dict(re.findall(r"^### (.+)\n((?:(?!#).*\n)*)", PAGE, re.MULTILINE))
REPORTS = re.findall(r"^### (.+)", PAGE.partition("## Verbs")[2], re.MULTILINE)
TYPES = {
    "string": lambda value: type(value) is str,
    "integer": lambda value: type(value) is int,
    "number": lambda value: type(value) in (int, float) or value in ("nan", "inf", "-inf"),
    "boolean": lambda value: type(value) is bool,
    "list": lambda value: type(value) is list,
    "object": lambda value: type(value) is dict,
    "strings": lambda value: type(value) is list and all(type(each) is str for each in value),
    "reasons": lambda value: type(value) is dict and all(type(each) is str for each in value.values()),
    "block": lambda value: type(value) in (dict, list),
}
# For each entry of the page, commands whose reports together reach all of its fields.
COMMANDS = {
    "pack": [
        "pack state.npz --base a.npz --optimizer-bits 6",
        "pack g.onnx --budget kl=0.01 --inputs x.npz",
    ],
    "unpack": ["unpack store/b.wsz -o unpacked.npz"],
    "verify": ["verify store/b.wsz --against a.npz"],
    "list": ["list store", "list damaged"],
    "remove": ["remove doomed/a.wsz"],
    "inspect": ["inspect g.onnx --stats", "inspect lora"],
    "convert": ["convert llama --adapter lora -o merged/", "convert a.npz --dtype float16 -o a.pt"],
    "compare": ["compare a.npz b.npz --atol 0", "compare llama llama --text text.txt"],
    "quantize, for a language model": ["quantize llama --precision q4_0 --no-calibration --text text.txt"],
    "quantize, for a release": ["quantize llama --precision q4_0 --no-calibration --text text.txt -o out/"],
    "quantize, for ONNX": [
        "quantize g.onnx --precision int8 --inputs x.npz",
        "quantize g.onnx --precision float16 --inputs huge.npz",
    ],
    "quantize, for fixed point": ["quantize a.npz --scale 256"],
    "survey": ["survey a.npz damaged/bad.onnx --scale 256"],
    "prune": [
        "prune g.onnx --sparsity 0.1 -o sparse.onnx",
        "prune g.onnx --channels --sparsity 0.25 --inputs x.npz -o narrow.onnx",
    ],
    "prune, with --target_dir": ["prune --target_dir damaged"],
    "calibrate": ["calibrate g.onnx --inputs x.npz"],
    "export": ["export resnet --shape pixel_values=1x3x32x32"],
    "A batch": ["pack a.npz damaged/bad.onnx --out-dir packed"],
}


def listed(section, prefix=""):
    """Yield the path, the type and the nullability of each field, also of the blocks that are linked."""
    for block in re.findall(r"\[(\w+)\]", "".join(re.findall(r"^With .*", SECTIONS[section], re.MULTILINE))):
        yield from listed(block, prefix)
    for names, kind in re.findall(r"^\| (`.*?) \| (.*?) \|", SECTIONS[section], re.MULTILINE):
        block = re.match(r"\[(\w+)\]", kind)
        for name, optional in re.findall(r"`(.*?)`(\??)", names):
            yield prefix + name, "block" if block else kind, bool(optional)
            yield from listed(block[1], f"{prefix}{name}.") if block else ()


def values_at(value, keys):
    """Return what lies at a path, through lists. Raises KeyError if an object on the way lacks its key."""
    if not keys:
        return [value]
    items = [] if value is None else value if isinstance(value, list) else [value]
    return [found for item in items for found in values_at(item[keys[0]], keys[1:])]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reports")
    weight, noise = np.random.default_rng(0).normal(size=(2, 64, 64)).astype(np.float32)
    np.savez(folder / "a.npz", weight=weight, bias=weight[0])
    np.savez(folder / "b.npz", weight=weight + noise / 1000, bias=weight[0, :8])
    np.savez(folder / "state.npz", weight=weight, exp_avg=noise, exp_avg_sq=1 + weight**2)
    for store in ("store", "doomed"):
        base = ws.pack(folder / "a.npz", folder / store / "a.wsz").output
        ws.pack(folder / "b.npz", folder / store / "b.wsz", base=base)

    onnx.save(perceptron(), folder / "g.onnx")
    np.savez(folder / "x.npz", x=correlated(64, 64))
    np.savez(folder / "huge.npz", x=1e5 * correlated(64, 64))  # too large for float16
    (damaged := folder / "damaged").mkdir()
    onnx.save(perceptron(), damaged / "sound_pruned.onnx")
    (damaged / "bad.onnx").write_bytes((folder / "g.onnx").read_bytes()[:999])
    (damaged / "bad.wsz").write_bytes((folder / "store/a.wsz").read_bytes()[:999])

    adapted(make_model(folder / "llama", "llama", layers=1), folder / "lora")
    (folder / "text.txt").write_text(TEXT * 3, encoding="utf-8")
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1])
    transformers.ResNetForImageClassification(config).save_pretrained(folder / "resnet")
    return folder


def test_every_verb_has_an_entry():
    assert {entry.split(",")[0] for entry in REPORTS} == {*VERBS, "A batch"}


@pytest.mark.parametrize("entry", REPORTS)
def test_reports_have_the_listed_fields_with_the_listed_types(cli, folder, monkeypatch, entry):
    monkeypatch.chdir(folder)
    reports = [cli(*command.split(), "--json").json for command in COMMANDS[entry]]
    fields = list(listed(entry))
    assert fields, "the entry has no table"
    for path, kind, optional in [*listed("Report"), *fields]:
        values = values_at(reports, path.split("."))
        assert values, f"no report reaches {path}"
        wrong = [each for each in values if not (optional if each is None else TYPES[kind](each))]
        assert not wrong, f"{path} is no {kind}"
