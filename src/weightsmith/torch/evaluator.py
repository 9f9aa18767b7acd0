"""Evaluating a transformers model on text."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from weightsmith.core.dtypes import Array
from weightsmith.core.machine import describe_machine
from weightsmith.core.parallel import core_count
from weightsmith.core.progress import progress
from weightsmith.evaluation.outputs import Run
from weightsmith.evaluation.passes import Pass, Reference
from weightsmith.sources.derived import fp8_inputs
from weightsmith.sources.pretrained import Pretrained
from weightsmith.storage.workspace import temporary_workspace
from weightsmith.text.corpus import Corpus
from weightsmith.text.windows import evaluation_windows
from weightsmith.torch.activations import Fp8Inputs
from weightsmith.torch.errors import explained, quietly
from weightsmith.torch.language import LanguageModel, device_named
from weightsmith.torch.live import using_threads
from weightsmith.torch.pretrained import builder_for
from weightsmith.torch.writers import ModuleWriter


class TextEvaluator:
    """Each model runs one block at a time."""

    def __init__(
        self, original: Pretrained, text: Corpus, trusts_code: bool, device: str | None, threads: int | None
    ) -> None:
        self._original, self._trusts = original, trusts_code
        self._device, self._threads = device_named(device), threads
        with builder_for(original, trusts_code) as builder:
            model = LanguageModel.of(builder, self._device)
            with using_threads(threads):
                used, self._windows = evaluation_windows(text, ModuleWriter(model, builder.tokenizer()))
            first, machine = (
                _Pass(model, self._windows, threads),
                describe_machine(core_count(threads), device),
            )
            self._reference = Reference(first, original.model.label, str(used), machine)
        text.note_shortfall(used)

    def evaluate(self, other: Pretrained) -> Run:
        """Run the model by its own config, or by the original's if it has none."""
        with builder_for(other.or_files_of(self._original), self._trusts) as builder:
            model = LanguageModel.of(builder, self._device)
            return self._reference.against(_Pass(model, self._windows, self._threads))


class _Pass(Pass):
    def __init__(self, model: LanguageModel, windows: Sequence[Array], threads: int | None) -> None:
        super().__init__(windows)
        self._model, self._windows, self._threads = model, list(map(torch.from_numpy, windows)), threads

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
        rounded = fp8_inputs(self._model.weights)
        inputs = Fp8Inputs(rounded) if rounded else nullcontext()
        with failure, quietly(), torch.no_grad(), using_threads(self._threads), inputs:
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
