"""Comparing passes over the same windows of text, in any engine."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

import numpy as np

from weightsmith.core.dtypes import Array
from weightsmith.core.errors import InputError
from weightsmith.core.tensor import Tensor
from weightsmith.evaluation.outputs import Perplexity, Run, Tally
from weightsmith.storage.spill import Spill


class Pass(ABC):
    """One model on some windows. Its facts are known once it has been iterated."""

    def __init__(self, windows: Sequence[Array]) -> None:
        self.windows = windows
        self.output = "logits"  # or the hidden states, for a model that has no head
        self.seconds, self.perplexity = 0.0, Perplexity()

    @abstractmethod
    def __iter__(self) -> Iterator[Array]:
        """Yield the model's output a part at a time, as [rows, width]."""


class Reference:
    """Keeps the original's outputs on disk."""

    def __init__(self, first: Pass, label: str, data: str, machine: str) -> None:
        self._first, self._data, self._machine, spill = first, data, machine, Spill()
        self._outputs: list[Tensor] = []
        for values in first:
            if not np.isfinite(values).all():
                raise InputError(f"{label} gives NaN or infinity, so it cannot be the reference.")
            self._outputs.append(spill.keep(values))

    def against(self, second: Pass) -> Run:
        first = self._first
        tally = Tally(first.output, holds_logits=first.output == "logits")
        for values, expected in zip(second, self._outputs, strict=True):
            tally.add(expected.numpy(), values)
        return Run(
            data=self._data,
            samples=sum(map(len, first.windows)),
            tokens=sum(window.size for window in first.windows),
            outputs=[tally.result()],
            missing=[],
            perplexity_a=first.perplexity.result(),
            perplexity_b=second.perplexity.result(),
            seconds_a=first.seconds,
            seconds_b=second.seconds,
            shapes={"input_ids": list(first.windows[0].shape)},
            machine=self._machine,
        )
