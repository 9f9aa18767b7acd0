"""GPTQ and AWQ. Both store [inputs, outputs], with codes and zero points packed into words."""

import numpy as np

from weightsmith.core.dtypes import Array, as_float32, bits_of, name_of
from weightsmith.core.tensor import Tensor
from weightsmith.formats.quantized.codes import DecodedTensor, Scales
from weightsmith.formats.quantized.layer import QuantizedLayer
from weightsmith.formats.quantized.settings import is_from_auto_round, setting_for
from weightsmith.formats.quantized.zero_points import zero_points
from weightsmith.quant.packing import unpack_codes
from weightsmith.quant.schemes.integer import IntegerScheme

_AWQ_PLACES = np.argsort([0, 2, 4, 6, 1, 3, 5, 7])  # where each of eight outputs lies among their codes
_ODD_WIDTHS = (5, 6, 7)  # which AutoRound packs as a stream of bits, and GPTQModel in planes


def gptq_codes(layer: QuantizedLayer) -> Tensor:
    """Decode a GPTQ layer, which is packed along the inputs, in as many bits as its shapes show."""
    scales = layer.take("scales", shape=(None, None))
    count, outputs = scales.shape
    packed, groups = layer.take("qweight", shape=(None, outputs)), layer.find("g_idx")
    zeros = layer.take("qzeros", shape=(count, None), dtype=name_of(packed.dtype))
    bits, word = _bits_in(layer, zeros, outputs, (2, 3, 4, 8)), bits_of(packed.dtype)
    if packed.dtype not in (np.int8, np.int16, np.int32) or (8 % bits and word != 32):
        raise layer.unfit(f"packs codes of {bits} bits into {name_of(packed.dtype)}")
    inputs = groups.size if groups else packed.shape[0] * word // bits
    if -(-inputs * bits // word) != packed.shape[0]:
        raise layer.unfit(f"packs {inputs:,} inputs into {packed.shape[0]:,} words")
    points, words = zero_points(layer, zeros, bits, outputs), layer.cached(packed.numpy)
    size = 1 if groups else _group_size(layer, inputs, count)

    def by_group() -> Scales:
        return _by_group(layer, scales, points(), groups.numpy() if groups else np.arange(inputs) // size)

    return DecodedTensor(
        (outputs, inputs),
        IntegerScheme(0, (1 << bits) - 1),
        lambda a, b: unpack_codes(words()[:, a:b].T, bits, inputs),
        layer.cached(by_group),
    )


def awq_codes(layer: QuantizedLayer) -> Tensor:
    """Decode an AWQ layer in the GEMM layout, which is packed along the outputs."""
    packed = layer.take("qweight", shape=(None, None), dtype="int32")
    scales = layer.take("scales", shape=(None, None))
    inputs, (count, outputs) = packed.shape[0], scales.shape
    zeros = layer.take("qzeros", shape=(count, packed.shape[1]), dtype="int32")
    bits, size = _bits_in(layer, zeros, outputs, (4,)), _group_size(layer, inputs, count)
    if outputs * bits % 32 or outputs % 8:
        raise layer.unfit(f"has {outputs:,} outputs")

    def in_order(words: Array) -> Array:
        numbers = unpack_codes(words, bits, 32 * words.shape[1] // bits).reshape(len(words), -1, 8)
        return numbers[..., _AWQ_PLACES].reshape(len(words), -1)

    def codes(first: int, last: int) -> Array:
        run = 8 if bits == 4 else 32  # outputs that fill whole words
        own = words()[:, first // run * (run * bits // 32) : -(-last // run) * (run * bits // 32)]
        return np.ascontiguousarray(in_order(own).T[first % run :][: last - first])

    def by_group() -> Scales:
        return _by_group(layer, scales, in_order(zeros.numpy()), np.arange(inputs) // size)

    words = layer.cached(packed.numpy)
    return DecodedTensor((outputs, inputs), IntegerScheme(0, (1 << bits) - 1), codes, layer.cached(by_group))


def _bits_in(layer: QuantizedLayer, zeros: Tensor, outputs: int, usual: tuple[int, ...]) -> int:
    """Return the width of a layer's codes. Any layer may have its own, so its zero points show it."""
    word, words = bits_of(zeros.dtype), zeros.shape[1]
    known = usual + _ODD_WIDTHS if is_from_auto_round(layer.settings) else usual
    fitting = [bits for bits in known if -(-outputs * bits // word) == words]
    widths = [bits for bits in fitting if outputs * bits == word * words] or fitting
    if len(widths) != 1:
        raise layer.unfit(f"has {word * words / outputs:.3g} bits for each zero point")
    return widths[0]


def _group_size(layer: QuantizedLayer, inputs: int, count: int) -> int:
    """Return the length of a layer's groups. The last may be short, so their number alone may not give it."""
    if count == 1:
        return inputs
    sizes = {size for size in layer.group_sizes if -(-inputs // size) == count}
    if len(sizes) > 1:
        own = setting_for(layer.name, "group_size", layer.settings)
        sizes = {size for size in sizes if size == own}
    elif not sizes and inputs % count == 0:
        sizes = {inputs // count}
    if len(sizes) != 1 or layer.settings.get("desc_act"):
        raise layer.unfit(f"has {count:,} groups for {inputs:,} inputs, and no 'g_idx'")
    return sizes.pop()


def _by_group(layer: QuantizedLayer, scales: Tensor, zeros: Array, groups: Array) -> Scales:
    if groups.ndim != 1 or groups.dtype.kind not in "iu" or groups.min() < 0 or groups.max() >= len(zeros):
        raise layer.unfit("has groups that its scales lack")
    return as_float32(scales.numpy().T.copy()), zeros.T.copy(), groups
