"""bitsandbytes: NF4 and FP4, whose tensors describe themselves, and LLM.int8."""

import json
import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from weightsmith.core.dtypes import DTYPES, Array, as_bytes, as_float32, is_float, round_to
from weightsmith.core.errors import UnfamiliarError
from weightsmith.core.tensor import ComputedTensor, Tensor, rows_of
from weightsmith.formats.quantized.codes import DecodedTensor
from weightsmith.formats.quantized.layer import QuantizedLayer
from weightsmith.quant.schemes.integer import IntegerScheme

STATES = tuple(f"weight.quant_state.bitsandbytes__{kind}" for kind in ("nf4", "fp4"))
_LONGEST_STATE = 1 << 16  # bytes
_SAMPLED_ROWS = 32

_Range = Callable[[int, int], Array]  # gives flat elements, from the first to before the last


def four_bit_codes(layer: QuantizedLayer) -> Tensor:
    """Decode NF4 or FP4. Blocks run on from row to row, and the bytes may be stored as any dtype."""
    state, packed = _state_of(layer), layer.take("weight")
    size, width = math.prod(state["shape"]), packed.dtype.itemsize
    if packed.size != -(-size // (2 * width)):
        raise layer.unfit(f"packs {size:,} weights into {packed.nbytes:,} bytes")

    def codes(start: int, stop: int) -> Array:
        data = as_bytes(packed.read(start // (2 * width), -(-stop // (2 * width))))
        return np.stack([data >> 4, data & 15], axis=1).reshape(-1)[start % (2 * width) :][: stop - start]

    scales = _scales(layer, state, _blocks_in(layer, size, state.get("blocksize")))
    values = _blockwise(codes, layer.take("weight.quant_map", shape=[16]), scales, state["blocksize"])
    # bitsandbytes rounds to the dtype that the weight had, so those are the values that an adapter met.
    dtype = DTYPES[state["dtype"]]
    return ComputedTensor(
        DTYPES["float32"], state["shape"], lambda a, b: as_float32(round_to(values(a, b), dtype))
    )


def int8_codes(layer: QuantizedLayer) -> Tensor:
    """Decode LLM.int8, in which `SCB` is the largest magnitude of each row."""
    codes = layer.take("weight", shape=(None, None), dtype="int8")
    largest, tiling = layer.take("SCB", shape=codes.shape[:1]), layer.find("weight_format")
    if tiling.numpy().any() if tiling else not _is_by_row(codes, largest):
        raise UnfamiliarError(
            "Weightsmith rebuilds LLM.int8 only with the weight_format 'row', and the codes of "
            f"{layer.name!r} do not lie so. Old versions of bitsandbytes saved them tiled for a GPU."
        )
    scales = layer.cached(lambda: (as_float32(largest.numpy())[:, None] / np.float32(127), None, None))
    return DecodedTensor(codes.shape, IntegerScheme(-127, 127), partial(rows_of, codes), scales)


def _is_by_row(codes: Tensor, largest: Tensor) -> bool:
    """Return whether the first rows each reach the last code. Old files name their order in no tensor."""
    count = min(_SAMPLED_ROWS, largest.size)
    reached = np.abs(rows_of(codes, 0, count).astype(np.int16)).max(axis=1)
    return bool(((reached >= 126) | (reached == 0) | (largest.read(0, count) == 0)).all())


def _state_of(layer: QuantizedLayer) -> Mapping[str, Any]:
    """Return the layer's `quant_state`, which is JSON in a tensor of bytes."""
    text = layer.take(*STATES, shape=[None], dtype="uint8")
    try:
        state = json.loads(text.read(0, min(text.size, _LONGEST_STATE)).tobytes())
    except (ValueError, RecursionError):
        state = None
    match state:
        case {"shape": [*shape], "dtype": "float32" | "float16" | "bfloat16"} if len(shape) == 2 and all(
            isinstance(n, int) and n > 0 for n in shape
        ):
            return dict(state)
    raise layer.unfit("has a 'quant_state' that describes no matrix of floats")


def _scales(layer: QuantizedLayer, state: Mapping[str, Any], blocks: int) -> _Range:
    """Return the scale of each block. With double quantisation they are codes too, about their mean."""
    absmax, offset = layer.take("weight.absmax", shape=[blocks]), state.get("nested_offset")
    if is_float(absmax.dtype) and offset is None:
        return absmax.read
    if absmax.dtype != np.uint8 or not isinstance(offset, int | float):
        raise layer.unfit(f"has scales of {absmax.dtype}, with a 'nested_offset' of {offset}")
    nested = layer.take(
        "weight.nested_absmax", shape=[_blocks_in(layer, blocks, state.get("nested_blocksize"))]
    )
    table = layer.take("weight.nested_quant_map", shape=[256])
    centred = _blockwise(absmax.read, table, nested.read, state["nested_blocksize"])
    return lambda start, stop: centred(start, stop) + np.float32(offset)


def _blocks_in(layer: QuantizedLayer, size: int, length: object) -> int:
    if not isinstance(length, int) or not 0 < length < 1 << 31:
        raise layer.unfit(f"has blocks of {length}")
    return -(-size // length)


def _blockwise(codes: _Range, table: Tensor, scales: _Range, length: int) -> _Range:
    """Return the table's entry for each code, times the scale of its block."""

    def values(start: int, stop: int) -> Array:
        first, last = start // length, -(-stop // length)
        counts = np.diff((np.arange(first, last + 1) * length).clip(start, stop))
        factors = np.repeat(as_float32(scales(first, last)), counts)
        products: Array = as_float32(table.numpy())[codes(start, stop)] * factors
        return products

    return values
