"""GPTQ's zero points. Its first format stores them lowered, and each tool lowers them in its own way."""

import re
from collections.abc import Callable
from functools import partial

import numpy as np

from weightsmith.core.dtypes import Array
from weightsmith.core.errors import UnfamiliarError
from weightsmith.core.tensor import Tensor
from weightsmith.formats.quantized.layer import QuantizedLayer
from weightsmith.formats.quantized.settings import Settings, is_from_auto_round, packing_of
from weightsmith.quant.packing import unpack_codes

# What GPTQModel takes from whole words, in turn, so that a zero point of 0 borrows from its neighbour.
# Those for three bits do not stand for ones, but adding them back is still exact.
_TAKEN = {2: [0x55555555], 3: [0x24924924, 0x92492492, 0x49249249], 4: [0x11111111], 8: [0x01010101]}
_UNRELEASED = (6, 1, 0)  # a version of development, during which it began to lower 3-bit points one by one
_BY_LAYER = (7, 3, 2)  # before which it lowered every layer as if it had the model's usual bits


def zero_points(layer: QuantizedLayer, stored: Tensor, bits: int, outputs: int) -> Callable[[], Array]:
    """Return a function that gives the true zero points, as [groups, outputs]."""
    settings = layer.settings

    def unpacked(words: Array) -> Array:
        return unpack_codes(words, bits, outputs).astype(np.int16)

    def one_by_one(words: Array) -> Array:
        return np.asarray((unpacked(words) + 1) % (1 << bits))

    def by_words(width: int, words: Array) -> Array:
        return unpacked(words + np.resize(_TAKEN[width], words.shape[1]).astype(words.dtype))

    if not _is_lowered(settings):
        return lambda: unpacked(stored.numpy())
    version = _gptqmodel_version(settings)
    if is_from_auto_round(settings) and not version:
        return lambda: unpacked(stored.numpy()) + 1
    usual = settings.get("bits")
    width = usual if version and version < _BY_LAYER and isinstance(usual, int) and usual in _TAKEN else bits
    recorded: Callable[[Array], Array] | None = one_by_one
    if version and (width != 3 or version < _UNRELEASED):
        recorded = partial(by_words, width)
    elif version == _UNRELEASED or width != bits:
        recorded = None

    ways: list[Callable[[Array], Array]] = [one_by_one, *(partial(by_words, each) for each in _TAKEN)]

    def read() -> Array:
        # A model that was saved again records a version that did not pack it. Symmetric layers, whose zero
        # points are all the middle code, show for themselves how they were lowered.
        words, middle = stored.numpy(), 1 << bits - 1
        for undo in ways:
            if (undo(words[:1]) == middle).all() and ((points := undo(words)) == middle).all():
                return points
        if recorded is None:
            raise UnfamiliarError(
                f"GPTQModel {'.'.join(map(str, version))} does not record how it stored the zero points of "
                f"{layer.name!r}, in a model of 3 bits. Save it from that version with the format gptq_v2."
            )
        return recorded(words)

    if recorded is None:
        read()  # to refuse before any long work
    return read


def _is_lowered(settings: Settings) -> bool:
    if (packing := packing_of(settings)) == "gptq":
        return (settings.get("checkpoint_format") or settings.get("format")) != "gptq_v2"
    return "gptq" in packing and "gptqmodel" not in packing


def _gptqmodel_version(settings: Settings) -> tuple[int, ...]:
    """Return the version of GPTQModel that packed the model, which is empty if another tool did."""
    meta = settings.get("meta")
    tools = [meta.get("quantizer"), meta.get("packer")] if isinstance(meta, dict) else []
    found = re.search(r"gptqmodel:v?(\d{1,9})\.(\d{1,9})(?:\.(\d{1,9}))?", str(tools).lower())
    return tuple(map(int, found.groups("0"))) if found else ()
