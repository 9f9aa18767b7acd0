"""The extremes that a value reaches, and the 8-bit grid that serves its readers best."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import onnx

from weightsmith.core.dtypes import Array
from weightsmith.onnx.graph.layers import Layer, Product
from weightsmith.onnx.runtime.samples import Batch
from weightsmith.onnx.runtime.sessions import Session

STEPS = 255
_SLOTS = 64  # later batches share the slots of earlier ones, so that memory does not grow
_RUNS = 64
_KEPT_SHARES = np.geomspace(1, 1 / 16, 33)  # of the full range
_LEAST_RANGE = 1e-12


@dataclass(frozen=True)
class Range:
    """The 256 values that a uint8 stands for, or an int8, as the type of the zero point says."""

    scale: np.float32
    zero_point: np.uint8 | np.int8

    @staticmethod
    def spanning(low: float, high: float, symmetric: bool = False) -> "Range":
        """Return a grid for low <= 0 <= high. A value that was always zero gets the grid of 0 to 1."""
        if symmetric:
            return Range(
                np.float32((max(-low, high) if high - low > _LEAST_RANGE else 1) / (STEPS // 2)), np.int8(0)
            )
        scale = (high - low if high - low > _LEAST_RANGE else 1) / STEPS
        return Range(np.float32(scale), np.uint8(round(-low / scale)))

    def round(self, values: Array) -> Array:
        zero = int(self.zero_point) - np.iinfo(self.zero_point.dtype).min
        rounded: Array = np.clip(np.rint(values / self.scale), -zero, STEPS - zero) * self.scale
        return rounded


@dataclass(frozen=True)
class Peaks:
    """Each channel's extremes in each batch, zero included."""

    lows: Array  # [batches, channels]
    highs: Array
    power: Array  # [channels]: the mean square
    places: float  # how many values a channel has in one batch
    rank: int
    symmetric: bool  # whether its grid has to be

    def divided(self, by: Array) -> "Peaks":
        return replace(self, lows=self.lows / by, highs=self.highs / by, power=self.power / by**2)

    def full_grid(self) -> Range:
        return Range.spanning(float(self.lows.min()), float(self.highs.max()), self.symmetric)

    def grid(self, importance: Array | None, clip_cost: float) -> Range:
        """Return the grid with the least error from clipping and rounding, in what this value feeds.

        `importance` is the cost of squared error in each channel. A clipped peak counts `clip_cost` times:
        its neighbours are clipped with it, and large values may mean more than their size says.
        """
        if clip_cost == np.inf:
            return self.full_grid()
        costs = np.ones(len(self.power)) if importance is None else importance.astype(np.float64)
        ends = []
        for peaks in (-self.lows.astype(np.float64), self.highs.astype(np.float64)):
            limits = peaks.max() * _KEPT_SHARES
            clipped = [np.square(np.maximum(peaks - limit, 0)).mean(axis=0) @ costs for limit in limits]
            ends.append((limits, clip_cost * np.array(clipped)))
        (depths, below), (heights, above) = ends
        widths = 2 * np.maximum.outer(depths, heights) if self.symmetric else np.add.outer(depths, heights)
        rounding = self.places * costs.sum() * (widths / STEPS) ** 2 / 12
        depth, height = np.unravel_index((rounding + np.add.outer(below, above)).argmin(), rounding.shape)
        return Range.spanning(-float(depths[depth]), float(heights[height]), self.symmetric)


# A value, and its axis of channels: 1 around convolutions, and -1 before a MatMul. With 0, equal runs of its
# elements stand in for channels.
Site = tuple[str, int]


class Carried(NamedTuple):
    """A value that is quantised where it is made: on the grid of a site, times any scalars met since."""

    site: Site
    factor: float = 1.0


def site_of(layer: Layer, product: Product) -> Site:
    return product.input, 1 if layer.is_conv else -1


def observe(
    model: onnx.ModelProto,
    sites: Iterable[Site],
    addends: Mapping[str, str],
    batches: Iterable[Batch],
    original: Session,
    symmetric: bool,
) -> dict[Site, Peaks]:
    """Return the peaks of the sites that held finite float32 values with the same channels throughout.

    In relu(a + b), any `a` below `-b` does the same as `-b`. So for `addends`, such depths do not count:
    they are often most of the range.
    """
    watches = {site: _Watch(site[1]) for site in sites}
    session = original.variant(model, {name for name, _ in watches})
    for batch in batches:
        values: Mapping[str, Array] = {**batch.feeds, **session.run(batch.feeds)}
        for (name, _), watch in watches.items():
            seen = values[name].astype(np.float32, copy=False)
            if name in addends and (other := values[addends[name]]).shape == seen.shape:
                seen = np.maximum(seen, np.minimum(-other, 0))
            watch.add(seen)
    return {site: peaks for site, watch in watches.items() if (peaks := watch.peaks(symmetric))}


class _Watch:
    def __init__(self, axis: int) -> None:
        self._axis = axis
        self._extremes: list[Array] = []  # each [2, channels]: the depth and the height
        self._squares: Array = np.zeros(())
        self._batches = self._places = self._rank = 0
        self._is_sound = True

    def add(self, values: Array) -> None:
        if not values.size or not self._is_sound:
            return
        self._rank = values.ndim
        if not self._axis:
            values = np.resize(values, (1, _RUNS, -(-values.size // _RUNS)))
        channels = values.shape[self._axis or 1]
        if self._extremes and channels != len(self._squares):
            self._is_sound = False
            return
        flat = (
            values.reshape(-1, channels, 1) if self._axis == -1 else values.reshape(len(values), channels, -1)
        )
        extremes = np.stack([-flat.min(axis=(0, 2), initial=0), flat.max(axis=(0, 2), initial=0)])
        if len(self._extremes) < _SLOTS:
            self._extremes.append(extremes)
        else:
            slot = self._extremes[self._batches % _SLOTS]
            np.maximum(slot, extremes, out=slot)
        with np.errstate(all="ignore"):
            self._squares = self._squares + np.einsum("ncp,ncp->c", flat, flat)
        self._is_sound = bool(np.isfinite(self._squares).all())
        self._batches += 1
        self._places += values.size // channels

    def peaks(self, symmetric: bool) -> Peaks | None:
        if not self._is_sound or not self._batches:
            return None
        depths, heights = np.stack(self._extremes, axis=1)
        return Peaks(
            -depths, heights, self._squares / self._places, self._places / len(depths), self._rank, symmetric
        )
