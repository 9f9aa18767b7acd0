"""Output error: how far a changed model's outputs lie from the original's, from pairs of arrays."""

import math
import re
import sys
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from weightsmith.core.dtypes import Array, is_float, is_integer
from weightsmith.core.notes import note
from weightsmith.core.units import plural
from weightsmith.evaluation.accuracy import Accuracy
from weightsmith.shrink.error import Error, array_error

_BLOCK = 1 << 16  # the float64 temporaries of a block stay in the cache
_LEAST_PROBABILITY = 1e-12  # one that was rounded to zero would make the divergence infinite
_KL_BINS = np.append(0, np.geomspace(1e-9, 1e3, 2778))  # 1% apart
_ENOUGH_ROWS = 8  # to tell how an output varies
_ENOUGH_SAMPLES = 30
_NAMED_AS_LOGITS = re.compile("logit", re.I)
_NAMED_AS_FEATURES = re.compile("embed|hidden|pool|feat|box|state|latent|audio|wav", re.I)
NOT_FINITE = "one model gives NaN or infinity where the other does not"
CHECK_LABELS = "Check their labels, and how they are prepared."


@dataclass(frozen=True, kw_only=True)
class OutputDifference:
    """One output over all samples. If it cannot be compared, `problem` says why and it has no figures."""

    name: str
    max_error: float | None = None
    relative_error: float | None = None  # the norm of the difference over that of the original's output
    kl: float | None = None  # mean KL(original || changed) in nats, for logits and probabilities
    kl_99: float | None = None  # its 99th percentile
    top1_agreement: float | None = None
    problem: str | None = None
    distributions: int | None = None  # that those three are from
    centred_error: float | None = None  # over the norm of the original less its mean row. A dead model has 1.


@dataclass(frozen=True, kw_only=True)
class Run:
    """The original, A, and another model, B, on the same data."""

    data: str  # what they were really run on
    samples: int  # for text, its windows
    tokens: int | None = None
    outputs: list[OutputDifference]  # none if the data was made up, and tells only the speed
    missing: list[str]  # outputs of A that pair with none of B
    perplexity_a: float | None = None
    perplexity_b: float | None = None
    accuracy: Accuracy | None = None  # if the samples have labels
    seconds_a: float
    seconds_b: float
    shapes: dict[str, list[int]]  # of the inputs, in the first run that was timed
    machine: str
    per_token: bool = False  # the seconds are for one generated token
    per_batch: bool = False  # or else the median for one batch, and not the total
    accepted: bool | None = None  # by the user's own function, if that is the budget

    def note_caveats(self) -> None:
        """Note it if the figures rest on little or nothing."""
        if self.outputs and (main := self.outputs[0]).problem not in (None, NOT_FINITE):
            note(f"The error of {main.name!r} is not known, as {main.problem}. Check it in another way.")
        elif self.tokens is None and self.samples < _ENOUGH_SAMPLES:
            few = plural(self.samples, "sample")
            note(f"The output error is from only {few}, and may be well off. Give more.")
        if self.accuracy and self.accuracy.is_near_chance:
            note(f"The original is right on only {self.accuracy.top1.a:.1%} of the samples. {CHECK_LABELS}")

    def is_within(self, atol: float) -> bool:
        errors = [output.max_error for output in self.outputs]
        return not self.missing and all(error is not None and error <= atol for error in errors)


@dataclass
class Tally:
    """The running sums of one output.

    Probabilities show by their values. Logits do not, so the runtime says whether it `holds_logits`. Classes
    lie along the last axis, or in an output of four axes, which has a score for each pixel, along the second.
    """

    name: str
    holds_logits: bool = False
    distributions: int = 0  # that the KL is a mean of
    _problem: str | None = None
    _error: Error = field(default_factory=Error)
    _has_classes: bool = True  # until a batch shows otherwise
    _kl: float = 0.0
    _kl_counts: Array = field(default_factory=lambda: np.zeros(len(_KL_BINS) + 1, np.int64))
    _agreements: int = 0
    _columns: dict[int, tuple[int, Array]] = field(default_factory=dict)  # by width: the rows, and their sum

    def add(self, expected: Any, actual: Any) -> None:
        self._problem = self._problem or _obstacle(expected, actual)
        if self._problem or expected.size == 0:
            return
        self._has_classes &= is_float(expected.dtype) and expected.ndim > 1
        if expected.ndim == 4:
            expected, actual = np.moveaxis(expected, 1, -1), np.moveaxis(actual, 1, -1)
        width = expected.shape[-1] if expected.ndim > 1 else 1
        expected, actual = expected.reshape(-1, width), actual.reshape(-1, width)
        is_normalised = self._has_classes and are_probabilities(expected)
        self._has_classes &= width > 1 and (is_normalised or self.holds_logits)
        self._error += array_error(
            expected, actual, quick=is_float(expected.dtype) and is_float(actual.dtype)
        )
        count, sums = self._columns.get(width, (0, np.zeros(width)))
        with np.errstate(invalid="ignore"):
            self._columns[width] = count + len(expected), sums + expected.sum(axis=0, dtype=np.float64)
        if not self._has_classes:
            return
        step = max(1, _BLOCK // width)
        for start in range(0, len(expected), step):
            first, second = (rows[start : start + step].astype(np.float64) for rows in (expected, actual))
            if is_normalised:
                first, second = (np.log(np.maximum(rows, _LEAST_PROBABILITY)) for rows in (first, second))
            self._has_classes = self._has_classes and bool(np.isfinite(first.max(1)).all())
            if self._has_classes:
                self._add_logits(first, second)

    def result(self) -> OutputDifference:
        if self._problem:
            return OutputDifference(name=self.name, problem=self._problem)
        count = self.distributions if self._has_classes else 0
        # Against an output that is all zeros, any difference is the whole of the other output.
        norm = self._error.reference_norm or self._error.norm or 1
        return OutputDifference(
            name=self.name,
            max_error=self._error.max_abs,
            relative_error=self._error.norm / norm,
            kl=max(0.0, self._kl / count) if count else None,
            kl_99=self._kl_at(0.99) if count else None,
            top1_agreement=self._agreements / count if count else None,
            distributions=count or None,
            centred_error=self._centred_error(),
        )

    def _kl_at(self, share: float) -> float:
        place = np.searchsorted(self._kl_counts.cumsum(), share * self.distributions)
        return float(_KL_BINS.take(place, mode="clip"))

    def _centred_error(self) -> float | None:
        # A large constant part, such as a bias, makes a model that ignores its input look close.
        if any(rows < _ENOUGH_ROWS for rows, _ in self._columns.values()):
            return None
        with np.errstate(all="ignore"):
            constant = sum(float(sums @ sums) / rows for rows, sums in self._columns.values())
            varying = np.square(self._error.reference_norm) - constant
        return float(self._error.norm / np.sqrt(varying)) if 0 < varying < np.inf else None

    def _add_logits(self, expected: Array, actual: Array) -> None:
        self._agreements += int((expected.argmax(1) == actual.argmax(1)).sum())
        self.distributions += len(expected)
        # A class that is masked out is so in both, and adds nothing.
        p, q = (np.maximum(rows - rows.max(1, keepdims=True), -1e30) for rows in (expected, actual))
        powers = np.exp(p)
        total = powers.sum(1)
        divergences = np.einsum("rc,rc->r", powers, p - q) / total + np.log(np.exp(q).sum(1) / total)
        self._kl += float(divergences.sum())
        np.add.at(self._kl_counts, np.searchsorted(_KL_BINS, divergences), 1)


@dataclass
class Perplexity:
    """The running surprise of a model at the tokens that it is to predict."""

    _surprise: float = 0.0
    _predictions: int = 0

    def add(self, logits: Array, targets: Array) -> None:
        """Add a row of logits for each target."""
        for row, target in zip(logits, targets, strict=True):
            with np.errstate(invalid="ignore"):
                shifted = row.astype(np.float32, copy=False) - row.max()
            self._surprise += math.log(np.exp(shifted).sum()) - float(shifted[target])
        self._predictions += len(targets)

    def result(self) -> float | None:
        mean = self._surprise / self._predictions if self._predictions else math.nan
        return math.exp(mean) if mean < math.log(sys.float_info.max) else None


def looks_like_logits(name: str, values: Any) -> bool:
    """Values cannot tell logits from embeddings, so go by the name, and then by being one row a sample."""
    is_row = isinstance(values, np.ndarray) and values.ndim == 2
    return bool(_NAMED_AS_LOGITS.search(name)) or (is_row and not _NAMED_AS_FEATURES.search(name))


def are_probabilities(rows: Array) -> bool:
    with np.errstate(invalid="ignore"):
        return bool(rows.min() >= 0 and np.allclose(rows.sum(1, dtype=np.float64), 1, atol=1e-2))


def _obstacle(expected: Any, actual: Any) -> str | None:
    """Say why two outputs have no numeric difference, if they have none."""
    if not (_is_real(expected) and _is_real(actual)):
        return "it is not an array of real numbers"
    if expected.shape != actual.shape:
        return f"its shapes differ: {list(expected.shape)} and {list(actual.shape)}"
    unusual = ~(np.isfinite(expected) & np.isfinite(actual))
    if unusual.any() and not np.array_equal(expected[unusual], actual[unusual], equal_nan=True):
        return NOT_FINITE
    return None


def _is_real(value: Any) -> bool:
    return isinstance(value, np.ndarray) and (
        is_float(value.dtype) or is_integer(value.dtype) or value.dtype == np.bool_
    )
