"""Two classifiers' accuracy on the same labelled samples, and how surely they differ."""

import math
from bisect import bisect_left
from dataclasses import dataclass, field

import numpy as np

from weightsmith.core.dtypes import Array

_Z = 1.96  # for 95%
_MOST_SAMPLES = 10**9


@dataclass(frozen=True, kw_only=True)
class TopK:
    """The share of samples whose label is among the `k` highest scores, for the original, A, and for B."""

    k: int
    a: float
    b: float
    low: float  # the 95% confidence interval of b - a
    high: float
    lost: int  # samples that only A got right
    gained: int


@dataclass(frozen=True, kw_only=True)
class Accuracy:
    output: str
    classes: int
    samples: int
    top1: TopK
    top5: TopK | None  # if there are more classes than that

    @property
    def is_near_chance(self) -> bool:
        """Whether the original does so badly that the labels, or the inputs' preparation, must be wrong."""
        return self.top1.a < 0.1 + 0.9 / self.classes

    def samples_to_show(self, most_loss: float) -> int | None:
        """Return how many samples would put the loss surely within this, if they went on alike."""
        return samples_to_show(most_loss, self.top1.lost / self.samples, self.top1.gained / self.samples)


def samples_to_show(most_loss: float, lost: float = 0, gained: float = 0) -> int | None:
    """The last two are shares of the samples."""

    def is_enough(count: int) -> bool:
        return -interval(lost * count, gained * count, count)[0] <= most_loss

    found = bisect_left(range(_MOST_SAMPLES), True, key=is_enough)
    return found if found < _MOST_SAMPLES else None


def interval(lost: float, gained: float, count: int) -> tuple[float, float]:
    """Return Bonett and Price's interval for paired shares, which holds with few disagreements too."""
    down, up = (lost + 1) / (count + 2), (gained + 1) / (count + 2)
    reach = _Z * math.sqrt((down + up - (up - down) ** 2) / (count + 2))
    return max(-1, up - down - reach), min(1, up - down + reach)


@dataclass
class AccuracyTally:
    output: str
    _classes: int = 0
    _ranks: list[Array] = field(default_factory=list)  # of the labels, as [2, samples]

    def add(self, first: Array, second: Array, labels: Array) -> None:
        """Add both models' scores, as [samples, classes]. A negative label does not count."""
        self._classes = first.shape[1]
        if np.shape(second) != first.shape:
            second = np.full(first.shape, np.nan)
        scores, labels = np.stack([first, second])[:, labels >= 0].astype(np.float64), labels[labels >= 0]
        own = np.take_along_axis(scores, labels[None, :, None], axis=2)
        # A tie goes to the lower class, as in argmax.
        is_ahead = (scores > own) | ((scores == own) & (np.arange(self._classes) < labels[:, None]))
        self._ranks.append(np.where(np.isnan(scores).any(axis=2), self._classes, is_ahead.sum(axis=2)))

    def result(self) -> Accuracy | None:
        if not (ranks := np.concatenate(self._ranks, axis=1)).size:
            return None

        def top(k: int) -> TopK:
            a, b = ranks < k
            lost, gained = int((a & ~b).sum()), int((b & ~a).sum())
            low, high = interval(lost, gained, len(a))
            return TopK(
                k=k, a=float(a.mean()), b=float(b.mean()), low=low, high=high, lost=lost, gained=gained
            )

        top5 = top(5) if self._classes > 5 else None
        return Accuracy(
            output=self.output, classes=self._classes, samples=ranks.shape[1], top1=top(1), top5=top5
        )
