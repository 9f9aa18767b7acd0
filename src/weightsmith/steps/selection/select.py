"""Which tensors may change. Every lossy verb asks here, and gets a reason for each that may not."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from weightsmith.core.checkpoint import Checkpoint
from weightsmith.core.dtypes import bits_of, is_float
from weightsmith.core.notes import note
from weightsmith.core.patterns import Filter, matches, select
from weightsmith.core.roles import WEIGHT_ROLES, is_counter, role_of
from weightsmith.core.tensor import Role, Tensor
from weightsmith.core.units import plural
from weightsmith.formats.model import Model
from weightsmith.steps.selection.roles import roles_in

_GROUNDS = {
    Role.QUANTIZED: "codes or their scales, by what lies beside them",
    Role.OPTIMIZER: "optimiser state, by their file or by how they mirror each other",
    Role.CONSTANT: "fixed transforms such as a Fourier basis or mel filters, by their values",
}


@dataclass(frozen=True)
class Change:
    """A kind of change, by what it touches unless --also names more."""

    roles: frozenset[Role]
    least_bits: int = 0  # narrower floats are codes, whose scales lie elsewhere
    in_place: bool = True  # it goes through `Model.rewrite`
    trusts_graph: bool = False  # whatever an operator takes as its weight is one, even a fixed transform


# Steps or thresholds that we choose, which suit only weights.
SHRINK = Change(WEIGHT_ROLES, least_bits=16)
# A step that the user set, and so is meant for biases and statistics too.
FIXED_POINT = Change(frozenset(Role) - {Role.OPTIMIZER, Role.QUANTIZED}, least_bits=8)
# A new dtype, which would change what codes and scales stand for, and flush an optimiser's moments to zero.
CAST = Change(frozenset(Role) - {Role.QUANTIZED, Role.OPTIMIZER}, in_place=False)
# A new graph, whose own layers say which tensors it touches.
REBUILD = Change(frozenset(Role), in_place=False)


@dataclass(frozen=True)
class Selection:
    """Every distinct tensor, in file order: either chosen, or left with a short reason."""

    chosen: list[str]
    left: dict[str, str]
    excluded: set[str]  # by name, and so not even to be corrected
    optimizer: set[str]  # the optimiser state among those that are left
    overruled: dict[str, Role]  # those that are left by evidence, against what their names suggest


def select_tensors(
    model: Model,
    names: Filter,
    change: Change,
    *,
    spared: Mapping[str, str] | None = None,
    unfit: Mapping[str, str] | None = None,
    strict: bool = True,
    other_names: Mapping[str, Collection[str]] | None = None,
) -> Selection:
    """Choose the tensors to change. A verb's `spared` stay unless --also names them, and its `unfit` always.

    Without `strict`, a pattern may match nothing, as it may be meant for another checkpoint. A pattern
    may also match `other_names`, such as a container's own, which each stand for some tensors.
    """
    checkpoint = model.checkpoint
    included, excluded, added = (
        named_by(model, patterns, strict, other_names)
        for patterns in (names.include, names.exclude, names.also)
    )
    # A pattern for a whole module or state is not meant for the counters in it.
    counters = {name for name in added if _is_stray_counter(checkpoint, name, names.also)}
    added -= counters
    # A graph's other floats steer its operators, as the scales of a Resize do.
    roles = change.roles & WEIGHT_ROLES if model.format.has_graph and change.in_place else change.roles
    unfit = {**(unfit or {}), **(model.fixed if change.in_place else {})}

    def reason(name: str, tensor: Tensor, role: Role) -> str | None:
        if name in excluded:
            return "excluded"
        if not is_float(tensor.dtype):
            return role.value if role is Role.QUANTIZED else "not floating point"
        if name not in added:
            if role not in roles and not (change is CAST and _is_decoded(model, tensor)):
                return "counter or single value" if name in counters else role.value
            if names.include and name not in included:
                return "not included"
            if bits_of(tensor.dtype) < change.least_bits:
                return Role.QUANTIZED.value
            if spared and name in spared:
                return spared[name]
        return unfit.get(name) or ("empty" if change.in_place and not tensor.size else None)

    selection = Selection([], {}, excluded, set(), {})
    transforms = change.in_place and not (change.trusts_graph and model.format.has_graph)
    for name, role in roles_in(model, transforms=transforms).items():
        tensor = checkpoint[name]
        if why := reason(name, tensor, role):
            selection.left[name] = why
            selection.optimizer.update([name] if role is Role.OPTIMIZER else ())
            if role in _GROUNDS and not reason(name, tensor, role_of(name, tensor)):
                selection.overruled[name] = role
        else:
            selection.chosen.append(name)
    return selection


def note_overruled(overruled: Mapping[str, Role]) -> None:
    """Note what the evidence was taken to show, since it can mislead."""
    for role, evidence in _GROUNDS.items():
        if names := [name for name in overruled if overruled[name] is role]:
            note(
                f"Left exact: {plural(len(names), 'tensor')}, such as {names[0]!r}, taken for {evidence}. "
                "--also changes them all the same."
            )


def named_by(
    model: Model,
    patterns: Iterable[str],
    strict: bool = True,
    other_names: Mapping[str, Collection[str]] | None = None,
) -> set[str]:
    """Return the distinct tensors that the patterns match, under any name of a tie.

    A pattern that matches no tensor may match a graph's nodes, and then stands for the tensors that they
    read.
    """
    checkpoint, found = model.checkpoint, set[str]()
    for pattern in patterns:
        named = {name for name in checkpoint if matches(pattern, name)}
        if other_names:
            named.update(*(names for other, names in other_names.items() if matches(pattern, other)))
        if not named:
            nodes = other_names or model.tensors_by_node()
            if strict or any(matches(pattern, node) for node in nodes):
                named = {name for node in select(pattern, [*checkpoint, *nodes]) for name in nodes[node]}
        found |= named
    return {checkpoint.aliases.get(name, name) for name in found}


def nodes_named_by(model: Model, patterns: Iterable[str]) -> set[str]:
    """Return the nodes that are matched by a pattern that matches no tensor."""
    spare = [pattern for pattern in patterns if not any(matches(pattern, name) for name in model.checkpoint)]
    return {
        node
        for node in (model.tensors_by_node() if spare else ())
        if any(matches(each, node) for each in spare)
    }


def _is_stray_counter(checkpoint: Checkpoint, name: str, patterns: Iterable[str]) -> bool:
    """Return whether a tensor is a counter, and each pattern for it would match any tensor in its place."""
    if not is_counter(name, checkpoint[name]):
        return False
    other = "".join(name.rpartition(".")[:2]) + "\0"
    return not any(matches(pattern, name) and not matches(pattern, other) for pattern in patterns)


def _is_decoded(model: Model, tensor: Tensor) -> bool:
    """Return whether codes are read as their values, as GGUF's blocks and torch's quantised tensors are."""
    return tensor.usage.role is Role.QUANTIZED and not model.format.has_graph
