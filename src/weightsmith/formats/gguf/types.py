"""GGUF's quantised types: each one's scheme, and where its bits lie in a block."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, LlamaFileType

from weightsmith.core.dtypes import DTYPES, Array
from weightsmith.quant.schemes.integer import IntegerScheme, SuperBlock
from weightsmith.quant.schemes.scheme import Quantized, Scheme

_IQ4_CODES = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_SUPER_BLOCK = 256


@dataclass(frozen=True)
class _Fields:
    """What the stored blocks hold, a block in each row, under the names that llama.cpp gives them."""

    q: Array  # uint8: the codes' words
    d: Array  # the bytes of the float16 scale, or of the unit of the scales
    m: Array  # and those of the offset's
    s: Array  # uint8: the scales in a super-block, counted from the lowest
    n: Array  # and its offsets


@dataclass(frozen=True)
class GgufType:
    name: str
    scheme: Scheme
    time: float  # for each weight of a generated token, on a CPU, where Q4_K takes 1
    layout: Callable[[_Fields], list[Array]]  # a block's parts, in order

    @property
    def id(self) -> GGMLQuantizationType:
        return GGMLQuantizationType[self.name]

    @property
    def length(self) -> int:
        """The weights in a block. A row must be a whole number of them."""
        return GGML_QUANT_SIZES[self.id][0]

    @property
    def file_type(self) -> LlamaFileType:
        """The label of a file that is mostly of this type."""
        name = f"MOSTLY_{self.name}"
        return LlamaFileType.__members__.get(name) or LlamaFileType[f"{name}_M"]

    def pack(self, matrix: Quantized) -> Array:
        """Return uint8 [blocks, bytes], which the gguf package unpacks."""
        q = self.scheme.code_words(matrix.codes.reshape(-1, self.length))
        scales = matrix.scales.reshape(len(q), -1)
        offsets = np.zeros_like(scales) if matrix.offsets is None else matrix.offsets.reshape(scales.shape)
        if matrix.super_scales is None:
            fields = _Fields(q, _halves(scales), _halves(-offsets), q[:, :0], q[:, :0])
        else:
            assert isinstance(self.scheme, IntegerScheme)
            assert self.scheme.super_block
            d, m = matrix.super_scales.reshape(2, -1, 1)
            s, n = np.rint(scales / d) - self.scheme.super_block.low, np.rint(offsets / m)
            fields = _Fields(q, _halves(d), _halves(m), s.astype(np.uint8), n.astype(np.uint8))
        return np.concatenate(self.layout(fields), axis=1)


def _integers(codes: tuple[int, ...], size: int = 32, scales: tuple[int, int] | None = None) -> Scheme:
    """Return the scheme whose `codes` have these ends or this table, and whose `scales` have those ends."""
    table, block = codes if len(codes) > 2 else (), SuperBlock(_SUPER_BLOCK, *scales) if scales else None
    half = DTYPES["float16"]
    return IntegerScheme(codes[0], codes[-1], table, codes[0] == 0, block, group_size=size, scale_type=half)


def _halves(values: Array) -> Array:
    return np.ascontiguousarray(values, "<f2").view(np.uint8)


def _planes(values: Array, bits: int, stride: int) -> Array:
    """Return the low `bits` of each value. A byte holds values `stride` apart, the first in its low bits."""
    planes = (values & (1 << bits) - 1).reshape(len(values), -1, 8 // bits, stride)
    packed = planes[:, :, 0].copy()
    for plane in range(1, 8 // bits):
        packed |= planes[:, :, plane] << plane * bits
    return packed.reshape(len(values), -1)


def _six_bit_pairs(f: _Fields) -> list[Array]:
    """Pack eight scales and offsets. The first four have a byte each, with two bits of the last four."""
    return [*(each[:, :4] | each[:, 4:] >> 4 << 6 for each in (f.s, f.n)), f.s[:, 4:] & 15 | f.n[:, 4:] << 4]


def _five_bits(q: Array) -> list[Array]:
    return [_planes(q >> 4, 1, 1), _planes(q, 4, 16)]


def _q2_k(f: _Fields) -> list[Array]:
    return [f.s | f.n << 4, _planes(f.q, 2, 32), f.d, f.m]


def _q3_k(f: _Fields) -> list[Array]:
    return [_planes(f.q >> 2, 1, 32), _planes(f.q, 2, 32), _planes(f.s, 4, 8), _planes(f.s >> 4, 2, 4), f.d]


def _iq4_xs(f: _Fields) -> list[Array]:
    return [f.d, _planes(f.s >> 4, 2, 1), _planes(f.s, 4, 1), _planes(f.q, 4, 16)]


def _q4_k(f: _Fields) -> list[Array]:
    return [f.d, f.m, *_six_bit_pairs(f), _planes(f.q, 4, 32)]


def _q5_k(f: _Fields) -> list[Array]:
    return [f.d, f.m, *_six_bit_pairs(f), _planes(f.q >> 4, 1, 32), _planes(f.q, 4, 32)]


def _q6_k(f: _Fields) -> list[Array]:
    return [_planes(f.q, 4, 64), _planes(f.q >> 4, 2, 32), f.s ^ 128, f.d]


# The times are from llama.cpp with AVX2, on a model of 350M weights in each type throughout. Only their
# rough ratios matter. Codes that start at zero have an offset.
_TYPES = (
    GgufType("Q2_K", _integers((0, 3), 16, (0, 15)), 0.95, _q2_k),
    GgufType("Q3_K", _integers((-4, 3), 16, (-32, 31)), 1.25, _q3_k),
    GgufType("IQ4_XS", _integers(_IQ4_CODES, 32, (-32, 31)), 1.4, _iq4_xs),
    GgufType("Q4_K", _integers((0, 15), 32, (0, 63)), 1.0, _q4_k),
    GgufType("IQ4_NL", _integers(_IQ4_CODES), 1.05, lambda f: [f.d, _planes(f.q, 4, 16)]),
    GgufType("Q4_0", _integers((-8, 7)), 1.05, lambda f: [f.d, _planes(f.q, 4, 16)]),
    GgufType("Q4_1", _integers((0, 15)), 1.4, lambda f: [f.d, f.m, _planes(f.q, 4, 16)]),
    GgufType("Q5_K", _integers((0, 31), 32, (0, 63)), 1.5, _q5_k),
    GgufType("Q5_0", _integers((-16, 15)), 1.8, lambda f: [f.d, *_five_bits(f.q)]),
    GgufType("Q5_1", _integers((0, 31)), 1.8, lambda f: [f.d, f.m, *_five_bits(f.q)]),
    GgufType("Q6_K", _integers((-32, 31), 16, (-128, 127)), 1.5, _q6_k),
    GgufType("Q8_0", _integers((-128, 127)), 1.7, lambda f: [f.d, f.q ^ 128]),
)
TYPES = {type.name: type for type in sorted(_TYPES, key=lambda type: type.scheme.bits)}
TYPE_OF = {type.scheme: type for type in _TYPES}
