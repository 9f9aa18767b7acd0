"""GPTQ and AWQ. Both store [inputs, outputs], with codes and zero points packed into words of 32 bits."""

import numpy as np

from weightsmith.core.dtypes import Array, as_float32
from weightsmith.core.tensor import Tensor
from weightsmith.formats.quantized.codes import DecodedTensor, Scales
from weightsmith.formats.quantized.layer import QuantizedLayer
from weightsmith.quant.packing import unpack_codes, words_for
from weightsmith.quant.schemes.integer import IntegerScheme

_AWQ_NIBBLES = np.argsort([0, 2, 4, 6, 1, 3, 5, 7])  # the nibble of a word that holds each of its outputs


def gptq_codes(layer: QuantizedLayer) -> Tensor:
    """Decode a GPTQ layer, which is packed along the inputs, in as many bits as its shapes show."""
    scales = layer.take("scales", shape=(None, None))
    count, outputs = scales.shape
    packed = layer.take("qweight", shape=(None, outputs), dtype="int32")
    zeros = layer.take("qzeros", shape=(count, None), dtype="int32")
    widths = [bits for bits in (2, 3, 4, 8) if words_for(outputs, bits) == zeros.shape[1]]
    if len(widths) != 1:
        raise layer.unfit(f"packs {outputs:,} zero points into {zeros.shape[1]:,} words")
    bits, groups = widths[0], layer.find("g_idx")
    inputs = groups.size if groups else packed.shape[0] * 32 // bits
    if words_for(inputs, bits) != packed.shape[0]:
        raise layer.unfit(f"packs {inputs:,} inputs into {packed.shape[0]:,} words")
    # The first format stores each zero point less one, in the same few bits.
    lowered = (layer.settings.get("checkpoint_format") or layer.settings.get("format")) != "gptq_v2"

    def by_group() -> Scales:
        points = unpack_codes(zeros.numpy(), bits, outputs) + np.uint8(lowered) & np.uint8((1 << bits) - 1)
        return _by_group(layer, scales, points, groups.numpy() if groups else _in_order(layer, inputs, count))

    words = layer.cached(packed.numpy)
    return DecodedTensor(
        (outputs, inputs),
        IntegerScheme(0, (1 << bits) - 1),
        lambda a, b: unpack_codes(words()[:, a:b].T, bits, inputs),
        layer.cached(by_group),
    )


def awq_codes(layer: QuantizedLayer) -> Tensor:
    """Decode an AWQ layer in the GEMM layout: four bits, packed along the outputs."""
    packed = layer.take("qweight", shape=(None, None), dtype="int32")
    inputs, outputs = packed.shape[0], 8 * packed.shape[1]
    scales = layer.take("scales", shape=(None, outputs))
    zeros = layer.take("qzeros", shape=(scales.shape[0], outputs // 8), dtype="int32")

    def in_order(words: Array) -> Array:
        nibbles = unpack_codes(words, 4, 8 * words.shape[1]).reshape(*words.shape, 8)
        return nibbles[..., _AWQ_NIBBLES].reshape(len(words), -1)

    def codes(first: int, last: int) -> Array:
        return np.ascontiguousarray(
            in_order(words()[:, first // 8 : -(-last // 8)]).T[first % 8 :][: last - first]
        )

    def by_group() -> Scales:
        return _by_group(layer, scales, in_order(zeros.numpy()), _in_order(layer, inputs, scales.shape[0]))

    words = layer.cached(packed.numpy)
    return DecodedTensor((outputs, inputs), IntegerScheme(0, 15), codes, layer.cached(by_group))


def _in_order(layer: QuantizedLayer, inputs: int, count: int) -> Array:
    """Return the group of each input, if they were not reordered."""
    size = layer.settings.get("group_size")
    if not isinstance(size, int) or size < 1 or -(-inputs // size) != count:
        size = inputs // count
    if not size or -(-inputs // size) != count or (layer.settings.get("desc_act") and count > 1):
        raise layer.unfit(f"has {count:,} groups for {inputs:,} inputs, and no 'g_idx'")
    return np.arange(inputs) // size


def _by_group(layer: QuantizedLayer, scales: Tensor, zeros: Array, groups: Array) -> Scales:
    if groups.ndim != 1 or groups.dtype.kind not in "iu" or groups.min() < 0 or groups.max() >= len(zeros):
        raise layer.unfit("has groups that its scales lack")
    return as_float32(scales.numpy().T.copy()), zeros.T.copy(), groups
