"""Rounding a model's matrices as it runs, each refitted to make up for the errors of those before it.

Every text runs twice in one batch. The first copy meets the original's weights. In its twin, each product is
replaced by that of the rounded matrix, so the two drift apart as the quantised model will. Where a product is
added to a residual, it is the sum that is refitted, and so it also makes up for the residual's drift.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from weightsmith.core.dtypes import Array
from weightsmith.core.errors import InputError
from weightsmith.core.progress import progress
from weightsmith.llama.process import ask
from weightsmith.quant.drift import Correction, Regression
from weightsmith.quant.schemes.scheme import Quantized
from weightsmith.text.corpus import Corpus
from weightsmith.text.sampler import LENGTH
from weightsmith.text.windows import REFITTED_TOKENS, calibration_mix

if TYPE_CHECKING:
    from weightsmith.llama.ggml import Node
    from weightsmith.llama.runtime import Runtime

Use: TypeAlias = tuple[str, bool, bool]  # a weight, whether it is looked up in, and whether this is its sum

_MOST_TEXTS = 128  # llama.cpp runs 256 at once at most
_SEED = 2  # calibration's samples have 0, and evaluation's 1
_SURVEYED = np.arange(14).reshape(2, 7)


def refit_texts(runtime: "Runtime", corpus: Corpus) -> tuple[Corpus, Array]:
    """Return what is really run, and texts of one length that each start as the model expects."""
    if not runtime.can_write:
        raise InputError(f"Only a causal language model can be refitted, and {runtime.label} is none.")
    mix, opening = calibration_mix(corpus, runtime, REFITTED_TOKENS), runtime.tokenizer.frame[0]
    whole = [text for window in mix.windows(runtime, _SEED) for text in window]
    length = min(LENGTH, max(map(len, whole)))
    starts = [(text, at) for text in whole for at in range(0, len(text) - length + 1, length)][:_MOST_TEXTS]
    texts = np.array([text[at : at + length] for text, at in starts])
    texts[[at > 0 for _, at in starts], : len(opening)] = opening
    return mix.corpus, texts


def refit(runtime: "Runtime", texts: Array, names: Collection[str]) -> None:
    """Ask for each of these weights that runs to be rounded, with a correction if it is one plain matrix."""
    twins = _survey(runtime, names)
    with (
        progress("Refitting", len({weight for weight, _, _ in twins})) as advance,
        runtime.hooked(_Pass(twins, texts.size, advance).hook, with_sums=True),
    ):
        runtime.run_together(np.concatenate([texts, texts]))


@dataclass(frozen=True)
class _Twins:
    """Where the two copies lie in a node's arrays."""

    axis: int
    values_per_token: float

    def split(self, values: Array) -> list[Array]:
        return np.split(values, 2, self.axis)


def _use(node: "Node") -> Use:
    return node.weight, node.is_lookup, node.gain is not None


def _survey(runtime: "Runtime", names: Collection[str]) -> dict[Use, _Twins]:
    """Find the twins as the halves of an axis that are equal while nothing is rounded."""
    found: dict[Use, _Twins] = {}
    met: list[str] = []

    def look(node: "Node") -> None:
        if node.gain is not None and met[-1:] != [node.weight]:  # a matrix between them may need the product
            return
        met.append(node.weight)
        output = node.output()
        for axis in (axis for axis in range(3) if output.shape[axis] % 2 == 0):
            first, second = (twins := _Twins(axis, output.size / _SURVEYED.size)).split(output)
            if np.abs(first - second).max() < np.abs(first).max() / 100:
                found.setdefault(_use(node), twins)

    with runtime.hooked(lambda node: look if node.weight in names else None, with_sums=True):
        runtime.run_together(np.concatenate([_SURVEYED, _SURVEYED]))
    return found


class _Pass:
    def __init__(self, twins: dict[Use, _Twins], tokens: int, advance: Callable[[int], None]) -> None:
        self._twins, self._tokens, self._advance = twins, tokens, advance
        self._waiting: dict[str, tuple[Array, Array]] = {}  # for its sum: a product's inputs and outputs
        self._done: set[str] = set()
        self._last: tuple[Array, Regression] | None = None

    def hook(self, node: "Node") -> Callable[["Node"], None] | None:
        return partial(self._visit, twins) if (twins := self._twins.get(_use(node))) else None

    def _visit(self, twins: _Twins, node: "Node") -> None:
        output = node.output()
        if output.size != twins.values_per_token * self._tokens:  # the last layers see only the last tokens
            return
        original, twin = twins.split(output)
        if node.is_lookup:
            (table,) = self._rounded(node.weight)
            twin[:] = table.of_outputs(twins.split(node.rows())[1].ravel()).values().reshape(twin.shape)
        elif node.gain is not None:
            if node.weight in self._waiting:
                inputs, product = self._waiting.pop(node.weight)
                fitted = self._fitted(node.weight, inputs, (original - twin) / node.gain)
                twin += node.gain * (fitted - product.reshape(twin.shape))
        elif node.is_stack:
            self._multiply_stack(twins, node, twin)
        elif (node.weight, False, True) in self._twins:
            self._waiting[node.weight] = twins.split(node.inputs())[1].copy(), twin
        else:
            twin[:] = self._fitted(node.weight, twins.split(node.inputs())[1], original - twin)
        node.replace_output(output)

    def _fitted(self, weight: str, inputs: Array, drift: Array) -> Array:
        """Have a matrix refitted and rounded, and return its outputs in the shape of the drift."""
        inputs = inputs.reshape(-1, inputs.shape[3])
        correction = None
        if weight not in self._done:
            correction = self._regression(inputs).correction(drift.reshape(len(inputs), -1))
        outputs: Array = inputs @ self._rounded(weight, correction)[0].values()[0].T
        return outputs.reshape(drift.shape)

    def _regression(self, inputs: Array) -> Regression:
        if self._last is None or not np.array_equal(self._last[0], inputs):
            self._last = None  # to free it first
            self._last = inputs, Regression(inputs)
        return self._last[1]

    def _multiply_stack(self, twins: _Twins, node: "Node", twin: Array) -> None:
        """An expert sees too few vectors to be refitted, but later layers make up for its errors."""
        matrices, inputs = self._rounded(node.weight), twins.split(node.inputs())[1]
        if len(matrices) == 1:  # llama.cpp may load a matrix as a stack
            return
        met = twins.split(node.matrices(len(matrices)))[1]
        inputs = np.broadcast_to(inputs, (*met.shape, inputs.shape[3]))
        for number, matrix in enumerate(matrices):
            twin[met == number] = inputs[met == number] @ matrix.values()[0].T

    def _rounded(self, weight: str, correction: Correction | None = None) -> list[Quantized]:
        matrices: list[Quantized] = ask(weight, correction)
        self._advance(int(weight not in self._done))
        self._done.add(weight)
        return matrices
