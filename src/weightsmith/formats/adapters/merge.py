"""Merging an adapter into its base. Nothing is read until the merged tensors are."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from weightsmith.core.checkpoint import Checkpoint
from weightsmith.core.dtypes import DType
from weightsmith.core.errors import InputError
from weightsmith.core.notes import note
from weightsmith.core.roles import role_of
from weightsmith.core.tensor import Role, Tensor
from weightsmith.core.units import some_of
from weightsmith.formats.adapters.experts import Stack, expert_updates, stacks_of
from weightsmith.formats.adapters.heads import head_settings, is_language_head
from weightsmith.formats.adapters.merger import Merger
from weightsmith.formats.adapters.modules import TensorChange, changes_in
from weightsmith.formats.adapters.names import Names
from weightsmith.formats.adapters.settings import AdapterConfig
from weightsmith.formats.adapters.ties import Tie, are_alike, tie_in
from weightsmith.formats.adapters.update import UpdatedTensor
from weightsmith.formats.configs import text_setting

_BLOCK = re.compile(r"(?<=\.)\d+(?=\.)")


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
    changes, stacked = _by_base_names(base, tie, adapter, settings)
    _require_every_block(changes, base, config, settings)
    saved = {name: each.whole for name, each in changes.items() if each.whole}
    altered = head_settings(saved, config, settings)
    if "architectures" in altered:
        tensors = {name: each for name, each in tensors.items() if not is_language_head(name)}
        aliases = {alias: first for alias, first in aliases.items() if {alias, first} <= tensors.keys()}
    elif tie and changes.keys() & {tie.embedding, tie.head}:
        changes[tie.embedding], changes[tie.head] = tie.uses(changes, settings)
        if are_alike(changes[tie.embedding], changes[tie.head], settings):
            del changes[tie.head]
            aliases = {alias: first for alias, first in aliases.items() if alias != tie.embedding}
            aliases |= {tie.head: tie.embedding} if tie.head in base else {}
        elif tie.can_part:
            tensors[tie.head], altered["tie_word_embeddings"] = tensors[tie.embedding], False
            aliases = {alias: first for alias, first in aliases.items() if tie.head not in (alias, first)}
            note(f"The adapter treats the embedding and the head apart, so {tie.head!r} is no longer tied.")
        else:
            raise InputError(
                f"The adapter of {settings.label} treats {tie.embedding!r} apart from the head that is tied "
                "to it, and Weightsmith unties only decoders. Merge it with PEFT."
            )
    if (new := [name for name in changes if name not in tensors]) and "architectures" not in altered:
        note(f"The base lacks {some_of(new, 3)}. Load the result with the class that was trained.")

    merger, done = Merger(settings, config, dtype_for), dict[str, Tensor]()
    for name, change in changes.items():
        first = aliases.get(name, name)
        if first in done and (change.parts or isinstance(done[first], UpdatedTensor)):
            raise InputError(
                f"{settings.label} changes both {first!r} and {name!r}, which are tied. Merge it with PEFT."
            )
        done[first] = merger.merged(first, tensors.get(first), change)
    replaced = [name for name, tensor in done.items() if not isinstance(tensor, UpdatedTensor)]
    for name, updates in expert_updates(stacked, settings).items():
        done[name] = merger.with_experts(name, tensors[name], updates)
    altered |= _vocabulary(tensors, done, aliases, config, settings)
    tensors |= done
    tensors |= {alias: tensors[first] for alias, first in aliases.items()}
    return Merged(Checkpoint(tensors, base.metadata, aliases), merger.updated, replaced, altered)


def _by_base_names(
    base: Checkpoint, tie: Tie | None, adapter: Checkpoint, settings: AdapterConfig
) -> tuple[dict[str, TensorChange], dict[str, tuple[Stack, TensorChange]]]:
    """Return the changes to single tensors, and those to stacks of experts."""
    names = Names({*base, *([tie.head] if tie else [])})
    changes: dict[str, TensorChange] = {}
    stacked: dict[str, tuple[Stack, TensorChange]] = {}
    for (name, depth), change in changes_in(adapter, settings).items():
        if change.parts and depth < len(stacks := stacks_of(change.module, base, names, settings)):
            stacked[stacks[depth].key] = stacks[depth], change
            continue
        found = names.find(name)
        if depth or found in changes or not (found or (settings.is_saved_whole(name) and not change.parts)):
            raise settings.misfit(f"changes {name!r}, which the base lacks")
        is_parameter = change.parts and settings.targets_parameter(name)  # as a router's weight is
        changes[found or name] = replace(change, module=name) if is_parameter else change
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
    for name in (name for name, change in changes.items() if "lora_A" in change.parts):
        if (last := _BLOCK.sub(str(depth - 1), name, count=1)) in base and last not in changes:
            raise settings.misfit(f"has nothing for {last!r}")


def _vocabulary(
    before: Mapping[str, Tensor],
    changed: Mapping[str, Tensor],
    aliases: Mapping[str, str],
    config: Mapping[str, Any],
    settings: AdapterConfig,
) -> dict[str, int]:
    """Return the new size of the vocabulary as a setting, if it has one. All its tables must have it."""
    size = text_setting(config, "vocab_size")
    tables = [name for name, each in before.items() if each.shape[:1] == (size,) and name not in aliases]
    sizes = {name: changed.get(name, before[name]).shape[0] for name in tables}
    grown = next((rows for rows in sizes.values() if rows != size), None)
    for name, rows in sizes.items() if grown else ():
        if rows != grown and (role_of(name, before[name]) is Role.EMBEDDING or is_language_head(name)):
            raise InputError(
                f"The adapter of {settings.label} is for {grown:,} tokens, and has no rows for the new ones "
                f"in {name!r}. Save it again, with save_embedding_layers=True."
            )
    return {"vocab_size": grown} if grown else {}
