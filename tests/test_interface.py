"""The public names, flags and JSON fields are those in interface.txt, which may grow but never shrink."""

import dataclasses
import inspect
import pkgutil
import typing
from importlib import import_module
from pathlib import Path

import numpy as np
import typer

import weightsmith
from weightsmith.cli.app import app
from weightsmith.core.report import Report
from weightsmith.core.tensor import ArrayTensor

MODULES = ["weightsmith", "weightsmith.golomb", "weightsmith.torch", "weightsmith.onnx.grounding_dino"]
MEMBERS = {
    "Checkpoint": ["aliases", "distinct", "flatten", "metadata", "unflatten"],
    "Tensor": ["chunks", "dtype", "nbytes", "ndim", "numpy", "read", "shape", "size"],
}


def python_names():
    for module in map(import_module, MODULES):
        for name in module.__all__:
            yield f"python {module.__name__}.{name}"
            if inspect.isfunction(function := getattr(module, name)):
                for position, one in enumerate(inspect.signature(function).parameters.values()):
                    place = f" at {position}" if one.kind is one.POSITIONAL_OR_KEYWORD else ""
                    default = "" if one.default is one.empty else f" = {one.default!r}"
                    yield f"python {module.__name__}.{name}({one.name}{default}){place}"
    checkpoint = weightsmith.Checkpoint({"w": ArrayTensor(np.ones(1))})
    for kind, example in {"Checkpoint": checkpoint, "Tensor": checkpoint["w"]}.items():
        yield from (f"python weightsmith.{kind}.{name}" for name in MEMBERS[kind] if hasattr(example, name))


def flags():
    for verb, command in typer.main.get_command(app).commands.items():
        for parameter in command.params:
            yield from (f"flag {verb} {name}" for name in parameter.opts if name.startswith("-"))


def fields_of(kind, path):
    if dataclasses.is_dataclass(kind):
        hints = typing.get_type_hints(kind)
        for field in dataclasses.fields(kind):
            yield f"json {path}.{field.name}"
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
