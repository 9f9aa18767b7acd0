"""How much each matrix matters. There are no gradients, so noise is added to its output instead.

A run for each matrix can afford only a short text. That roughly ranks those of one kind, but misjudges
whole kinds: attention matters more in a long text, and the embedding less. So each kind is then probed as
one, on long texts, and that sets its scale.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from weightsmith.core.dtypes import Array
from weightsmith.core.errors import InputError
from weightsmith.core.progress import announced
from weightsmith.evaluation.outputs import Tally
from weightsmith.formats.gguf.parts import kind_of
from weightsmith.text.sampler import LENGTH

if TYPE_CHECKING:
    from weightsmith.llama.ggml import Node
    from weightsmith.llama.runtime import Runtime

Use: TypeAlias = tuple[str, bool]  # a weight, and whether it is looked up in

_SHORT = 29  # tokens: a prime, so that no other axis of an output is taken for theirs
_SPARED = 3  # at the start of a short text, where one draw of noise would decide the result
_LONG_TEXTS = 2
# Noise, over an output's spread. It must show above the runtime's own rounding, but a loss that is too large
# no longer grows with the noise's power, and is measured again with less.
_LEVELS = (0.25, 0.06)
_MOST_LOSS = 0.1
_LOSS_OF_A_KIND = 0.02


def sensitivities(
    runtime: "Runtime", uses: Sequence[Use], row_powers: Mapping[str, Array], texts: Sequence[Array]
) -> list[float]:
    """Return for each use twice the loss that a unit of noise in a vector brings, or 0 if it has none."""
    varied = sorted(texts, key=lambda text: -len(np.unique(text[:LENGTH])))  # a model may repeat itself
    opening = runtime.tokenizer.frame[0]
    short = _Probe(runtime, np.array([*opening, *varied[0][-_SHORT:][len(opening) :]]), _SPARED)
    found, kinds, rng = {}, defaultdict(list), np.random.default_rng(0)
    for use in announced("Probing", uses, len(uses)):
        for level in _LEVELS:
            noise = _Noise(rng, row_powers[use[0]], level, spared=_SPARED)
            if (loss := short.loss({use: noise})) < _MOST_LOSS:
                break
        found[use] = 2 * loss / noise.power if noise.power else 0
        if found[use]:
            kinds[_kind(use)].append(use)

    long = [_Probe(runtime, text[:LENGTH], len(text[:LENGTH]) // 4) for text in varied[:_LONG_TEXTS]]
    for kind in announced("Probing at length", kinds.values(), len(kinds)):
        share = 2 * _LOSS_OF_A_KIND / len(kind)
        noises = {use: _Noise(rng, row_powers[use[0]], _LEVELS[0], share / found[use]) for use in kind}
        loss = float(np.mean([each.loss(noises) for each in long]))
        expected = sum(found[use] * noise.power for use, noise in noises.items()) / 2
        if loss and expected:
            found |= {use: found[use] * loss / expected for use in kind}
    return list(found.values())


def probed_tokens(uses: Sequence[Use]) -> int:
    return _SHORT * len(uses) + _LONG_TEXTS * LENGTH * (1 + len(set(map(_kind, uses))))


def _kind(use: Use) -> Use:
    return kind_of(use[0]), use[1]


class _Probe:
    def __init__(self, runtime: "Runtime", text: Array, first: int) -> None:
        self._runtime, self._text, self._first = runtime, text, min(first, len(text) - 1)
        self._clean = runtime.run(text, self._first)
        if not np.isfinite(self._clean).all():
            raise InputError(
                f"{runtime.label} gives NaN or infinity in llama.cpp, so it cannot be calibrated."
            )

    def loss(self, noises: Mapping[Use, "_Noise"]) -> float:
        """Return the KL divergence, or for an embedder the squared relative error."""
        with self._runtime.hooked(lambda node: noises.get((node.weight, node.is_lookup))):
            outputs = self._runtime.run(self._text, self._first)
        (tally := Tally("", holds_logits=self._runtime.has_logits)).add(self._clean, outputs)
        found = tally.result()
        if found.relative_error is None:  # the noise made it overflow
            return 1
        return found.relative_error**2 if found.kl is None else found.kl


class _Noise:
    """Rounding's errors follow the size of a row's weights, and so does this."""

    def __init__(
        self,
        rng: np.random.Generator,
        row_power: Array,
        level: float,
        most_power: float = np.inf,
        spared: int = 0,
    ) -> None:
        self._gains = np.sqrt(row_power / (row_power.mean() or 1))
        self._level, self._most_power, self._spared = level, most_power, spared
        self._rng = rng
        self._squares, self._vectors = 0.0, 0

    @property
    def power(self) -> float:
        """The mean squared length of what has been added to a vector."""
        return self._squares / (self._vectors or 1)

    def __call__(self, node: "Node") -> None:
        output = node.output().astype(np.float32)
        some = output.reshape(-1, output.shape[3])[-_SHORT:]
        variance = float(np.median(np.square(some - np.median(some, axis=0)).mean(axis=1)))
        noise = self._rng.standard_normal(output.shape, np.float32)
        noise *= min(self._level**2 * variance, self._most_power / output.shape[3]) ** 0.5
        if node.is_lookup:
            noise[..., 0, :] = 0  # in use, a text starts with few of the rows
        else:
            gains = self._gains.reshape(-1, output.shape[3])  # llama.cpp may load a matrix as a stack
            noise *= gains[node.matrices(len(gains))]
        if self._spared and _SHORT in output.shape[:3]:
            np.moveaxis(noise, output.shape.index(_SHORT), 0)[: self._spared] = 0
        squares = np.vecdot(noise, noise)
        self._squares += float(squares.sum(dtype=np.float64))
        self._vectors += int(np.count_nonzero(squares))
        if node.is_lookup:  # the power counts as that of a typical row, as the estimate of loss takes it
            noise *= self._gains.reshape(-1)[node.rows()][..., None]
        node.replace_output(output + noise)
