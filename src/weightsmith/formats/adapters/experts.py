"""Adapters on stacked experts, PEFT's `target_parameters`. A base stores those stacked, or one by one."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache, partial

from weightsmith.core.dtypes import Array, as_float32
from weightsmith.core.errors import InputError
from weightsmith.core.tensor import Tensor
from weightsmith.formats.adapters.modules import TensorChange
from weightsmith.formats.adapters.names import Names
from weightsmith.formats.adapters.settings import AdapterConfig
from weightsmith.formats.adapters.update import Update

# In the order in which a module declares them, each with the matrices of one expert that it joins.
_STACKS = {
    "gate_up_proj": ("gate_proj", "up_proj"),
    "gate_proj": ("gate_proj",),
    "up_proj": ("up_proj",),
    "down_proj": ("down_proj",),
}
_RECALLED = 8  # factors: those of a layer, or of two where threads read across their border


@dataclass(frozen=True)
class Stack:
    """One parameter of shape [experts, rows, columns], and where the base has it."""

    key: str  # as the adapter's settings name it
    shape: tuple[int, int, int]
    stored: str | list[list[str]]  # one tensor, or for each expert the matrices that its rows join


def stacks_of(module: str, base: Mapping[str, Tensor], names: Names, settings: AdapterConfig) -> list[Stack]:
    """Return the module's parameters that the adapter targets, in the order of PEFT's nesting."""
    stacks = []
    for parameter, matrices in reversed(_STACKS.items()):
        if not settings.targets_parameter(key := f"{module}.{parameter}"):
            continue
        if (stored := names.find(key)) and base[stored].ndim == 3:
            count, rows, columns = base[stored].shape
            stacks.append(Stack(key, (count, rows, columns), stored))
        elif _joins(module, parameter, settings) and (experts := _experts(module, matrices, names)):
            rows, columns = base[experts[0][0]].shape
            stacks.append(Stack(key, (len(experts), rows * len(matrices), columns), experts))
    return stacks


def _joins(module: str, parameter: str, settings: AdapterConfig) -> bool:
    """Return false for a gate or an up matrix that is a part of a joined parameter, and not one itself."""
    return parameter not in ("gate_proj", "up_proj") or not settings.targets_parameter(
        f"{module}.gate_up_proj"
    )


def _experts(module: str, matrices: tuple[str, ...], names: Names) -> list[list[str]]:
    experts: list[list[str]] = []
    while all(found := [names.find(f"{module}.{len(experts)}.{each}.weight") or "" for each in matrices]):
        experts.append(found)
    return experts


def expert_updates(
    changes: Mapping[str, tuple[Stack, TensorChange]], settings: AdapterConfig
) -> dict[str, list[Update]]:
    """Return for each of the base's tensors the update of each expert that it holds."""
    turned = {key: _is_turned(stack, change, settings) for key, (stack, change) in changes.items()}
    known = set(turned.values()) - {None}
    if None in turned.values() and len(known) != 1:
        raise InputError(
            f"The adapter of {settings.label} changes only square matrices of experts. Versions of PEFT "
            "differ in which way round they apply those, so merge it with the one that trained it."
        )
    values = lru_cache(_RECALLED)(lambda tensor: as_float32(tensor.numpy()))
    updates: dict[str, list[Update]] = {}
    for key, (stack, change) in changes.items():
        count, rows, _ = stack.shape
        a, b = change.parts["lora_A"], change.parts["lora_B"]
        is_turned = True in known if turned[key] is None else bool(turned[key])
        factors = partial(
            _factors, values, a, b, settings.scale_of(key, a.shape[0] // count), count, is_turned
        )
        for expert in range(count):
            places = [stack.stored] if isinstance(stack.stored, str) else stack.stored[expert]
            for index, name in enumerate(places):
                share = slice(index * rows // len(places), (index + 1) * rows // len(places))
                updates.setdefault(name, []).append(Update(partial(factors, expert, share)))
    return updates


def _is_turned(stack: Stack, change: TensorChange, settings: AdapterConfig) -> bool | None:
    """Return whether B @ A is the transpose of an expert's matrix, or None if that is square."""
    a, b = change.parts.get("lora_A"), change.parts.get("lora_B")
    count, *matrix = stack.shape
    if not a or not b or len(change.parts) != 2 or (a.ndim, b.ndim) != (2, 2):
        raise settings.undescribed(stack.key)
    product = [b.shape[0], a.shape[1]]
    if sorted(product) != sorted(matrix) or a.shape[0] != b.shape[1] or a.shape[0] % count:
        raise settings.misfit(f"is for a {stack.key!r} of {product}, and the base has {list(stack.shape)}")
    return None if matrix[0] == matrix[1] else product != matrix


def _factors(
    values: Callable[[Tensor], Array],
    a: Tensor,
    b: Tensor,
    scale: float,
    count: int,
    is_turned: bool,
    expert: int,
    share: slice,
) -> tuple[Array, Array]:
    """A has each expert's rows together, and B has their columns interleaved."""
    left, right = values(b)[:, expert::count] * scale, values(a).reshape(count, -1, a.shape[1])[expert]
    return (right.T[share], left.T) if is_turned else (left[share], right)
