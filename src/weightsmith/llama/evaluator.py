"""Evaluating GGUF files in llama.cpp."""

import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from weightsmith.core.dtypes import Array
from weightsmith.core.errors import InputError
from weightsmith.core.machine import describe_machine
from weightsmith.core.notes import note
from weightsmith.core.progress import announced
from weightsmith.core.units import some_of
from weightsmith.evaluation.outputs import Run
from weightsmith.evaluation.passes import Pass, Reference
from weightsmith.formats.gguf.carried import conversion_of
from weightsmith.formats.model import Model
from weightsmith.llama.process import Llama, loaded
from weightsmith.sources.pretrained import Pretrained
from weightsmith.text.corpus import Corpus
from weightsmith.text.windows import evaluation_windows

if TYPE_CHECKING:
    from weightsmith.llama.runtime import Runtime


class LlamaEvaluator:
    """It needs the original's file only at first."""

    def __init__(self, original: Pretrained, text: Corpus, device: str | None, threads: int) -> None:
        self._device, self._threads, self._label = device, threads, original.label
        self._tokenizer = _tokenizer_in(original.model)
        with loaded(original.model, original.label, device, threads) as llama:
            used, self._windows = llama.call(_windows, text)
            self._kind = llama.call(_kind)
            self._reference = Reference(
                self._pass(llama), original.label, str(used), describe_machine(threads, device)
            )
        text.note_shortfall(used)
        if any(name.startswith("cls.") for name in original.model.checkpoint) and not self._kind[0]:
            note("The error is that of the tokens' vectors. The scores made from them were not measured.")

    def evaluate(self, other: Pretrained) -> Run:
        own = _tokenizer_in(other.model)
        with loaded(other.model, other.label, self._device, self._threads) as llama:
            if llama.call(_kind) != self._kind:
                raise InputError(
                    f"{other.label} and {self._label} differ in their vocabularies or in their kind of "
                    "output, so their outputs cannot be compared."
                )
            run = self._reference.against(self._pass(llama))
        if keys := [key for key in self._tokenizer | own if own.get(key) != self._tokenizer.get(key)]:
            note(
                f"{other.label} ran on the tokens of {self._label}, though they differ in {some_of(keys, 3)}."
            )
        return run

    def _pass(self, llama: Llama) -> Pass:
        return _Pass(llama, self._windows, "logits" if self._kind[0] else "embeddings")


class _Pass(Pass):
    """Scores the second half of each text, as llama-perplexity does, so that its figures hold beside ours."""

    def __init__(self, llama: Llama, windows: Sequence[Array], output: str) -> None:
        super().__init__(windows)
        self._llama, self.output = llama, output

    def __iter__(self) -> Iterator[Array]:
        texts = [text for window in self.windows for text in window]
        for text in announced("Running", texts, len(texts)):
            half = min(len(text) // 2, len(text) - 2)
            values, seconds = self._llama.call(_timed, text, half)
            self.seconds += seconds
            if self.output == "logits":
                self.perplexity.add(values := values[:-1], text[len(text) - len(values) :])
            yield values


def _tokenizer_in(model: Model) -> dict[str, bytes]:
    return {key: pair for key, pair in conversion_of(model).header.pairs().items() if "tokenizer." in key}


def _windows(runtime: "Runtime", text: Corpus) -> tuple[Corpus, list[Array]]:
    return evaluation_windows(text, runtime)


def _kind(runtime: "Runtime") -> tuple[bool, float]:
    return runtime.has_logits, runtime.tokenizer.size


def _timed(runtime: "Runtime", text: Array, first: int) -> tuple[Array, float]:
    started = time.perf_counter()
    return runtime.run(text, first), time.perf_counter() - started
