"""Merging an adapter into its base. Nothing is read until the merged tensors are."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import numpy as np

from weightsmith.core.casts import cast
from weightsmith.core.checkpoint import Checkpoint
from weightsmith.core.dtypes import DTYPES, Array, DType, as_float32, bits_of, is_float
from weightsmith.core.errors import InputError
from weightsmith.core.notes import note
from weightsmith.core.tensor import RowTensor, Tensor, rows_of
from weightsmith.core.units import some_of
from weightsmith.formats.adapters.modules import TOKENS, Names, TensorChange, changes_in
from weightsmith.formats.adapters.settings import AdapterConfig
from weightsmith.formats.adapters.ties import tie_in
from weightsmith.formats.adapters.update import Update, UpdatedTensor
from weightsmith.formats.configs import stores_inputs_first, text_setting

_BLOCK = re.compile(r"(?<=\.)\d+(?=\.)")
_RECALLED = 4  # pairs of factors: one for each tensor that a thread is reading


@dataclass(frozen=True)
class Merged:
    checkpoint: Checkpoint
    updated: list[UpdatedTensor]
    replaced: list[str]
    config: dict[str, Any]  # the settings of the base that must change


def merge(
    base: Checkpoint,
    config: Mapping[str, Any],
    adapter: Checkpoint,
    settings: AdapterConfig,
    dtype_for: Callable[[str, Tensor], DType],
) -> Merged:
    """Return the base with the adapter applied. `dtype_for` gives the dtype of each float that changes."""
    settings.require_plain()
    tie, tensors, aliases = tie_in(base, config), dict(base), dict(base.aliases)
    changes = _by_base_names(adapter, settings, Names([*base, *([tie.head] if tie else [])]))
    _require_every_block(changes, base, config, settings)
    altered: dict[str, Any] = {}
    if tie and tie.is_broken_by(changes, settings):
        tensors[tie.head], altered["tie_word_embeddings"] = tensors[tie.embedding], False
        aliases = {alias: first for alias, first in aliases.items() if tie.head not in (alias, first)}
        note(f"The adapter treats the embedding and the head apart, so {tie.head!r} is no longer tied.")
    elif tie and tie.head in base and changes.keys() & {tie.embedding, tie.head}:
        aliases = {alias: first for alias, first in aliases.items() if alias != tie.embedding}
        aliases[tie.head] = tie.embedding
    changes = tie.applied(changes, settings) if tie else changes
    if new := [name for name in changes if name not in tensors]:
        note(f"The base lacks {some_of(new, 3)}. Load the result with the class that was trained.")

    merger, done = _Merger(settings, config, dtype_for), dict[str, Tensor]()
    for name, change in changes.items():
        first = aliases.get(name, name)
        if first in done and (change.parts or isinstance(done[first], UpdatedTensor)):
            raise InputError(
                f"{settings.label} changes both {first!r} and {name!r}, which are tied. Merge it with PEFT."
            )
        done[first] = merger.merged(first, tensors.get(first), change)
        if (
            first in base
            and done[first].shape != base[first].shape
            and base[first].shape[0] == text_setting(config, "vocab_size")
        ):
            altered["vocab_size"] = done[first].shape[0]
    tensors |= done
    tensors |= {alias: tensors[first] for alias, first in aliases.items()}
    updated = [tensor for tensor in done.values() if isinstance(tensor, UpdatedTensor)]
    replaced = [name for name, tensor in done.items() if not isinstance(tensor, UpdatedTensor)]
    return Merged(Checkpoint(tensors, base.metadata, aliases), updated, replaced, altered)


def _by_base_names(adapter: Checkpoint, settings: AdapterConfig, names: Names) -> dict[str, TensorChange]:
    changes = {}
    for name, change in changes_in(adapter, settings.label).items():
        found = names.find(name)
        if found is None and (change.parts or not settings.is_saved_whole(name)):
            raise _misfit(settings, f"changes {name!r}, which the base lacks")
        changes[found or name] = change
    if not changes:
        raise InputError(f"The adapter of {settings.label} has no tensors. Save it again.")
    return changes


def _require_every_block(
    changes: Mapping[str, TensorChange], base: Checkpoint, config: Mapping[str, Any], settings: AdapterConfig
) -> None:
    """Refuse an adapter for a shallower model of the same width, though all its tensors fit."""
    targets = settings.fields.get("target_modules")
    depth = text_setting(config, "num_hidden_layers", "n_layer")
    is_narrowed = any(
        settings.fields.get(key) not in (None, []) for key in ("layers_to_transform", "exclude_modules")
    )
    if (
        is_narrowed
        or not isinstance(depth, int)
        or not isinstance(targets, list)
        or _BLOCK.search(f".{'.'.join(map(str, targets))}.")
    ):
        return
    for name in (name for name, change in changes.items() if "lora_A" in change.parts):
        if (last := _BLOCK.sub(str(depth - 1), name, count=1)) in base and last not in changes:
            raise _misfit(settings, f"has nothing for {last!r}")


def _misfit(settings: AdapterConfig, what: str) -> InputError:
    trained_on = settings.facts.base or "another model"
    return InputError(
        f"The adapter of {settings.label} {what}. It was trained on {trained_on}: give that as the base."
    )


class _Merger:
    def __init__(
        self, settings: AdapterConfig, config: Mapping[str, Any], dtype_for: Callable[[str, Tensor], DType]
    ) -> None:
        self._settings, self._config, self._dtype_for = settings, config, dtype_for
        self._recall = lru_cache(_RECALLED)(lambda make: make())

    def merged(self, name: str, own: Tensor | None, change: TensorChange) -> Tensor:
        """Return a tensor with its change applied. `own` is the base's, if it has one."""
        tensor, parts = change.whole or own, dict(change.parts)
        assert tensor
        # The first axis may differ, since a vocabulary may have grown.
        if own and (own.ndim != tensor.ndim or own.shape[1:] != tensor.shape[1:]):
            raise _misfit(
                self._settings, f"has {name!r} as {list(tensor.shape)}, and the base as {list(own.shape)}"
            )
        if parts and (not is_float(tensor.dtype) or bits_of(tensor.dtype) < 16):
            raise InputError(f"{name!r} is quantised, so nothing can be added to it. Add --dequantize.")
        if not is_float(tensor.dtype):
            return tensor
        dtype = self._dtype_for(name, own or tensor)
        if rows := parts.pop(TOKENS, None):
            places = self._settings.rows_trained(change.module)
            if rows.shape != (len(places), *tensor.shape[1:]) or not all(
                0 <= n < tensor.shape[0] for n in places
            ):
                raise _misfit(self._settings, f"has rows that {name!r} has no place for")
            tensor = _WithRows(tensor, places, rows)
        if not parts:
            return cast(name, tensor, dtype)
        return UpdatedTensor(name, tensor, self._update(name, tensor.shape, change.module, parts), dtype)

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
            raise InputError(
                f"The tensors for {module!r} are not those that {self._settings.label} describes. Save the "
                "adapter again."
            )
        rank, product = a.shape[0], (b.shape[0], *a.shape[1:])
        is_turned = is_table or self._is_turned(name, shape, product)
        if (
            shape != (product[::-1] if is_turned else product)
            or b.size != b.shape[0] * rank
            or (lengths and lengths.size != b.shape[0])
        ):
            raise _misfit(
                self._settings, f"is for a {name!r} of {list(product)}, and the base has {list(shape)}"
            )
        scale = self._settings.scale_of(module, rank)

        def factors() -> tuple[Array, Array]:
            left = as_float32(b.numpy()).reshape(-1, rank) * np.float32(scale)
            right = as_float32(a.numpy()).reshape(rank, -1)
            return (right.T.copy(), left.T.copy()) if is_turned else (left, right)

        return Update(partial(self._recall, factors), lengths, "columns" if is_turned else "rows")

    def _is_turned(self, name: str, shape: tuple[int, ...], product: tuple[int, ...]) -> bool:
        """Return whether a weight is [inputs, outputs]. Shapes outrank PEFT's flag, which is one layer's."""
        if len(shape) != 2 or shape[0] != shape[1]:
            return len(shape) == 2 and shape != product
        return bool(self._settings.fields.get("fan_in_fan_out")) or stores_inputs_first(self._config, name)


class _WithRows(RowTensor):
    """A table with some of its rows replaced."""

    def __init__(self, table: Tensor, places: list[int], rows: Tensor) -> None:
        super().__init__(DTYPES["float64" if table.dtype == np.float64 else "float32"], table.shape)
        self._table, self._places, self._rows = table, np.array(places), rows

    def rows(self, first: int, last: int) -> Array:
        values = rows_of(self._table, first, last).astype(self.dtype)
        for index in np.flatnonzero((first <= self._places) & (self._places < last)).tolist():
            values[self._places[index] - first] = rows_of(self._rows, index, index + 1)
        return values
