"""Values whose steps follow the square root of another tensor, their guide, as Adam's first moment does.

Each is divided by its root, and those ratios are coded as float64 on a grid.
"""

from abc import abstractmethod
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from weightsmith.codecs.blocks import CorruptError, block_layout
from weightsmith.codecs.grid import GRID_TYPES, Grid, Snapped, encode_snapped, read_snapped, snap
from weightsmith.core.dtypes import DTYPES, Array, round_to
from weightsmith.core.joined import Window
from weightsmith.core.tensor import Tensor


@dataclass(frozen=True)
class Guided:
    ratios: Snapped
    guide: Array

    def values(self) -> Array:
        most = float(ml_dtypes.finfo(self.guide.dtype).max)
        with np.errstate(all="ignore"):
            products = np.nan_to_num(self.ratios.values() * _roots(self.guide), copy=False)
        return round_to(np.clip(products, -most, most, out=products), self.guide.dtype)


class GuidedTensor(Tensor):
    """It has the dtype and shape of its guide, which an archive must hold too."""

    def __init__(self, guide: Tensor) -> None:
        super().__init__(guide.dtype, guide.shape)
        self.guide = guide

    @abstractmethod
    def guided(self, start: int, stop: int) -> Guided: ...

    def read(self, start: int, stop: int) -> Array:
        return self.guided(start, stop).values() if start < stop else np.empty(0, self.dtype)


class FollowingTensor(GuidedTensor):
    """Another tensor, rounded as it is read to multiples of `step` times the root of its guide."""

    def __init__(self, source: Tensor, guide: Tensor, step: float) -> None:
        super().__init__(guide)
        self._source, self._step = source, step

    def guided(self, start: int, stop: int) -> Guided:
        guide, grid = self.guide.read(start, stop), Grid(block_layout(self.shape)[1], self._step)
        return Guided(snap(_ratios(self._source.read(start, stop), guide), grid), guide)

    def within(self, window: Window) -> "FollowingTensor":
        source, guide = (Window(each, window.offsets, window.shape) for each in (self._source, self.guide))
        return FollowingTensor(source, guide, self._step)


def encode_guided(block: Guided, base: Array | None = None, *, use_golomb: bool = False) -> bytes:
    return encode_snapped(
        block.ratios, None if base is None else _ratios(base, block.guide), use_golomb=use_golomb
    )


def read_guided(data: Array, guide: Array, row_length: int, base: Array | None = None) -> Guided:
    """Decode a guided block. Raises `CorruptError`."""
    if guide.dtype not in GRID_TYPES:
        raise CorruptError("a guided block holds no floats")
    ratios = None if base is None else _ratios(base, guide)
    return Guided(read_snapped(data, DTYPES["float64"], guide.size, row_length, ratios), guide)


def _roots(guide: Array) -> Array:
    """Return the guide's square roots, and zero where it is not positive and finite."""
    with np.errstate(invalid="ignore"):
        wide = guide.astype(np.float64)
        return np.sqrt(wide, out=np.zeros_like(wide), where=(wide > 0) & (wide < np.inf))


def _ratios(values: Array, guide: Array) -> Array:
    roots = _roots(guide)
    with np.errstate(all="ignore"):
        ratios: Array = np.divide(values.astype(np.float64), roots, out=np.zeros_like(roots), where=roots > 0)
    return ratios
