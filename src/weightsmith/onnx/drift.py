"""How far one model's outputs lie from another's on the same inputs."""

import math
import re
import time
from dataclasses import dataclass
from typing import Any

import numpy as np

from weightsmith.core.dtypes import Array
from weightsmith.core.errors import InputError
from weightsmith.core.progress import progress
from weightsmith.onnx.running import Session
from weightsmith.onnx.samples import Batch, Samples
from weightsmith.storage.locations import Location

# A batch is as large as keeps its inputs and outputs within this: a language model's logits are huge.
_BATCH_BYTES = 8 << 20
_MOST_IN_BATCH = 32

_NAMED_AS_LOGITS = re.compile("logit", re.I)
_NAMED_AS_FEATURES = re.compile("embed|hidden|pool|feat|box|state|latent|audio|wav", re.I)


@dataclass(frozen=True, kw_only=True)
class OutputDrift:
    """One output over all samples. If it cannot be compared, `problem` says why and it has no figures."""

    name: str
    max_error: float | None = None
    relative_error: float | None = None  # the norm of the difference over that of the first model's output
    kl: float | None = None  # mean KL(first || second) in nats, for logits and probabilities
    top1_agreement: float | None = None
    problem: str | None = None


@dataclass(frozen=True, kw_only=True)
class Drift:
    samples: int
    outputs: list[OutputDrift]
    first_seconds: float  # in onnxruntime over all samples, after a run to warm up
    second_seconds: float
    notes: list[str]


def measure_drift(first: Session, second: Session, inputs: Location) -> Drift:
    """Run both models on the samples at `inputs`. Outputs pair by name, or failing that by position."""
    samples = Samples(inputs, first, second)
    pairs, notes = _pair_outputs(first, second)
    if samples.unused:
        notes.append(f"The models take no input named {', '.join(map(repr, samples.unused))}.")
    size = _warm_up(first, second, next(samples.batches()))
    tallies = {name: Tally(name) for name in pairs}
    first_seconds = second_seconds = 0.0
    with progress("Running", samples.count) as advance:
        for batch in samples.batches(size):
            start = time.perf_counter()
            expected = first.run(batch.feeds)
            middle = time.perf_counter()
            actual = second.run(batch.feeds)
            first_seconds += middle - start
            second_seconds += time.perf_counter() - middle
            for name, counterpart in pairs.items():
                tallies[name].add(expected[name], actual[counterpart], batch)
            advance(batch.count)
    return Drift(
        samples=samples.count,
        outputs=[tally.result() for tally in tallies.values()],
        first_seconds=first_seconds,
        second_seconds=second_seconds,
        notes=notes,
    )


def _pair_outputs(first: Session, second: Session) -> tuple[dict[str, str], list[str]]:
    pairs = {name: name for name in first.output_names if name in second.output_names}
    only_first = [name for name in first.output_names if name not in pairs]
    only_second = [name for name in second.output_names if name not in pairs]
    if len(only_first) == len(only_second):
        renamed = dict(zip(only_first, only_second, strict=True))
        return pairs | renamed, [f"{a!r} is compared with {b!r}, by position." for a, b in renamed.items()]
    if not pairs:
        raise InputError(
            f"{first.label} and {second.label} have no output in common: one gives {only_first}, and the "
            f"other {only_second}. Compare two versions of one model."
        )
    return pairs, [f"Only one model has the output {name!r}." for name in only_first + only_second]


def _warm_up(first: Session, second: Session, batch: Batch) -> int:
    """Run both models once, and return the number of samples to run at a time."""
    arrays = [*batch.feeds.values(), *first.run(batch.feeds).values(), *second.run(batch.feeds).values()]
    sample_bytes = sum(array.nbytes for array in arrays if isinstance(array, np.ndarray)) // batch.size
    return max(1, min(_MOST_IN_BATCH, _BATCH_BYTES // max(1, sample_bytes)))


@dataclass
class Tally:
    name: str
    problem: str | None = None
    max_error: float = 0.0
    squared_error: float = 0.0
    squared_norm: float = 0.0
    is_distribution: bool = True  # until a batch shows otherwise
    rows: int = 0
    kl: float = 0.0
    agreements: int = 0

    def add(self, expected: Any, actual: Any, batch: Batch) -> None:
        self.problem = self.problem or _obstacle(expected, actual)
        if self.problem or expected.size == 0:
            return
        self.is_distribution &= expected.dtype.kind == "f"
        expected, actual = (batch.trim(values).astype(np.float64) for values in (expected, actual))
        finite = np.isfinite(expected)
        difference = expected[finite] - actual[finite]
        self.max_error = max(self.max_error, float(np.abs(difference).max(initial=0)))
        self.squared_error += float(np.square(difference).sum())
        self.squared_norm += float(np.square(expected[finite]).sum())
        if self.is_distribution:
            self._add_distributions(expected, actual)

    def _add_distributions(self, expected: Array, actual: Array) -> None:
        if expected.ndim == 4:  # a score for each class at each pixel
            expected, actual = np.moveaxis(expected, 1, -1), np.moveaxis(actual, 1, -1)
        if expected.ndim < 2 or expected.shape[-1] < 2 or not np.isfinite(expected.max(-1)).all():
            self.is_distribution = False
            return
        if (expected >= 0).all() and np.allclose(expected.sum(-1), 1, atol=1e-2):
            # A probability that was rounded to zero would make the divergence infinite.
            expected, actual = (np.log(np.maximum(values, 1e-12)) for values in (expected, actual))
        elif not _looks_like_logits(self.name, expected.ndim):
            self.is_distribution = False
            return
        log_p, log_q = _log_softmax(expected), _log_softmax(actual)
        possible = np.isfinite(log_p)
        self.kl += float((np.exp(log_p[possible]) * (log_p[possible] - log_q[possible])).sum())
        self.agreements += int((expected.argmax(-1) == actual.argmax(-1)).sum())
        self.rows += math.prod(expected.shape[:-1])

    def result(self) -> OutputDrift:
        if self.problem:
            return OutputDrift(name=self.name, problem=self.problem)
        scored = self.is_distribution and self.rows > 0
        # Against an output that is all zeros, any difference is the whole of the other output.
        norm = self.squared_norm or self.squared_error or 1
        return OutputDrift(
            name=self.name,
            max_error=self.max_error,
            relative_error=math.sqrt(self.squared_error / norm),
            kl=max(0.0, self.kl / self.rows) if scored else None,
            top1_agreement=self.agreements / self.rows if scored else None,
        )


def _obstacle(expected: Any, actual: Any) -> str | None:
    """Why two outputs have no numeric difference, if they have none."""
    if not all(isinstance(each, np.ndarray) and each.dtype.kind in "biuf" for each in (expected, actual)):
        return "it is not an array of real numbers"
    if expected.shape != actual.shape:
        return f"its shapes differ: {list(expected.shape)} and {list(actual.shape)}"
    unusual = ~(np.isfinite(expected) & np.isfinite(actual))
    if not np.array_equal(expected[unusual], actual[unusual], equal_nan=True):
        return "one model gives NaN or infinity where the other does not"
    return None


def _looks_like_logits(name: str, rank: int) -> bool:
    """Values cannot tell logits from embeddings, so go by the name, and then by being one row a sample."""
    return bool(_NAMED_AS_LOGITS.search(name)) or (rank == 2 and not _NAMED_AS_FEATURES.search(name))


def _log_softmax(logits: Array) -> Array:
    shifted: Array = logits - logits.max(-1, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(-1, keepdims=True))
    return shifted
