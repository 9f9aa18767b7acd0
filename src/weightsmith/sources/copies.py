"""Telling whether two checkpoints of a folder hold the same model, in whatever format, names and dtype."""

import posixpath
from collections import defaultdict

import numpy as np

from weightsmith.core.dtypes import DTYPES, is_float, round_to
from weightsmith.core.strided import transpose
from weightsmith.core.tensor import Tensor
from weightsmith.formats.model import Model
from weightsmith.storage.hub_copies import copies_among

_GLIMPSE = 1024  # values, which nearly always settle a comparison


def is_copy(other: Model, model: Model) -> bool:
    """Return whether loaders take the two for one model, or `other` holds most of the values of `model`.

    A checkpoint in which any of the model's tensors has other values is no copy, however many are frozen.
    """
    folder = posixpath.commonpath([posixpath.dirname(each.path) for each in (model, other)])
    if copies_among([posixpath.relpath(each.path, folder or ".") for each in (model, other)]):
        return True
    if other.flaw:
        return False
    ours, theirs = _floats(model), _floats(other)
    ours_by_ending, theirs_by_ending = _by_ending(ours), _by_ending(theirs)
    repeated = set()
    for name, namesakes in (
        *((name, theirs_by_ending.get(name, [])) for name in ours),
        *((name, [each]) for each in theirs.keys() - ours.keys() for name in ours_by_ending.get(each, [])),
    ):
        if alike := [theirs[each] for each in namesakes if theirs[each].shape == ours[name].shape]:
            if not any(_is_same(ours[name], each) for each in alike):
                return False
            repeated.add(name)
    sizes = {tensor.size for name, tensor in ours.items() if name not in repeated}
    by_start = defaultdict(list)
    for tensor in theirs.values():
        if tensor.size in sizes:
            by_start[_start(tensor)].append(tensor)
    for name in ours.keys() - repeated if by_start else ():
        if any(_is_same(ours[name], each) for each in by_start[_start(ours[name])]):
            repeated.add(name)
    return 2 * sum(ours[name].size for name in repeated) > sum(tensor.size for tensor in ours.values())


def _floats(model: Model) -> dict[str, Tensor]:
    return {name: each for name, each in model.checkpoint.items() if is_float(each.dtype) and each.size}


def _by_ending(tensors: dict[str, Tensor]) -> dict[str, list[str]]:
    """Return the names under each of their dotted endings, as wrappers and keys add prefixes."""
    endings = defaultdict(list)
    for name in tensors:
        parts = name.split(".")
        for start in range(len(parts)):
            endings[".".join(parts[start:])].append(name)
    return endings


def _start(tensor: Tensor) -> tuple[int, bytes]:
    """Return the size and roughly the first value, which neither a transpose nor a cast changes."""
    return tensor.size, round_to(tensor.read(0, 1), DTYPES["bfloat16"]).tobytes()


def _is_same(a: Tensor, b: Tensor) -> bool:
    """Return whether the narrower of the two is a cast of the other, as it is or transposed."""
    narrow, wide = sorted((a, b), key=lambda tensor: tensor.dtype.itemsize)

    def agrees(tensor: Tensor) -> bool:
        return all(
            np.array_equal(round_to(tensor.read(*span), narrow.dtype), narrow.read(*span), equal_nan=True)
            for span in ((0, min(tensor.size, _GLIMPSE)), *narrow.ranges())
        )

    with np.errstate(all="ignore"):
        return agrees(wide) or (wide.ndim == 2 and agrees(transpose(wide, (1, 0))))
