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

    q: Array  # uint8: the codes, counted from the lowest
    d: Array  # the bytes of the float16 scale, or of the unit of the scales
    m: Array  # and those of the offset's
    s: Array  # uint8: the scales in a super-block, counted from the lowest
    n: Array  # and its offsets


@dataclass(frozen=True)
class GgufType:
    """The gguf package unpacks what `pack` gives: uint8 [blocks, bytes]."""

    id: GGMLQuantizationType
    scheme: Scheme
    time: float  # for each weight of a generated token, on a CPU, where Q4_0 takes 1
    pack: Callable[[Quantized], Array]

    @property
    def length(self) -> int:
        """The weights in a block. A row must be a whole number of them."""
        return GGML_QUANT_SIZES[self.id][0]

    @property
    def file_type(self) -> LlamaFileType:
        """The label of a file that is mostly of this type."""
        name = f"MOSTLY_{self.id.name}"
        return LlamaFileType.__members__.get(name) or LlamaFileType[f"{name}_M"]


def _type(
    name: str,
    time: float,
    layout: Callable[[_Fields], list[Array]],
    codes: tuple[int, ...],
    size: int = 32,
    scales: tuple[int, int] | None = None,
) -> GgufType:
    """Make an integer type. `codes` are their ends or their table, and `scales` the ends in a super-block."""
    id, low, table = GGMLQuantizationType[name], codes[0], codes if len(codes) > 2 else ()
    block = SuperBlock(_SUPER_BLOCK, *scales) if scales else None
    scheme = IntegerScheme(
        low, codes[-1], table, low == 0, block, group_size=size, scale_type=DTYPES["float16"]
    )

    def pack(matrix: Quantized) -> Array:
        stored = matrix.codes.reshape(-1, GGML_QUANT_SIZES[id][0]).view(np.uint8)
        q = _TABLE_INDICES[stored] if table else stored + np.uint8(-low)
        scales = matrix.scales.reshape(len(q), -1)
        offsets = np.zeros_like(scales) if matrix.offsets is None else matrix.offsets.reshape(scales.shape)
        if block is None or matrix.super_scales is None:
            fields = _Fields(q, _halves(scales), _halves(-offsets), q[:, :0], q[:, :0])
        else:
            d, m = matrix.super_scales.reshape(2, -1, 1)
            s, n = np.rint(scales / d) - block.low, np.rint(offsets / m)
            fields = _Fields(q, _halves(d), _halves(m), s.astype(np.uint8), n.astype(np.uint8))
        return np.concatenate(layout(fields), axis=1)

    return GgufType(id, scheme, time, pack)


def _halves(values: Array) -> Array:
    return np.ascontiguousarray(values, "<f2").view(np.uint8)


def _planes(values: Array, bits: int, stride: int) -> Array:
    """The low `bits` of each value. A byte holds values `stride` apart, the first in its low bits."""
    planes = (values & (1 << bits) - 1).reshape(len(values), -1, 8 // bits, stride)
    packed = planes[:, :, 0].copy()
    for plane in range(1, 8 // bits):
        packed |= planes[:, :, plane] << plane * bits
    return packed.reshape(len(values), -1)


def _six_bit_pairs(f: _Fields) -> list[Array]:
    """The first four scales and offsets have a byte each, whose top two bits belong to the last four."""
    return [*(each[:, :4] | each[:, 4:] >> 4 << 6 for each in (f.s, f.n)), f.s[:, 4:] & 15 | f.n[:, 4:] << 4]


def _q3_k(f: _Fields) -> list[Array]:
    return [_planes(f.q >> 2, 1, 32), _planes(f.q, 2, 32), _planes(f.s, 4, 8), _planes(f.s >> 4, 2, 4), f.d]


def _iq4_xs(f: _Fields) -> list[Array]:
    return [f.d, _planes(f.s >> 4, 2, 1), _planes(f.s, 4, 1), _planes(f.q, 4, 16)]


def _q5_k(f: _Fields) -> list[Array]:
    return [f.d, f.m, *_six_bit_pairs(f), _planes(f.q >> 4, 1, 32), _planes(f.q, 4, 32)]


def _q6_k(f: _Fields) -> list[Array]:
    return [_planes(f.q, 4, 64), _planes(f.q >> 4, 2, 32), f.s ^ 128, f.d]


_TABLE_INDICES = np.zeros(256, np.uint8)
_TABLE_INDICES[list(_IQ4_CODES)] = range(len(_IQ4_CODES))

# The times are from llama-bench on a random Llama of each type throughout, with AVX-512. Only their rough
# ratios matter. Codes that start at zero have an offset.
_TYPES = (
    _type("Q2_K", 0.8, lambda f: [f.s | f.n << 4, _planes(f.q, 2, 32), f.d, f.m], (0, 3), 16, (0, 15)),
    _type("Q3_K", 1.25, _q3_k, (-4, 3), 16, (-32, 31)),
    _type("IQ4_XS", 1.4, _iq4_xs, _IQ4_CODES, 32, (-32, 31)),
    _type("Q4_K", 1.0, lambda f: [f.d, f.m, *_six_bit_pairs(f), _planes(f.q, 4, 32)], (0, 15), 32, (0, 63)),
    _type("IQ4_NL", 1.0, lambda f: [f.d, _planes(f.q, 4, 16)], _IQ4_CODES),
    _type("Q4_0", 1.0, lambda f: [f.d, _planes(f.q, 4, 16)], (-8, 7)),
    _type("Q4_1", 2.6, lambda f: [f.d, f.m, _planes(f.q, 4, 16)], (0, 15)),
    _type("Q5_K", 1.5, _q5_k, (0, 31), 32, (0, 63)),
    _type("Q5_0", 2.4, lambda f: [f.d, _planes(f.q >> 4, 1, 1), _planes(f.q, 4, 16)], (-16, 15)),
    _type("Q5_1", 2.45, lambda f: [f.d, f.m, _planes(f.q >> 4, 1, 1), _planes(f.q, 4, 16)], (0, 31)),
    _type("Q6_K", 1.25, _q6_k, (-32, 31), 16, (-128, 127)),
    _type("Q8_0", 1.7, lambda f: [f.d, f.q ^ 128], (-128, 127)),
)
TYPES = {type.id.name: type for type in sorted(_TYPES, key=lambda type: type.scheme.bits)}
TYPE_OF = {type.scheme: type for type in _TYPES}
