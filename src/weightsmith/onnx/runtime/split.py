"""Sharing the user's samples out between making choices and checking them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np

from weightsmith.core.dtypes import is_integer
from weightsmith.core.errors import InputError
from weightsmith.core.progress import announced
from weightsmith.onnx.runtime.samples import Batch, Samples
from weightsmith.onnx.runtime.sessions import ModelInput, Session
from weightsmith.sources.generators import STATES, STATES_MASK

_HELD_OUT_ONE_IN = 4
_MOST_HELD_OUT = 128
_ENOUGH_TO_CALIBRATE = 256
_MADE_UP_LENGTH = 64


class Split:
    """Batches to calibrate on, and batches held out, evenly spaced. With only one batch, it is both.

    A batch that repeats earlier samples is neither, so nothing that is held out has been calibrated on.
    Accuracy needs many samples, so for that it `holds_out_most`.
    """

    def __init__(self, samples: Samples, name: str = "the inputs", holds_out_most: bool = False) -> None:
        self._samples = samples
        counts = [batch.count for batch in samples.batches()]  # which finds a bad value before the long work
        samples.require_variety()
        fresh = list(_fresh_batches(counts, samples.hashes))
        if samples.held_out:
            self._held_out = list(range(len(counts) - samples.held_out, len(counts)))
        elif holds_out_most and len(fresh) > 1:
            self._held_out = sorted(set(fresh) - set(fresh[:: max(2, len(fresh) // _ENOUGH_TO_CALIBRATE)]))
        else:
            period = min(len(fresh), max(_HELD_OUT_ONE_IN, len(fresh) // _MOST_HELD_OUT))
            self._held_out = fresh[period - 1 :: period]
        self.holds_out = fresh != self._held_out
        self.label = f"the held-out part of {name}" if self.holds_out else name
        self._calibration = sorted(set(fresh) - set(self._held_out)) or fresh
        self.calibration_samples = sum(counts[number] for number in self._calibration)

    def calibration(self, activity: str, most: int | None = None) -> Iterator[Batch]:
        """Return the batches that choices may rest on, or `most` of them from all through."""
        count = min(len(self._calibration), most or len(self._calibration))
        return self._batches(activity, self._calibration[:: len(self._calibration) // count][:count])

    def held_out(self) -> Iterator[Batch]:
        return self._batches("Checking", self._held_out)

    def _batches(self, activity: str, numbers: Sequence[int]) -> Iterator[Batch]:
        wanted, batches = set(numbers), zip(range(numbers[-1] + 1), self._samples.batches(), strict=False)
        return announced(activity, (batch for number, batch in batches if number in wanted), len(numbers))


def _fresh_batches(counts: Sequence[int], hashes: Sequence[int]) -> Iterator[int]:
    """Yield the numbers of the batches in which most samples come for the first time."""
    seen: set[int] = set()
    for number, (count, stop) in enumerate(zip(counts, accumulate(counts), strict=True)):
        own = set(hashes[stop - count : stop])
        if len(own - seen) > len(own) / 2:
            yield number
            seen |= own


def shortened(batch: Batch, session: Session, length: int) -> Batch:
    """Cut a batch of token sequences to `length`, if the model takes that. Leave any other as it is."""
    inputs = [each for each in session.inputs_from(batch.feeds) if each.name not in (STATES, STATES_MASK)]
    if not all(is_integer(each.dtype) and each.shape and len(each.shape) == 2 for each in inputs):
        return batch
    short = replace(batch, feeds=batch.feeds | {i.name: batch.feeds[i.name][:, :length] for i in inputs})
    return short if _runs(session, short) else batch


def made_up(session: Session, original: Session) -> list[Batch]:
    """Return inputs of ones, good only for timing, or none if the original does not run on them."""
    feeds = {each.name: np.ones(_some_shape(each), each.dtype) for each in session.inputs_from(())}
    batch = Batch(feeds, 1, 1)
    return [batch] * 5 if _runs(original, batch) else []


def _some_shape(expected: ModelInput) -> Sequence[int]:
    axes = enumerate(expected.shape or ())
    return [length if isinstance(length, int) else _MADE_UP_LENGTH if axis else 1 for axis, length in axes]


def _runs(session: Session, batch: Batch) -> bool:
    try:
        session.run(batch.feeds)
    except InputError:
        return False
    return True
