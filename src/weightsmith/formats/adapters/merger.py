"""Applying an adapter's change to one tensor of its base."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import numpy as np

from weightsmith.core.casts import cast
from weightsmith.core.dtypes import DTYPES, Array, DType, as_float32, bits_of, is_float
from weightsmith.core.errors import InputError
from weightsmith.core.joined import JoinedTensor
from weightsmith.core.strided import contiguous_view
from weightsmith.core.tensor import RowTensor, Tensor, rows_of
from weightsmith.formats.adapters.modules import TOKENS, TensorChange
from weightsmith.formats.adapters.settings import AdapterConfig
from weightsmith.formats.adapters.update import Update, UpdatedTensor
from weightsmith.formats.configs import stores_inputs_first

_RECALLED = 4  # pairs of factors: one for each tensor that a thread is reading


class Merger:
    def __init__(
        self, settings: AdapterConfig, config: Mapping[str, Any], dtype_for: Callable[[str, Tensor], DType]
    ) -> None:
        self._settings, self._config, self._dtype_for = settings, config, dtype_for
        self._recall = lru_cache(_RECALLED)(lambda make: make())
        self.updated: list[UpdatedTensor] = []

    def merged(self, name: str, own: Tensor | None, change: TensorChange) -> Tensor:
        """Return a tensor with its change applied. `own` is the base's, if it has one."""
        tensor, parts = change.whole or own, dict(change.parts)
        assert tensor
        # The first axis may differ, since a vocabulary may have grown.
        if own and (own.ndim != tensor.ndim or own.shape[1:] != tensor.shape[1:]):
            raise self._settings.misfit(
                f"has {name!r} as {list(tensor.shape)}, and the base as {list(own.shape)}"
            )
        if parts:
            _require_floats(name, tensor)
        if not is_float(tensor.dtype):
            return tensor
        dtype = self._dtype_for(name, own or tensor)
        if rows := parts.pop(TOKENS, None):
            new = sorted(place for place in change.rows if not 0 <= place < tensor.shape[0])
            follow = list(range(tensor.shape[0], tensor.shape[0] + len(new)))
            if rows.shape != (len(change.rows), *tensor.shape[1:]) or new != follow:
                raise self._settings.misfit(f"has rows that {name!r} has no place for")
            tensor = _WithRows(tensor, change.rows, rows)
        if not parts:
            return cast(name, tensor, dtype)
        return self._updated(name, tensor, self._update(name, tensor.shape, change.module, parts), dtype)

    def with_experts(self, name: str, own: Tensor, updates: list[Update]) -> Tensor:
        """Return one expert's matrix, or a stack of them, with an update added to each."""
        _require_floats(name, own)
        dtype, shape = self._dtype_for(name, own), own.shape[-2:]
        if own.ndim == 2:
            return self._updated(name, own, updates[0], dtype)
        matrices = [
            self._updated(f"{name}[{n}]", contiguous_view(own, shape, n * shape[0] * shape[1]), update, dtype)
            for n, update in enumerate(updates)
        ]
        return contiguous_view(JoinedTensor(matrices, 0), own.shape)

    def _updated(self, name: str, tensor: Tensor, update: Update, dtype: DType) -> Tensor:
        recalled = replace(update, factors=partial(self._recall, update.factors))
        self.updated.append(updated := UpdatedTensor(name, tensor, recalled, dtype))
        return updated

    def _update(self, name: str, shape: tuple[int, ...], module: str, parts: dict[str, Tensor]) -> Update:
        if name.endswith(".bias") and parts.keys() == {"lora_B"} and parts["lora_B"].shape == shape:
            scale = self._settings.scale_of(module)
            return Update(
                lambda: (as_float32(parts["lora_B"].numpy())[:, None], np.full((1, 1), scale, np.float32))
            )
        is_table = "lora_embedding_A" in parts
        a, b = (parts.get(f"lora_{'embedding_' * is_table}{letter}") for letter in "AB")
        lengths = parts.get("lora_magnitude_vector")
        if (
            not a
            or not b
            or min(a.ndim, b.ndim) < 2
            or len(parts) != 2 + bool(self._settings.fields.get("use_dora"))
        ):
            raise self._settings.undescribed(module)
        rank, product = a.shape[0], (b.shape[0], *a.shape[1:])
        is_turned = is_table or self._is_turned(name, shape, product)
        if (
            shape != (product[::-1] if is_turned else product)
            or b.size != b.shape[0] * rank
            or (lengths and lengths.size != b.shape[0])
        ):
            raise self._settings.misfit(
                f"is for a {name!r} of {list(product)}, and the base has {list(shape)}"
            )
        scale = self._settings.scale_of(module, rank)

        def factors() -> tuple[Array, Array]:
            left = as_float32(b.numpy()).reshape(-1, rank) * np.float32(scale)
            right = as_float32(a.numpy()).reshape(rank, -1)
            return (right.T.copy(), left.T.copy()) if is_turned else (left, right)

        return Update(factors, lengths, "columns" if is_turned else "rows")

    def _is_turned(self, name: str, shape: tuple[int, ...], product: tuple[int, ...]) -> bool:
        """Return whether a weight is [inputs, outputs]. Shapes outrank PEFT's flag, which is one layer's."""
        if len(shape) != 2 or shape[0] != shape[1]:
            return len(shape) == 2 and shape != product
        return bool(self._settings.fields.get("fan_in_fan_out")) or stores_inputs_first(self._config, name)


def _require_floats(name: str, tensor: Tensor) -> None:
    if not is_float(tensor.dtype) or bits_of(tensor.dtype) < 16:
        raise InputError(f"{name!r} is quantised, so nothing can be added to it. Add --dequantize.")


class _WithRows(RowTensor):
    """A table with some of its rows replaced, or added at its end."""

    def __init__(self, table: Tensor, places: list[int], rows: Tensor) -> None:
        shape = max(table.shape[0], max(places, default=0) + 1), *table.shape[1:]
        super().__init__(DTYPES["float64" if table.dtype == np.float64 else "float32"], shape)
        self._table, self._places, self._rows = table, np.array(places), rows

    def rows(self, first: int, last: int) -> Array:
        values = np.empty((last - first, self.size // self.shape[0]), self.dtype)
        stored = rows_of(self._table, *(min(row, self._table.shape[0]) for row in (first, last)))
        values[: len(stored)] = stored
        for index in np.flatnonzero((first <= self._places) & (self._places < last)).tolist():
            values[self._places[index] - first] = rows_of(self._rows, index, index + 1)
        return values
