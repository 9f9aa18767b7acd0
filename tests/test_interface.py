"""The public names, flags and JSON fields are those in interface.txt, which may grow but never shrink."""

import dataclasses
import inspect
import pkgutil
import types
import typing
from importlib import import_module
from pathlib import Path

import numpy as np
import torch
import typer

import weightsmith
from weightsmith.cli.app import app
from weightsmith.core.report import Report
from weightsmith.core.tensor import ArrayTensor
from weightsmith.onnx.grounding_dino import Detection, Query
from weightsmith.torch import freeze, profile

MODULES = ["weightsmith", "weightsmith.golomb", "weightsmith.torch", "weightsmith.onnx.grounding_dino"]


def members():
    """An object of each kind that a public function returns, with its public members. Reports come later."""
    checkpoint = weightsmith.Checkpoint({"w": ArrayTensor(np.ones(1))})
    model = torch.nn.Linear(1, 1)
    yield "Checkpoint", checkpoint, "aliases distinct flatten metadata unflatten"
    yield "Tensor", checkpoint["w"], "chunks dtype nbytes ndim numpy read shape size"
    yield "Report", Report(), "to_dict"
    yield "Profile", profile(model, torch.ones(1)), "table training_bytes"
    yield "Frozen", freeze(model, "bias"), "model names trainable_parameters unfreeze verify"
    yield "Query", Query({}, {}, (1, 1)), "detections image_size inputs"
    yield "Detection", Detection("car", 1, (0, 0, 1, 1)), "box label score"


def described(name, value):
    yield f"python {name}"
    if inspect.isroutine(value):
        for position, one in enumerate(inspect.signature(value).parameters.values()):
            place = f" at {position}" if one.kind is one.POSITIONAL_OR_KEYWORD else ""
            default = "" if one.default is one.empty else f" = {one.default!r}"
            yield f"python {name}({one.name}{default}){place}"


def python_names():
    for module in map(import_module, MODULES):
        for name in module.__all__:
            yield from described(f"{module.__name__}.{name}", getattr(module, name))
    for kind, example, names in members():
        for name in names.split():
            yield from described(f"{kind}.{name}", getattr(example, name))


def flags():
    for verb, command in typer.main.get_command(app).commands.items():
        for parameter in command.params:
            yield from (f"flag {verb} {name}" for name in parameter.opts if name.startswith("-"))


def json_type(kind):
    origin = typing.get_origin(kind)
    if origin in (typing.Union, types.UnionType):
        return " or ".join(map(json_type, typing.get_args(kind)))
    if origin is dict or dataclasses.is_dataclass(kind):
        return "object"
    return "list" if origin in (list, tuple) else "null" if kind is types.NoneType else kind.__name__


def fields_of(kind, path):
    if dataclasses.is_dataclass(kind):
        hints = typing.get_type_hints(kind)
        for field in dataclasses.fields(kind):
            yield f"json {path}.{field.name}: {json_type(hints[field.name])}"
            if hints[field.name] is not Report:
                yield from fields_of(hints[field.name], f"{path}.{field.name}")
    for argument in typing.get_args(kind):
        yield from fields_of(argument, path)


def json_fields():
    for module in pkgutil.walk_packages(weightsmith.__path__, "weightsmith."):
        import_module(module.name)
    kinds = Report.__subclasses__()
    for kind in kinds:
        kinds += kind.__subclasses__()
        if kind.__module__.startswith("weightsmith."):
            yield from fields_of(kind, kind.__name__)


def surface():
    return {*python_names(), *flags(), *json_fields()}


def test_the_public_surface_is_the_listed_one():
    listed, found = set(Path(__file__).with_name("interface.txt").read_text().splitlines()), surface()
    assert sorted(listed - found) == [], "programs rely on these"
    assert sorted(found - listed) == [], "add these to interface.txt, if they are meant to last"
