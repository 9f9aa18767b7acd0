"""A lowered model beside its original: drift and speed to report, and a quicker measure to choose by."""

import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from weightsmith.core.dtypes import Array
from weightsmith.onnx.drift import OutputDrift, Tally
from weightsmith.onnx.running import Session
from weightsmith.onnx.samples import Batch

# KL from fewer distributions than this says more about how sure the model was than about the noise.
_ENOUGH_DISTRIBUTIONS = 16
_MOST_HARM = 1e30


@dataclass(frozen=True)
class Verdict:
    samples: int
    outputs: list[OutputDrift]
    original_seconds: float  # for one run: the median, so that a cold start does not count
    lowered_seconds: float


def judge(original: Session, lowered: Session, batches: Iterable[Batch]) -> Verdict:
    tallies = [Tally(name) for name in original.output_names]
    samples, times = 0, []
    for batch in batches:
        if not samples:  # the first run allocates
            original.run(batch.feeds)
            lowered.run(batch.feeds)
        start = time.perf_counter()
        expected = original.run(batch.feeds)
        middle = time.perf_counter()
        actual = lowered.run(batch.feeds)
        times.append((middle - start, time.perf_counter() - middle))
        for tally in tallies:
            tally.add(expected[tally.name], actual[tally.name], batch)
        samples += batch.count
    before, after = np.median(times, axis=0).tolist()
    return Verdict(samples, [tally.result() for tally in tallies], before, after)


class Harm:
    """A measure of how far outputs lie from these, on one batch. It follows the power of the noise.

    For an output with many distributions it is their KL to second order, and else the squared relative error.
    """

    def __init__(self, expected: Mapping[str, Any], batch: Batch) -> None:
        self._expected = {
            name: values
            for name, values in expected.items()
            if isinstance(values, np.ndarray) and values.dtype.kind == "f" and values.size
        }
        self._probabilities = {
            name: _softmax(values)
            for name, values in self._expected.items()
            if _is_logits(name, values, batch)
        }

    def of(self, actual: Mapping[str, Any]) -> float:
        with np.errstate(all="ignore"):
            total = sum(self._of_output(name, actual[name]) for name in self._expected)
        return total if total < _MOST_HARM else _MOST_HARM  # NaN too

    def _of_output(self, name: str, actual: Array) -> float:
        expected = self._expected[name]
        if actual.shape != expected.shape:  # as when a detector finds another number of boxes
            return 1.0
        if (probabilities := self._probabilities.get(name)) is not None:
            error = actual - expected
            error -= np.einsum("...c,...c->...", probabilities, error)[..., None]
            return float(np.einsum("...c,...c,...c->...", probabilities, error, error).mean()) / 2
        finite = np.isfinite(expected)
        wanted = expected[finite].astype(np.float64)
        return float(np.square(actual[finite] - wanted).sum() / (np.square(wanted).sum() or 1))


def _is_logits(name: str, values: Array, batch: Batch) -> bool:
    if values.ndim != 3 or values.size < _ENOUGH_DISTRIBUTIONS * values.shape[-1] or values.min() >= 0:
        return False
    tally = Tally(name)
    tally.add(values[:, :1], values[:, :1], batch)
    return tally.result().kl is not None and bool(np.isfinite(values).all())


def _softmax(logits: Array) -> Array:
    powers: Array = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return np.asarray(powers / powers.sum(axis=-1, keepdims=True))
