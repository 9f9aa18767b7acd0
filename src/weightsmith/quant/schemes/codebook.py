"""Schemes in which a few neighbouring weights take one entry of a codebook together, with a sign for each."""

from dataclasses import dataclass, field
from functools import cache

import numpy as np

from weightsmith.codecs import _native
from weightsmith.core.dtypes import Array, bits_of
from weightsmith.quant.feedback import Feedback
from weightsmith.quant.schemes.scheme import Quantized, Scheme
from weightsmith.quant.schemes.search import search_scales, stored_units

_SCALE_BITS, _SHELVES = 4, 16  # as in native/kernels/search.hpp


@dataclass(frozen=True)
class CodebookScheme(Scheme):
    """A group's scale is an odd multiple of `unit` times its super-block's scale."""

    magnitudes: bytes = field(repr=False)  # one entry after another
    length: int  # of an entry: 4 or 8
    has_parity: bool  # each 8 weights have an even number of minus signs, so one sign is not stored
    unit: float
    super_block: int  # in weights

    together = 8

    @property
    def code_bits(self) -> int:
        """The bits of an entry's number."""
        return (len(self.magnitudes) // self.length - 1).bit_length()

    @property
    def bits(self) -> float:
        assert self.group_size
        scale_bits = _SCALE_BITS / self.group_size + bits_of(self.scale_type) / self.super_block
        return self.code_bits / self.length + 1 - self.has_parity / 8 + scale_bits

    def round(self, targets: Array, feedback: Feedback) -> Quantized:
        # The last scale must reach the largest weight. A few huge ones make a model's massive activations.
        largest = np.abs(targets).reshape(*targets.shape[:2], -1, self.super_block).max(axis=3)
        reach = max(self.magnitudes) * ((2 << _SCALE_BITS) - 1) * self.unit
        # No entry has a zero, so only a scale of zero keeps a super-block of them.
        super_scales = stored_units(self, largest[None] / reach) * (largest > 0)
        codes, scales, _ = search_scales(self, _native_of(self), targets, feedback, super_scales * self.unit)
        return Quantized(self, codes.astype(np.int8), scales, super_scales=super_scales)

    def code_words(self, codes: Array) -> Array:
        """Return the number of the entry of each `length` codes, as uint16."""
        keys = np.frombuffer(self.magnitudes, f"u{self.length}")
        order = np.argsort(keys).astype(np.uint16)
        return order[np.searchsorted(keys[order], np.ascontiguousarray(np.abs(codes)).view(keys.dtype))]


@cache
def _native_of(scheme: CodebookScheme) -> _native.Codebook:
    entries = np.frombuffer(scheme.magnitudes, np.uint8).reshape(-1, scheme.length).astype(np.float32)
    shelves = entries[np.argsort(np.vecdot(entries, entries), kind="stable")].reshape(
        _SHELVES, -1, scheme.length
    )
    return _native.Codebook(shelves.transpose(1, 2, 0).ravel().tolist(), scheme.length, scheme.has_parity)
