"""The chosen weights, rounded at any log step: one more doubles the steps, and saves about a bit."""

import bisect
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Protocol, TypeAlias

from weightsmith.core.parallel import matrix_map
from weightsmith.core.progress import announced
from weightsmith.core.tensor import Tensor
from weightsmith.jobs.pack.parts import Changes, Key
from weightsmith.jobs.pack.weights import Weights
from weightsmith.shrink.data_free_grid import choose_steps
from weightsmith.storage.spill import Spill

FINEST, COARSEST = -26.0, 16.0  # at which integers fill 32 bits, or are all zero
_SAMPLED_SHARE, _LEAST_SAMPLED = 16, 4  # tensors
_MOST_STEERING = 0.25  # log steps; the loss grows with the square of the spread, here by 3% at the very most
_LAST_WAVE = 1 / 64  # of the weights

Estimate: TypeAlias = Callable[[Changes], float]  # of the bytes that some tensors would take


class Rounder(Protocol):
    @property
    def tensor(self) -> Tensor: ...

    def rounded(self, log_step: float, spill: Spill) -> Tensor:
        """Return the rounded tensor. What cannot stay lazy is kept in `spill`."""

    def expected_bits(self, log_step: float) -> float:
        """Return a rough figure, quickly."""


@dataclass(frozen=True)
class Rounding:
    """Data-free rounding is lazy. Calibrated rounding is costly, and takes up to `work_bytes` a tensor."""

    rounders: Mapping[Key, Rounder]
    threads: int = 1
    work_bytes: int = 0

    def changes(self, log_step: float, keys: Iterable[Key] | None = None) -> Changes:
        own = {key: self.rounders[key] for key in (self.rounders if keys is None else keys)}
        spill = Spill()
        done = matrix_map(
            lambda rounder: rounder.rounded(log_step, spill), own.values(), self.threads, self.work_bytes
        )
        return dict(
            zip(own, announced("Rounding", done, self._count(own), lambda each: each.size), strict=True)
        )

    def log_step_for(self, size: float) -> float:
        """Return the finest log step, to a hundredth, that is expected to take at most `size` bytes."""
        hundredths = range(round(100 * FINEST), round(100 * COARSEST))
        place = bisect.bisect(hundredths, -size, key=lambda at: -self._expected(at / 100, self.rounders))
        return FINEST + place / 100

    def size_at(self, log_step: float, estimate: Estimate) -> float:
        """Estimate the bytes. If rounding is costly, a sample of tensors corrects the rough figure."""
        if not self.work_bytes or len(self.rounders) <= _LEAST_SAMPLED:
            return estimate(self.changes(log_step))
        stride = min(_SAMPLED_SHARE, len(self.rounders) // _LEAST_SAMPLED)
        sample = self._largest_first()[max(1, stride // 2) :: stride]
        excess = (estimate(self.changes(log_step, sample)) - self._expected(log_step, sample)) / self._count(
            sample
        )
        return self._expected(log_step, self.rounders) + excess * self._count(self.rounders)

    def steered(self, log_step: float, size: float, estimate: Estimate) -> tuple[Changes, float]:
        """Return changes of about `size` bytes, as estimated for `log_step`, and their mean log step.

        A sample is not exact enough to save a second rounding. So costly tensors are rounded in waves, and
        each wave moves its log step a little to make up for what those before it missed by.
        """
        if not self.work_bytes:
            return self.changes(log_step), log_step
        changes: dict[Key, Tensor] = {}
        count = self._count(self.rounders)
        excess = (size - self._expected(log_step, self.rounders)) / count
        mean = shift = 0.0
        for wave, rest in self._waves():
            changes |= (done := self.changes(log_step + shift, wave))
            mean += (log_step + shift) * self._count(wave) / count
            size -= estimate(done)
            if left := self._count(rest):
                over = 8 * (self._expected(log_step, rest) + excess * left - size) / left
                shift = min(max(over, -_MOST_STEERING), _MOST_STEERING)
        return {key: changes[key] for key in self.rounders}, mean

    def _waves(self) -> Iterator[tuple[list[Key], list[Key]]]:
        """Yield each wave, of about a third of the weights that are left, and the tensors left after it."""
        rest, least = self._largest_first(), _LAST_WAVE * self._count(self.rounders)
        while rest:
            wave, wanted = [], max(self._count(rest) / 3, least)
            while rest and wanted > 0:
                wave.append(rest.pop(0))
                wanted -= self._count(wave[-1:])
            yield wave, rest

    def _largest_first(self) -> list[Key]:
        return sorted(self.rounders, key=lambda key: -self.rounders[key].tensor.size)

    def _count(self, keys: Iterable[Key]) -> int:
        return sum(self.rounders[key].tensor.size for key in keys)

    def _expected(self, log_step: float, keys: Iterable[Key]) -> float:
        return sum(self.rounders[key].expected_bits(log_step) for key in keys) / 8


def data_free_rounding(weights: Weights, threads: int) -> Rounding:
    # A tensor's steps depend on the others of its model.
    own = ({key: t for key, t in weights.chosen.items() if key.model == path} for path in weights.models)
    return Rounding({key: grid for tensors in own for key, grid in choose_steps(tensors, threads).items()})
