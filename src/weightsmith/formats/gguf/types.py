"""GGUF's quantised types: each one's scheme, and where its bits lie in a block."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, LlamaFileType, quants

from weightsmith.core.dtypes import DTYPES, Array
from weightsmith.quant.schemes.codebook import CodebookScheme
from weightsmith.quant.schemes.integer import IntegerScheme, SuperBlock
from weightsmith.quant.schemes.scheme import Quantized, Scheme

_IQ4_CODES = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
SUPER_BLOCK = 256
_HALF = DTYPES["float16"]
_NONE = partial(np.empty, 0)


@dataclass(frozen=True)
class _Fields:
    """What the stored blocks hold, a block in each row, under the names that llama.cpp gives them."""

    q: Array  # the codes' words
    d: Array  # the bytes of the float16 scale, or of the unit of the scales
    m: Array = field(default_factory=_NONE)  # and those of the offset's
    s: Array = field(default_factory=_NONE)  # uint8: the scales in a super-block, counted from the lowest
    n: Array = field(default_factory=_NONE)  # and its offsets
    signs: Array = field(default_factory=_NONE)  # a bit for each weight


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
        q = self.scheme.code_words(codes := matrix.codes.reshape(-1, self.length))
        scales = matrix.scales.reshape(len(q), -1)
        offsets = np.zeros_like(scales) if matrix.offsets is None else matrix.offsets.reshape(scales.shape)
        if matrix.super_scales is None:
            fields = _Fields(q, _halves(scales), _halves(-offsets))
        elif isinstance(self.scheme, CodebookScheme):
            d = matrix.super_scales.reshape(-1, 1)
            s = (scales / np.where(d, 2 * d * self.scheme.unit, 1)).astype(np.uint8)
            fields = _Fields(q, _halves(d), s=s, signs=np.packbits(codes < 0, axis=1, bitorder="little"))
        else:
            assert isinstance(self.scheme, IntegerScheme)
            assert self.scheme.super_block
            d, m = matrix.super_scales.reshape(2, -1, 1)
            s, n = np.rint(scales / d) - self.scheme.super_block.low, np.rint(offsets / m)
            fields = _Fields(q, _halves(d), _halves(m), s.astype(np.uint8), n.astype(np.uint8))
        return np.concatenate(self.layout(fields), axis=1)


def _integers(codes: tuple[int, ...], size: int = 32, scales: tuple[int, int] | None = None) -> Scheme:
    """Return the scheme whose `codes` have these ends or this table, and whose `scales` have those ends."""
    table, block = codes if len(codes) > 2 else (), SuperBlock(SUPER_BLOCK, *scales) if scales else None
    return IntegerScheme(codes[0], codes[-1], table, codes[0] == 0, block, group_size=size, scale_type=_HALF)


def _codebook(name: str, size: int, unit: float, has_parity: bool) -> Scheme:
    (decoder := getattr(quants, name)).init_grid()
    entries, length = decoder.grid.astype(np.uint8).tobytes(), decoder.grid.shape[-1]
    return CodebookScheme(entries, length, has_parity, unit, SUPER_BLOCK, group_size=size, scale_type=_HALF)


def _halves(values: Array) -> Array:
    return np.ascontiguousarray(values, "<f2").view(np.uint8)


def _planes(values: Array, bits: int, stride: int) -> Array:
    """Return the low `bits` of each value. A byte holds values `stride` apart, the first in its low bits."""
    planes = (values & (1 << bits) - 1).reshape(len(values), -1, 8 // bits, stride)
    packed = planes[:, :, 0].astype(np.uint8)
    for plane in range(1, 8 // bits):
        packed |= planes[:, :, plane] << plane * bits
    return packed.reshape(len(values), -1)


def _six_bit_pairs(f: _Fields) -> list[Array]:
    """Pack eight scales and offsets. The first four have a byte each, with two bits of the last four."""
    return [*(each[:, :4] | each[:, 4:] >> 4 << 6 for each in (f.s, f.n)), f.s[:, 4:] & 15 | f.n[:, 4:] << 4]


def _five_bits(q: Array) -> list[Array]:
    return [_planes(q >> 4, 1, 1), _planes(q, 4, 16)]


def _signs_and_scales(f: _Fields) -> Array:
    """Pack a word for each 32 weights: seven signs of each eight, and the scale above them."""
    sevens = (f.signs & 127).reshape(-1, 8, 4).astype("<u4") << np.arange(0, 28, 7, dtype=np.uint32)
    words: Array = np.bitwise_or.reduce(sevens, axis=2) | f.s.astype("<u4") << 28
    return words.view(np.uint8)


def _iq2_xxs(f: _Fields) -> list[Array]:
    halves = f.q.astype(np.uint8).reshape(-1, 4), _signs_and_scales(f).reshape(-1, 4)
    return [f.d, np.hstack(halves).reshape(len(f.q), -1)]


def _iq2_xs(f: _Fields) -> list[Array]:
    return [f.d, (f.q | f.signs.astype("<u2") << 9).view(np.uint8), _planes(f.s, 4, 1)]


def _iq2_s(f: _Fields) -> list[Array]:
    return [f.d, f.q.astype(np.uint8), f.signs, _planes(f.q >> 8, 2, 1), _planes(f.s, 4, 1)]


def _iq3_xxs(f: _Fields) -> list[Array]:
    return [f.d, f.q.astype(np.uint8), _signs_and_scales(f)]


def _iq3_s(f: _Fields) -> list[Array]:
    return [f.d, f.q.astype(np.uint8), _planes(f.q >> 8, 1, 1), f.signs, _planes(f.s, 4, 1)]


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
    GgufType("IQ2_XXS", _codebook("IQ2_XXS", 32, 1 / 8, has_parity=True), 2.0, _iq2_xxs),
    GgufType("IQ2_XS", _codebook("IQ2_XS", 16, 1 / 8, has_parity=True), 2.2, _iq2_xs),
    GgufType("IQ2_S", _codebook("IQ2_S", 16, 1 / 8, has_parity=False), 1.9, _iq2_s),
    GgufType("IQ3_XXS", _codebook("IQ3_XXS", 32, 1 / 4, has_parity=True), 2.7, _iq3_xxs),
    GgufType("IQ3_S", _codebook("IQ3_S", 32, 1, has_parity=False), 3.35, _iq3_s),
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
