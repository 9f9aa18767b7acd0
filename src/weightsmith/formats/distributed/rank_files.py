"""One torch.save for each rank, of its slices of DTensors, as verl and many scripts write FSDP models."""

import posixpath
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from weightsmith.core.checkpoint import Checkpoint
from weightsmith.core.dtypes import Array, as_bytes, is_float
from weightsmith.core.joined import Chunk
from weightsmith.core.tensor import Tensor
from weightsmith.core.units import plural, some_of
from weightsmith.formats import pytorch
from weightsmith.formats.distributed.chunks import joined, share_of
from weightsmith.formats.model import Files, Model, Slice
from weightsmith.formats.pytorch.dtensors import LOCAL, SPEC

_MOST_RANKS = 1 << 16  # each is looked for
_SAMPLE = 4096  # values


@dataclass(kw_only=True)
class RanksModel(Model):
    ranks: list[Model]
    keeps_names: bool = True

    def rewrite(self, changes: Mapping[str, Tensor], name: str, *, exposed: bool = False) -> Files:
        files: Files = {}
        for rank in self.ranks:
            own = {
                key: rank.as_stored(key, share_of(changes[whole], chunk))
                for key, (whole, chunk) in _chunks_of(rank).items()
                if whole in changes and chunk.tensor.size and key not in rank.checkpoint.aliases
            }
            files |= rank.rewrite(own, posixpath.basename(rank.path), exposed=exposed)
        return files


def join_ranks(model: Model) -> Model:
    """Return the whole model that this file is part of. With no other rank's file, it may stay a part."""
    own = _own_slice(model)
    if any(each.offsets is None for each in model.slices.values()):
        return model
    ranks = {own.rank: model}
    missing: list[str] = []
    if path_of := _path_pattern(model.path, own.rank):
        for rank in range(_MOST_RANKS):
            if rank in ranks:
                continue
            if model.tree.has(path_of(rank)):
                other = pytorch.read(model.tree, path_of(rank))
                if not other.slices or _own_slice(other).rank != rank:  # so the number counts something else
                    ranks, missing = {own.rank: model}, []
                    break
                ranks[rank] = other
            elif rank < max(own.ranks, own.rank):
                missing.append(posixpath.basename(path_of(rank)))
            else:
                break
    whole = _joined(model, [ranks[rank] for rank in sorted(ranks)])
    lacks = f"Missing beside it: {some_of(missing, 3)}."
    if whole.flaw and len(ranks) == 1:
        return replace(model, part=f"{model.part} {lacks}") if missing else model
    if whole.flaw and missing:
        whole.flaw = f"{model.label} is one rank's part of a model, which needs every rank's file. {lacks}"
    return whole


def _own_slice(model: Model) -> Slice:
    """Return the model's slice on the largest mesh."""
    return max(model.slices.values(), key=lambda each: each.ranks)


def _path_pattern(path: str, rank: int) -> Callable[[int], str] | None:
    """Return a function from a rank to its path, or None if this file's name lacks its own rank."""
    folder, name = posixpath.split(path)
    found = [each for each in re.finditer(r"(?i)(rank[_-]?)?(\d{1,9})", name) if int(each[2]) == rank]
    if not found:
        return None
    number = max(found, key=lambda each: (bool(each[1]), each.start()))
    width = len(number[2]) if number[2].startswith("0") else 1
    return lambda other: posixpath.join(
        folder, f"{name[: number.start(2)]}{other:0{width}}{name[number.end() :]}"
    )


def _chunks_of(rank: Model) -> dict[str, tuple[str, Chunk]]:
    """Return for each tensor of a rank's file the name of the whole tensor, and its chunk of that."""
    found = {}
    for name, tensor in rank.checkpoint.items():
        if name in rank.slices:
            found[name] = name.removesuffix(LOCAL), Chunk(rank.slices[name].offsets or (), tensor)
        elif SPEC not in name or name.partition(SPEC)[0] + LOCAL not in rank.slices:
            found[name] = name, Chunk((0,) * tensor.ndim, tensor)
    return found


def _joined(opened: Model, ranks: list[Model]) -> RanksModel:
    chunks: dict[str, list[Chunk]] = {}
    shapes, aliases, fixed = {}, {}, {}
    for rank in ranks:
        for key, (name, chunk) in _chunks_of(rank).items():
            chunks.setdefault(name, []).append(chunk)
            if key in rank.slices:
                shapes[name] = rank.slices[key].shape
            if chunk.tensor.size and key in rank.fixed:
                fixed[name] = rank.fixed[key]
            if chunk.tensor.size and key in rank.checkpoint.aliases:
                aliases[name] = rank.checkpoint.aliases[key].removesuffix(LOCAL)

    flaws = [rank.flaw for rank in ranks if rank.flaw]
    tensors: dict[str, Tensor] = {}
    for name, own in chunks.items():
        tensors[name] = first = own[0].tensor
        if name in aliases:
            tensors[name] = tensors[aliases[name]]
        elif name in shapes:
            whole = joined(opened.label, name, first.dtype, shapes[name], own, flaws)
            tensors[name] = whole.with_usage(first.usage)
    notes = list(dict.fromkeys(note for rank in ranks for note in rank.notes))
    if unlike := [name for name, own in chunks.items() if not flaws and name not in shapes and _differ(own)]:
        if weights := [name for name in unlike if tensors[name].ndim > 1 and is_float(tensors[name].dtype)]:
            flaws.append(
                f"{opened.label}: each rank has other values for {some_of(weights, 3)}, which is no DTensor, "
                "so nothing says how they join. Gather the whole in torch, and save that."
            )
        fixed |= dict.fromkeys(unlike, "each rank's own")
        notes.append(
            f"Each rank has its own values for {plural(len(unlike), 'tensor')}, such as {unlike[0]!r}. "
            "Those of the first are given."
        )
    return RanksModel(
        format=opened.format,
        tree=opened.tree,
        path=opened.path,
        checkpoint=Checkpoint(tensors, aliases=aliases),
        storages={
            path: [replace(each, name=each.name.removesuffix(LOCAL)) for each in storages]
            for rank in ranks
            for path, storages in rank.storages.items()
        },
        fixed=fixed,
        notes=notes,
        flaw=next(iter(flaws), None),
        ranks=ranks,
    )


def _differ(chunks: list[Chunk]) -> bool:
    """Return whether a sample of their values differs, as a batch norm's running statistics do by rank."""
    first, *others = (chunk.tensor for chunk in chunks)

    def sample(tensor: Tensor) -> Array:
        """Read from the middle, since a table may start with a row of zeros for padding."""
        start = max(0, (tensor.size - _SAMPLE) // 2)
        return as_bytes(tensor.read(start, min(tensor.size, start + _SAMPLE)))

    return any(
        each.shape != first.shape or not np.array_equal(sample(each), sample(first)) for each in others
    )
