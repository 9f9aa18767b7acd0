"""Which tensors a lossy job acts on, and why it leaves the rest."""

from collections.abc import Mapping
from dataclasses import dataclass

from weightsmith.core.checkpoint import Checkpoint
from weightsmith.core.dtypes import is_float
from weightsmith.core.patterns import Patterns, as_patterns, select
from weightsmith.core.tensor import Role
from weightsmith.shrink.roles import role_of


@dataclass(frozen=True)
class Selection:
    """Every distinct tensor, in file order: either chosen, or left with a short reason."""

    chosen: list[str]
    left: dict[str, str]


def select_weights(
    checkpoint: Checkpoint,
    fixed: Mapping[str, str],
    *,
    include: Patterns | None = None,
    exclude: Patterns | None = None,
    also: Patterns | None = None,
) -> Selection:
    """The floating-point weights and embeddings that `include` admits, and what `also` names, less `exclude`.

    Tensors in `fixed` are never chosen. A tensor that its role protects has that role as its reason.
    """
    included = named_by(checkpoint, include)
    excluded = named_by(checkpoint, exclude)
    added = named_by(checkpoint, also)
    chosen, left = [], {}
    for name, tensor in checkpoint.distinct().items():
        role = role_of(name, tensor)
        if name in excluded:
            left[name] = "excluded"
        elif not is_float(tensor.dtype):
            left[name] = role.value if role is Role.QUANTIZED else "not floating point"
        elif name not in added and role not in (Role.WEIGHT, Role.EMBEDDING):
            left[name] = role.value
        elif name not in added and included and name not in included:
            left[name] = "not included"
        elif name in fixed:
            left[name] = fixed[name]
        elif not tensor.size:
            left[name] = "empty"
        else:
            chosen.append(name)
    return Selection(chosen, left)


def ruled_out(checkpoint: Checkpoint, include: Patterns | None, exclude: Patterns | None) -> dict[str, str]:
    """The distinct tensors that the patterns alone leave, with the reasons."""
    included = named_by(checkpoint, include) or checkpoint
    reasons = {name: "not included" for name in checkpoint.distinct() if name not in included}
    return reasons | dict.fromkeys(named_by(checkpoint, exclude), "excluded")


def named_by(checkpoint: Checkpoint, patterns: Patterns | None) -> set[str]:
    """The distinct tensors that the patterns match, under any name of a tie."""
    return {checkpoint.aliases.get(name, name) for name in select(as_patterns(patterns), checkpoint)}
