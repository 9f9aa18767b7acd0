"""How far a language model's outputs on a text lie from those of a reference."""

import math
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from weightsmith.core.errors import InputError, OutputError
from weightsmith.core.parallel import thread_count
from weightsmith.core.progress import progress
from weightsmith.formats.model import Model
from weightsmith.storage.locations import Location
from weightsmith.torch.pretrained import Blueprint
from weightsmith.torch.retelling import explained, quietly
from weightsmith.torch.text import read_windows

_TOKENS = 4096
_ROWS_AT_ONCE = 32  # a row of logits is a whole vocabulary, and is compared in float64


@dataclass(frozen=True, kw_only=True)
class Pass:
    """One model over all the windows."""

    output: str  # "logits", or the hidden states of a model that has no head
    perplexity: float | None  # if it predicts the next token
    seconds: float


@dataclass(kw_only=True)
class Tally:
    """Sums over the rows of an output. If it cannot be compared, `problem` says why."""

    problem: str | None = None
    max_error: float = 0.0
    squared_error: float = 0.0
    squared_norm: float = 0.0
    rows: int = 0  # of logits
    kl: float = 0.0
    agreements: int = 0

    def add(self, expected: torch.Tensor, actual: torch.Tensor, are_logits: bool) -> None:
        if expected.shape != actual.shape:
            self.problem = f"its shapes differ: {list(expected.shape)} and {list(actual.shape)}"
        elif not actual.isfinite().all():
            self.problem = "B gives NaN or infinity"
        if self.problem:
            return
        for first, second in zip(expected.split(_ROWS_AT_ONCE), actual.split(_ROWS_AT_ONCE), strict=True):
            first, second = first.double(), second.double()
            self.max_error = max(self.max_error, float((first - second).abs().max()))
            self.squared_error += float(torch.dist(first, second)) ** 2
            self.squared_norm += float(first.norm()) ** 2
            if are_logits and first.shape[1] > 1:
                log_p, log_q = first.log_softmax(1), second.log_softmax(1)
                self.kl += float((log_p.exp() * (log_p - log_q)).sum())
                self.agreements += int((first.argmax(1) == second.argmax(1)).sum())
                self.rows += len(first)


class Reference:
    """A model's outputs on a text. They are kept in `scratch`, so that one model is in memory at a time."""

    def __init__(
        self, blueprint: Blueprint, weights: Model, text: Location, scratch: Path, threads: int | None
    ) -> None:
        self._scratch, self._threads = scratch, threads
        with quietly():
            tokenizer = blueprint.tokenizer()
        model = build_in_float32(blueprint, weights, threads)
        self.windows = read_windows(text, tokenizer, model.config, _TOKENS)
        run = _Run(model, weights.label, self.windows, threads)
        for index, values in enumerate(run):
            if not values.isfinite().all():
                raise InputError(f"{weights.label} gives NaN or infinity, so it cannot be the reference.")
            self._keep(index, values)
        self.result = run.result()

    def compare(self, blueprint: Blueprint, weights: Model) -> tuple[Pass, Tally]:
        tally = Tally()
        run = _Run(
            build_in_float32(blueprint, weights, self._threads), weights.label, self.windows, self._threads
        )
        for index, values in enumerate(run):
            expected = torch.from_numpy(np.load(self._scratch / f"{index}.npy"))
            tally.add(expected, values, are_logits=self.result.output == "logits")
        return run.result(), tally

    def _keep(self, index: int, values: torch.Tensor) -> None:
        try:
            np.save(self._scratch / f"{index}.npy", values.numpy())
        except OSError as error:
            raise OutputError(
                f"The reference's outputs cannot be kept in {self._scratch}: {error.strerror or error}. "
                "Point TMPDIR at a place with room."
            ) from None


class _Run:
    """Gives a model's output for each window in turn, as [rows, width]."""

    def __init__(self, model: Any, label: str, windows: Sequence[torch.Tensor], threads: int | None) -> None:
        self._model, self._label, self._windows, self._threads = model, label, windows, threads
        self._output = "logits"
        self._seconds = self._surprise = 0.0
        self._predictions = 0

    def __iter__(self) -> Iterator[torch.Tensor]:
        with progress("Running", len(self._windows)) as advance:
            for window in self._windows:
                yield self._forward(window)
                advance(1)

    def result(self) -> Pass:
        mean = self._surprise / self._predictions if self._predictions else math.nan
        perplexity = math.exp(mean) if mean < math.log(sys.float_info.max) else None
        return Pass(output=self._output, perplexity=perplexity, seconds=self._seconds)

    def _forward(self, window: torch.Tensor) -> torch.Tensor:
        started = time.perf_counter()
        failure = explained(f"{self._label} does not run on text alone", "Export it, and use --inputs.")
        with failure, quietly(), torch.inference_mode(), using_threads(self._threads):
            outputs = self._model(input_ids=window)
            self._output = "logits" if "logits" in outputs else next(iter(outputs))
            values: torch.Tensor = outputs[self._output].flatten(0, -2)
        self._seconds += time.perf_counter() - started
        if self._output == "logits" and self._model.can_generate():
            self._surprise += float(
                torch.nn.functional.cross_entropy(values[:-1], window[0, 1:], reduction="sum")
            )
            self._predictions += len(values) - 1
        return values


def build_in_float32(blueprint: Blueprint, weights: Model, threads: int | None) -> Any:
    """In float32, so that what is measured is the weights and not the arithmetic."""
    with quietly():
        model, found = blueprint.build(
            weights,
            threads=threads,
            dtype=torch.float32,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
    # Encoders are often published without their pooler, which nothing here reads.
    missing = [name for name in found["missing_keys"] if "pooler" not in name.split(".")]
    if unfit := sorted([*missing, *(name for name, *_ in found["mismatched_keys"])]):
        more = f" and {len(unfit) - 1:,} more" if len(unfit) > 1 else ""
        raise InputError(
            f"{weights.label} does not fit the config of {blueprint.label}: it lacks {unfit[0]!r}{more}, "
            "or has another shape there. Put its own config beside it."
        )
    return model


@contextmanager
def using_threads(threads: int | None) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(thread_count(threads))
    try:
        yield
    finally:
        torch.set_num_threads(before)
