"""Codes that lie as the weight does, with a scale for each block: FP8, FP4 and compressed-tensors."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from weightsmith.core.dtypes import DTYPES, Array, as_float32, is_float
from weightsmith.core.tensor import Tensor, rows_of
from weightsmith.formats.quantized.codes import DecodedTensor, Rows, Scales
from weightsmith.formats.quantized.layer import QuantizedLayer
from weightsmith.formats.quantized.settings import Settings, groups_in
from weightsmith.quant.packing import unpack_codes, words_for
from weightsmith.quant.schemes.floating import FloatingScheme
from weightsmith.quant.schemes.integer import IntegerScheme
from weightsmith.quant.schemes.scheme import Scheme

SCALES = ("weight_scale", "weight_scale_inv", "scale_weight", "scale")  # each multiplies, whatever its name
_USUAL_BLOCK = 128
_FP4 = DTYPES["float4_e2m1fn"]


def plain_codes(layer: QuantizedLayer) -> Tensor:
    """Decode a layer whose `weight` is FP8 or int8."""
    codes = layer.take("weight", shape=(None, None))
    scheme = FloatingScheme(codes.dtype) if is_float(codes.dtype) else IntegerScheme(-128, 127)
    return _decoded(layer, codes.shape, scheme, partial(rows_of, codes))


def packed_codes(layer: QuantizedLayer) -> Tensor:
    """Decode a layer whose `weight_packed` is FP4 in bytes, or integers in words of 32 bits."""
    packed = layer.take("weight_packed", shape=(None, None))
    outputs, words = packed.shape
    if packed.dtype == np.uint8:
        layer.find("weight_shape")
        shape, scheme = (outputs, 2 * words), FloatingScheme(_FP4)
        return _decoded(
            layer, shape, scheme, lambda a, b: unpack_codes(rows_of(packed, a, b), 4, shape[1]).view(_FP4)
        )
    inputs = int(layer.take("weight_shape", shape=[2]).numpy()[1])
    declared = {each.get("num_bits") for each in _weight_settings(layer.settings)}
    widths = [bits for bits in range(1, 9) if bits in declared and words_for(inputs, bits) == words]
    if len(widths) != 1 or packed.dtype != np.int32:
        raise layer.unfit(f"packs {inputs:,} inputs into {words:,} words")

    def signed(words: Array, count: int) -> Array:
        return unpack_codes(words, widths[0], count).astype(np.int16) - (1 << widths[0] - 1)

    return _decoded(
        layer,
        (outputs, inputs),
        IntegerScheme(-(1 << widths[0] - 1), (1 << widths[0] - 1) - 1),
        lambda a, b: signed(rows_of(packed, a, b), inputs),
        partial(signed, count=outputs),
    )


def _decoded(
    layer: QuantizedLayer,
    shape: tuple[int, ...],
    scheme: Scheme,
    codes: Rows,
    unpack: Callable[[Array], Array] | None = None,
) -> Tensor:
    """Return the codes under the layer's scales. `unpack` reads zero points that are packed by column."""
    scales, zeros = layer.take(*SCALES), layer.find("weight_zero_point")
    divisor, groups = layer.find("weight_global_scale"), layer.find("weight_g_idx")
    grid = (*scales.shape, 1, 1)[:2]
    is_packed = unpack is not None and zeros is not None and zeros.dtype == np.int32
    if scales.ndim > 2 or (divisor and divisor.size != 1) or (groups and groups.shape != shape[1:]):
        raise layer.unfit(f"has scales of {list(scales.shape)}")
    if zeros and not is_packed and zeros.size != scales.size:
        raise layer.unfit(f"has zero points of {list(zeros.shape)}")
    height, width = (_block_length(layer, axis, shape[axis], grid[axis]) for axis in (0, 1))

    def by_group() -> Scales:
        stored = scales.numpy().reshape(grid)
        factors = as_float32(stored if is_float(stored.dtype) else _exponents(layer, stored))
        factors = factors / as_float32(divisor.numpy()).item() if divisor else factors
        points = zeros.numpy() if zeros else None
        if points is not None:
            points = unpack(points.T).T if unpack and is_packed else points.reshape(grid)
        columns = groups.numpy() if groups else None
        if columns is not None and (columns == -1).all():  # as they are before calibration
            columns = None
        is_outside = columns is not None and (columns.min() < 0 or columns.max() >= grid[1])
        if is_outside or (points is not None and points.shape != grid):
            raise layer.unfit("has groups or zero points that its scales lack")
        return factors, None if points is None else as_float32(points), columns

    scheme = replace(scheme, group_size=width if grid[1] > 1 else None)
    return DecodedTensor(shape, scheme, codes, layer.cached(by_group), height)


def _exponents(layer: QuantizedLayer, scales: Array) -> Array:
    if scales.dtype != np.uint8:
        raise layer.unfit(f"has scales of {scales.dtype}")
    return scales.view(DTYPES["float8_e8m0fnu"])


def _block_length(layer: QuantizedLayer, axis: int, size: int, count: int) -> int:
    """Return the length of a block. The last may be short, so their number alone does not give it."""
    blocks = [layer.settings.get("weight_block_size")]
    if "group_size" in layer.settings:  # as AutoRound gives it
        blocks.append([1, layer.settings["group_size"]])
    for each in _weight_settings(layer.settings):
        blocks += [each.get("block_structure"), [1, each.get("group_size")]]
    declared = {
        each[axis]
        for each in blocks
        if isinstance(each, list) and len(each) == 2 and isinstance(each[axis], int)
    }
    fitting = {n for n in declared or [_USUAL_BLOCK] if n > 0 and -(-size // n) == count}
    if len(fitting) == 1:
        return fitting.pop()
    if size % count or (fitting and count > 1 and size // count not in fitting):
        raise layer.unfit(f"has {count:,} scales along an axis of {size:,}")
    return size // count


def _weight_settings(settings: Settings) -> list[Settings]:
    return [weights for group in groups_in(settings) if isinstance(weights := group.get("weights"), dict)]
