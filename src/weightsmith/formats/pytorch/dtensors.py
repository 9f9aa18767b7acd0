"""Where a DTensor's local tensor lies in the whole, from its pickled mesh and placements."""

import math
from collections.abc import Sequence

from weightsmith.formats.model import Slice
from weightsmith.formats.pytorch.nodes import (
    Global,
    Node,
    Object,
    counts_of,
    dense_shape,
    fields_of,
    is_count,
)

LOCAL = "._local_tensor"  # what follows a DTensor's name in that of its values
SPEC = "._spec."  # and in those of its mesh's own tensors

Counts = tuple[int, ...]


def slice_of(node: Node) -> tuple[Node, Slice] | None:
    """Return the node of a DTensor's local tensor and its place in the whole, or None for other nodes."""
    match node:
        case Object(args=(_, Global(_, "DTensor"), (_, _, sizes, *_), state)):
            fields, shape = fields_of(state), counts_of(sizes)
        case _:
            return None
    local, spec = fields.get("_local_tensor"), fields_of(fields.get("_spec"))
    mesh = fields_of(spec.get("mesh"))
    lengths, place = _mesh_shape(mesh), counts_of(mesh.get("_coordinate_on_dim"))
    if shape is None or not lengths or place is None or len(place) != len(lengths) or 0 in lengths:
        return None
    box = _box(shape, spec, lengths, place)
    found = dense_shape(local)
    fits = box is not None and found is not None and (box[1] == found or (0 in box[1] and 0 in found))
    flat = sum(at * math.prod(lengths[axis + 1 :]) for axis, at in enumerate(place))
    rank = mesh["_rank"] if is_count(mesh.get("_rank")) else flat
    return local, Slice(shape, box[0] if box and fits else None, rank, math.prod(lengths))


def _mesh_shape(mesh: dict[str, Node]) -> Counts | None:
    """Return the shape of a mesh, which was a tensor of ranks before torch 2.10, and is now a layout."""
    layout = fields_of(mesh.get("_layout"))
    if not layout:
        return dense_shape(mesh.get("mesh"))
    axes = layout.get("axes")
    lengths = layout.get("shape")
    if isinstance(axes, tuple):
        lengths = [fields_of(axis).get("shape") for axis in axes]
    if not isinstance(lengths, list | tuple):
        return ()
    parts = [counts_of(each) or counts_of([each]) for each in lengths]
    return None if None in parts else tuple(math.prod(each or ()) for each in parts)


def _box(
    shape: Counts, spec: dict[str, Node], lengths: Counts, place: Counts
) -> tuple[Counts, Counts] | None:
    """Return the local offsets and sizes. Each mesh axis in turn cuts what is left, as `torch.chunk` does."""
    placements = spec.get("placements")
    if not isinstance(placements, tuple | list) or len(placements) != len(lengths):
        return None
    cuts = _cuts(placements, lengths, len(shape))
    if cuts is None or not _has_usual_order(spec.get("shard_order"), cuts):
        return None
    offsets, sizes = [0] * len(shape), list(shape)
    for mesh_axis, axis in cuts:
        step = -(-sizes[axis] // lengths[mesh_axis])
        start = min(place[mesh_axis] * step, sizes[axis])
        offsets[axis], sizes[axis] = offsets[axis] + start, min(step, sizes[axis] - start)
    return tuple(offsets), tuple(sizes)


def _cuts(placements: Sequence[Node], lengths: Counts, ndim: int) -> list[tuple[int, int]] | None:
    """Return each mesh axis that shards, with the tensor's axis, in the order in which they apply."""
    plain: list[tuple[int, int]] = []
    strided: list[tuple[int, int]] = []
    for mesh_axis, placement in reversed(list(enumerate(placements))):
        match placement, fields_of(placement):
            case Object(callee=Global(_, "Replicate")), _:
                pass
            case Object(callee=Global(_, "Shard")), {"dim": int(axis)} if -ndim <= axis < ndim:
                plain.insert(0, (mesh_axis, axis % ndim))
            # FSDP's cut of what tensor parallelism has cut already.
            case Object(callee=Global(_, "_StridedShard")), {"dim": int(axis), "split_factor": int(factor)}:
                if not 0 <= axis < ndim or factor != math.prod(lengths[m] for m, a in plain if a == axis):
                    return None
                strided.insert(0, (mesh_axis, axis))
            case _:
                return None
    return plain + strided


def _has_usual_order(entries: Node, cuts: list[tuple[int, int]]) -> bool:
    """Return whether the `shard_order` of a newer spec, if there is one, agrees with `cuts`."""
    for entry in entries if isinstance(entries, tuple) else ():
        match entry:
            case Object(args=(int(axis), order)):
                if counts_of(order) != tuple(m for m, a in cuts if a == axis):
                    return False
            case _:
                return False
    return True
