"""Writing the int32 values themselves, with the scale that turns them back."""

import json
from collections.abc import Mapping
from pathlib import PurePosixPath

import numpy as np

from weightsmith.core.checkpoint import Checkpoint
from weightsmith.core.dtypes import DTYPES, name_of
from weightsmith.core.errors import InputError, UsageError
from weightsmith.core.tensor import ArrayTensor, map_values
from weightsmith.formats.model import Model
from weightsmith.jobs.destination import Destination
from weightsmith.shrink.fixed_point import Extent, to_integers
from weightsmith.sources.source import Source
from weightsmith.storage.locations import Location

_SCALE_KEY = "weightsmith.scale"
_DTYPES_KEY = "weightsmith.dtypes"
_SUFFIXES = {"safetensors": ".safetensors", "pytorch": ".pt", "npz": ".npz"}  # the formats that hold int32


def integer_destination(source: Source, model: Model, dst: Location | None, force: bool) -> Destination:
    """By default one file, in the source's format if that can hold the integers, else safetensors."""
    if dst is None:
        stem = PurePosixPath(source.name).stem if source.entry else source.name
        dst = source.beside(f"{stem}_integers{_SUFFIXES.get(model.format, '.safetensors')}")
    destination = Destination.of(dst, None, None, force, source.inputs())
    if destination.format.name not in _SUFFIXES:
        raise UsageError(f"{dst} cannot hold int32 values. End its name in {', '.join(_SUFFIXES.values())}.")
    return destination


def as_integers(model: Model, extents: Mapping[str, Extent], scale: float, format: str) -> Checkpoint:
    """The model with the tensors of `extents` as integers, to be written in `format`.

    The scale goes in the metadata, or where the format has none, in a tensor of its own.
    """
    checkpoint = model.checkpoint
    if _SCALE_KEY in checkpoint.metadata or _SCALE_KEY in checkpoint:
        raise InputError(f"{model.label} holds integers at a scale already. Start from the original.")
    for name, extent in extents.items():
        if extent.non_finite:
            raise InputError(
                f"{model.label}: tensor {name!r} holds NaN or infinity, "
                "which no integer stands for. Leave out --integers, or --exclude the tensor."
            )
    tensors = dict(checkpoint)
    dtypes = {}
    for name, tensor in checkpoint.items():
        if checkpoint.aliases.get(name, name) in extents:
            dtypes[name] = name_of(tensor.dtype)
            tensors[name] = map_values(
                tensor, lambda x: to_integers(x, scale).astype(np.int32), DTYPES["int32"]
            )
    if format != "safetensors":
        tensors[_SCALE_KEY] = ArrayTensor(np.array(scale))
        return Checkpoint(tensors, checkpoint.metadata, checkpoint.aliases)
    record = {_SCALE_KEY: repr(scale), _DTYPES_KEY: json.dumps(dtypes)}
    return Checkpoint(tensors, checkpoint.metadata | record, checkpoint.aliases)
