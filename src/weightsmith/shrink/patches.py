"""The vectors that a convolution's weights multiply."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from weightsmith.core.dtypes import Array


@dataclass(frozen=True)
class ConvWindow:
    """How a kernel moves over an input. Each tuple has an entry for each spatial axis."""

    kernel: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    groups: int

    @property
    def spans(self) -> tuple[int, ...]:
        return tuple((size - 1) * gap + 1 for size, gap in zip(self.kernel, self.dilations, strict=True))

    def patches(self, padded: Array, rng: np.random.Generator) -> Array:
        """Return [groups, count, inputs] from [batch, channels, ...], with inputs in a weight's row order.

        Neighbouring patches say much the same, so a large image gives a random sample of them.
        """
        windows = sliding_window_view(padded, self.spans, tuple(range(2, padded.ndim)))  # type: ignore[call-overload,unused-ignore]
        steps = (1, 1, *self.strides, *self.dilations)
        windows = windows[tuple(slice(None, None, step) for step in steps)]
        windows = np.moveaxis(windows, 1, padded.ndim - 1)  # [batch, *places, channels, *kernel]
        places = windows.shape[: padded.ndim - 1]
        total, wanted = math.prod(places), _MOST_PER_SAMPLE * len(padded)
        chosen = np.arange(total) if total <= wanted else np.sort(rng.choice(total, wanted, replace=False))
        inputs = padded.shape[1] // self.groups * math.prod(self.kernel)
        vectors: Array = windows[np.unravel_index(chosen, places)].reshape(len(chosen), self.groups, inputs)
        return vectors.transpose(1, 0, 2)


_MOST_PER_SAMPLE = 256
