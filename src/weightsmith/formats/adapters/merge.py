"""Merging an adapter into its base. Nothing is read until the merged tensors are."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from weightsmith.core.checkpoint import Checkpoint
from weightsmith.core.dtypes import DType
from weightsmith.core.errors import InputError
from weightsmith.core.notes import note
from weightsmith.core.tensor import Tensor, same_values
from weightsmith.core.units import some_of
from weightsmith.formats.adapters.experts import Stack, expert_updates, stacks_of
from weightsmith.formats.adapters.heads import head_settings, is_language_head, require_pooler
from weightsmith.formats.adapters.merger import Merger
from weightsmith.formats.adapters.modules import TensorChange, changes_in
from weightsmith.formats.adapters.names import Names
from weightsmith.formats.adapters.settings import AdapterConfig
from weightsmith.formats.adapters.ties import Tie, tie_in
from weightsmith.formats.adapters.update import UpdatedTensor
from weightsmith.formats.adapters.vocabulary import resized_buffers, resized_vocabulary
from weightsmith.formats.configs import text_setting

_BLOCK = re.compile(r"(?<=\.)\d+(?=\.)")
_IN_BLOCK = re.compile(r"\b(layers?|h|blocks?)\.\d+\.")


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
    found = changes_in(adapter, settings)
    tie = tie_in(base, config, settings, [name for name, _ in found])
    changes, stacked = _by_base_names(found, base, tie, settings)
    _require_every_block(changes, base, config, settings)
    altered = head_settings(
        {name: each.whole for name, each in changes.items() if each.whole}, config, settings
    )
    if "architectures" in altered:
        require_pooler([*base, *changes], {**config, **altered}, settings)
        base = _without_language_head(base)
    else:
        base, changes, is_tied = tie.settled(base, changes, settings) if tie else (base, changes, True)
        altered |= {} if is_tied else {"tie_word_embeddings": False}
        if new := [name for name in changes if name not in base]:
            note(f"The base lacks {some_of(new, 3)}. Load the result with the class that was trained.")

    merger, done = Merger(settings, config, dtype_for), dict[str, Tensor]()
    for name, change in changes.items():
        first = base.aliases.get(name, name)
        merged = merger.merged(first, base.get(first), change)
        if not same_values(done.setdefault(first, merged), merged):
            raise InputError(
                f"{settings.label} changes both {first!r} and {name!r}, which are tied. Merge it with PEFT."
            )
    replaced = [name for name, tensor in done.items() if not isinstance(tensor, UpdatedTensor)]
    for name, updates in expert_updates(stacked, settings).items():
        done[name] = merger.with_experts(name, base[name], updates)
    tensors = {**base, **done}
    tensors |= {alias: tensors[first] for alias, first in base.aliases.items()}
    if size := resized_vocabulary(base, tensors, text_setting(config, "vocab_size"), settings):
        altered["vocab_size"] = size
        tensors |= resized_buffers(tensors, size)
    return Merged(Checkpoint(tensors, base.metadata, base.aliases), merger.updated, replaced, altered)


def _without_language_head(base: Checkpoint) -> Checkpoint:
    tensors = {name: each for name, each in base.items() if not is_language_head(name)}
    aliases = {alias: first for alias, first in base.aliases.items() if {alias, first} <= tensors.keys()}
    return Checkpoint(tensors, base.metadata, aliases)


def _by_base_names(
    found: Mapping[tuple[str, int], TensorChange], base: Checkpoint, tie: Tie | None, settings: AdapterConfig
) -> tuple[dict[str, TensorChange], dict[str, tuple[Stack, TensorChange]]]:
    """Return the changes to single tensors, and those to stacks of experts."""
    names = Names({*base, *(tie.others if tie else ())})
    changes: dict[str, TensorChange] = {}
    stacked: dict[str, tuple[Stack, TensorChange]] = {}
    for (name, depth), change in found.items():
        if change.parts and depth < len(stacks := stacks_of(change.module, base, names, settings)):
            stacked[stacks[depth].key] = stacks[depth], change
            continue
        own = names.find(name)
        is_new_head = settings.is_saved_whole(name) and not change.parts and not _IN_BLOCK.search(name)
        if not own and change.parts and name.endswith(".bias"):
            raise InputError(
                f"{settings.label} has lora_bias, and {change.module!r} has no bias to add it to."
            )
        if depth or not (own or is_new_head):
            raise settings.misfit(f"changes {name!r}, which the base lacks")
        if change.parts and settings.targets_parameter(name):  # as a router's weight is
            change = replace(change, module=name)
        other = changes.setdefault(own or name, change)
        if other is not change and not (
            other.whole and change.whole and same_values(other.whole, change.whole)
        ):
            raise settings.misfit(f"changes {own!r} under two names")
    if not changes and not stacked:
        raise InputError(f"The adapter of {settings.label} has no tensors. Save it again.")
    return changes, stacked


def _require_every_block(
    changes: Mapping[str, TensorChange], base: Checkpoint, config: Mapping[str, Any], settings: AdapterConfig
) -> None:
    """Refuse an adapter for a shallower model of the same width, though all its tensors fit."""
    depth = text_setting(config, "num_hidden_layers", "n_layer")
    is_narrowed = any(
        settings.fields.get(key) not in (None, []) for key in ("layers_to_transform", "exclude_modules")
    )
    if (
        is_narrowed
        or not isinstance(depth, int)
        or not isinstance(settings.fields.get("target_modules"), list)
        or _BLOCK.search(f".{'.'.join(settings.facts.targets)}.")
    ):
        return
    depth -= text_setting(config, "num_kv_shared_layers") or 0  # whose keys and values go unused
    for name in (name for name, change in changes.items() if "lora_A" in change.parts):
        if (last := _BLOCK.sub(str(depth - 1), name, count=1)) in base and last not in changes:
            raise settings.misfit(f"has nothing for {last!r}")
