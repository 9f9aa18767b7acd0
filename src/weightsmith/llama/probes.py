"""How much each matrix matters. There are no gradients, so noise is added to each output in turn."""

from typing import TYPE_CHECKING

import numpy as np

from weightsmith.core.dtypes import Array
from weightsmith.core.errors import InputError
from weightsmith.evaluation.outputs import Tally

if TYPE_CHECKING:
    from weightsmith.llama.ggml import Node
    from weightsmith.llama.runtime import Hook, Runtime

TOKENS = 37  # a prime, so that no other axis of an output is taken for that of the tokens
# Noise, over an output's spread. It must show above the runtime's own rounding, but a loss that is too large
# no longer grows with the noise's power, and is measured again with less.
_LEVELS = (0.25, 0.06)
_MOST_LOSS = 0.1


class Prober:
    def __init__(self, runtime: "Runtime", tokens: Array) -> None:
        self._runtime, self._tokens, self._clean = runtime, tokens, runtime.run(tokens)
        if not np.isfinite(self._clean).all():
            raise InputError(
                f"{runtime.label} gives NaN or infinity in llama.cpp. Convert it to BF16 or F32."
            )

    def sensitivity(self, name: str, row_power: Array | None) -> float | None:
        """Return twice the loss for a unit of noise in a product, or with no `row_power`, in a lookup.

        Rounding's errors follow the size of a row's weights, and so does the noise.
        """
        for level in _LEVELS:
            noise = _Noise(level, len(self._tokens), row_power)
            with self._runtime.hooked(noise.hook_for(name)):
                loss = self._loss(self._runtime.run(self._tokens))
            if loss < _MOST_LOSS:
                break
        return 2 * min(loss, 1e3) * noise.vectors / noise.power if noise.power and loss else None

    def _loss(self, outputs: Array) -> float:
        tally = Tally("", holds_logits=self._runtime.has_logits)
        tally.add(self._clean[1:], outputs[1:])
        found = tally.result()
        if found.relative_error is None:
            return np.inf
        return found.relative_error**2 if found.kl is None else found.kl


class _Noise:
    def __init__(self, level: float, tokens: int, row_power: Array | None) -> None:
        self._level, self._tokens, self._row_power = level, tokens, row_power
        self._rng = np.random.default_rng(0)
        self.power, self.vectors = 0.0, 0  # in all that was added

    def hook_for(self, name: str) -> "Hook":
        is_lookup = self._row_power is None
        return lambda node: self._add if (node.weight, node.is_lookup) == (name, is_lookup) else None

    def _add(self, node: "Node") -> None:
        output = node.output().astype(np.float32)
        vectors = output.reshape(-1, output.shape[-1])
        spread = np.sqrt(np.median(np.square(vectors - np.median(vectors, axis=0)).mean(axis=1)))
        noise = self._rng.standard_normal(output.shape, np.float32) * (self._level * spread)
        if (power := self._row_power) is not None:
            gains, experts = np.sqrt(power / (power.mean() or 1)), node.experts()
            heads = np.arange(output.shape[1]) * len(gains) // output.shape[1]
            noise *= gains[heads[:, None] if experts is None else experts]
        # The first token is spared. Attention rests on it, so that one draw would decide the result.
        if self._tokens in output.shape[:3]:
            np.moveaxis(noise, output.shape.index(self._tokens), 0)[0] = 0
        self.power += float(np.square(noise, dtype=np.float64).sum())
        self.vectors += int(noise.any(axis=3).sum())
        node.replace_output(output + noise)
