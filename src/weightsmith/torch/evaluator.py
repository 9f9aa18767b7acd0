"""Evaluating a transformers model on text."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from weightsmith.core.dtypes import Array
from weightsmith.core.errors import InputError
from weightsmith.core.progress import progress
from weightsmith.core.tensor import Tensor
from weightsmith.evaluation.outputs import Perplexity, Run, Tally
from weightsmith.sources.corpus import Corpus
from weightsmith.sources.pretrained import Pretrained
from weightsmith.storage.spill import Spill
from weightsmith.storage.workspace import temporary_workspace
from weightsmith.torch.errors import explained, quietly
from weightsmith.torch.language import LanguageModel, device_named
from weightsmith.torch.live import using_threads
from weightsmith.torch.pretrained import builder_for
from weightsmith.torch.sampler import ModuleWriter
from weightsmith.torch.text import evaluation_windows


class TextEvaluator:
    """Keeps the original's outputs on a text on disk. Each model runs one block at a time."""

    def __init__(
        self, original: Pretrained, text: Corpus, trusts_code: bool, device: str | None, threads: int | None
    ) -> None:
        self._original, self._trusts = original, trusts_code
        self._device, self._threads, spill = device_named(device), threads, Spill()
        self._outputs: list[Tensor] = []
        with builder_for(original, trusts_code) as builder:
            model = LanguageModel.of(builder, self._device)
            writer = ModuleWriter(model, builder.tokenizer())
            with using_threads(threads):
                self._corpus, self._windows = evaluation_windows(text, writer)
            self._first = _Pass(model, self._windows, threads)
            for values in self._first:
                if not np.isfinite(values).all():
                    raise InputError(
                        f"{original.model.label} gives NaN or infinity, so it cannot be the reference."
                    )
                self._outputs.append(spill.keep(values))
        text.note_shortfall(self._corpus)

    def evaluate(self, other: Pretrained) -> Run:
        """Run the model by its own config, or by the original's if it has none."""
        first = self._first
        tally = Tally(first.output, holds_logits=first.output == "logits")
        with builder_for(other.or_files_of(self._original), self._trusts) as builder:
            model = LanguageModel.of(builder, self._device)
            second = _Pass(model, self._windows, self._threads)
            for values, expected in zip(second, self._outputs, strict=True):
                tally.add(expected.numpy(), values)
        return Run(
            data=str(self._corpus),
            samples=sum(map(len, self._windows)),
            tokens=sum(window.numel() for window in self._windows),
            outputs=[tally.result()],
            missing=[],
            perplexity_a=first.perplexity.result(),
            perplexity_b=second.perplexity.result(),
            seconds_a=first.seconds,
            seconds_b=second.seconds,
        )


class _Pass:
    """Gives a model's output for each window in turn, as [rows, width]."""

    def __init__(self, model: LanguageModel, windows: Sequence[torch.Tensor], threads: int | None) -> None:
        self._model, self._windows, self._threads = model, windows, threads
        self.output = "logits"  # or the hidden states, for a model that has no head
        self.seconds, self.perplexity = 0.0, Perplexity()

    def __iter__(self) -> Iterator[Array]:
        with temporary_workspace() as workspace:
            runner = self._model.runner(self._windows, workspace)
            with self._running(), progress("Running", len(self._model.blocks)) as advance:
                last = runner.forward(lambda module: advance(module in self._model.blocks))
            with runner.weight_cache.active():
                for number, window in enumerate(self._windows):
                    with self._running():
                        outputs = runner.run(last, number).result
                    yield self._score(outputs, window)

    @contextmanager
    def _running(self) -> Iterator[None]:
        started, label = time.perf_counter(), self._model.weights.label
        failure = explained(f"{label} does not run on text alone", "Export it, and use --inputs.")
        with failure, quietly(), torch.no_grad(), using_threads(self._threads):
            yield
        self.seconds += time.perf_counter() - started

    def _score(self, outputs: Any, window: torch.Tensor) -> Array:
        self.output = "logits" if "logits" in outputs else next(iter(outputs))
        values = outputs[self.output]
        if self.output == "logits" and (targets := self._model.targets_of(window)) is not None:
            logits = values[:, : targets.shape[1]].flatten(0, 1)
            self.perplexity.add(logits.cpu().numpy(), targets.flatten().numpy())
        rows: Array = values.flatten(0, -2).cpu().numpy()
        return rows
