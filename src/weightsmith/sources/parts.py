"""Telling from its name and its neighbours that a file is only part of a model."""

import posixpath
import re

from weightsmith.core.errors import InputError
from weightsmith.core.shard_names import ShardName
from weightsmith.core.units import some_of
from weightsmith.formats.model import Model

# As Meta's releases, Megatron and DeepSpeed number the slices of a model-parallel checkpoint.
_RANK = re.compile(r"(?:(?<=consolidated\.)|(?<=mp_rank_))\d\d(?!\d)")


def describe_part(model: Model) -> str | None:
    """Return, for a model that is not whole, what is missing or how to get it."""
    part = model.part or (None if model.keeps_names else _shard(model) or _rank(model))
    return part and f"{model.label} {part}"


def require_whole(model: Model) -> None:
    """Refuse a part of a model, which would pass for the whole in whatever is made of it."""
    if part := describe_part(model):
        raise InputError(f"{part} To work on this part alone, name its file, as the source or by --member.")


def _shard(model: Model) -> str | None:
    if (name := ShardName.of(model.path)) is None:
        return None
    if missing := [posixpath.basename(path) for path in name.paths() if not model.tree.has(path)]:
        remedy = f"Missing beside it: {some_of(missing, 3)}"
    elif index := next(filter(model.tree.has, name.indexes()), None):
        remedy = f"For the whole, open {posixpath.basename(index)}"
    else:
        remedy = f"The whole needs its index, {posixpath.basename(name.indexes()[0])}, which is missing"
    return f"is shard {int(name.number)} of {int(name.total)}, and so only part of a model. {remedy}."


def _rank(model: Model) -> str | None:
    """Describe a file that is one rank's slices. A model that was not divided has rank 0 alone."""
    found = _RANK.search(model.path)
    if found is None or (found[0] == "00" and not model.tree.has(_RANK.sub("01", model.path, count=1))):
        return None
    return (
        f"is named as rank {int(found[0])} of a model-parallel checkpoint, and so holds slices of tensors. "
        "For the whole model, merge the files of all ranks with the tools that came with it."
    )
