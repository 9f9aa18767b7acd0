"""All that an export needs to know about one model: its inputs, their axes, and how to call it."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, is_dataclass, replace
from typing import Self, TypeAlias

import onnx_ir as ir
import torch

from weightsmith.core.errors import UsageError
from weightsmith.core.patterns import suggest

Tensors: TypeAlias = dict[str, torch.Tensor]
Axes: TypeAlias = tuple[int | str, ...]  # a fixed size, or the name of a dynamic axis
Sizes: TypeAlias = Mapping[str, int]


@dataclass(frozen=True, kw_only=True)
class Recipe:
    label: str  # names the model in messages
    model: torch.nn.Module
    axes: Mapping[str, Axes]  # by input
    sizes: Sizes  # of the dynamic axes, when tracing
    sample: Callable[[Mapping[str, tuple[int, ...]], torch.Generator], Tensors]  # valid inputs of such shapes
    call: Callable[[Tensors], Tensors]  # the model as it is, which the graph must match
    traced: Callable[[Tensors], Tensors] | None = None  # what to trace, where `call` cannot be
    example: Tensors | None = None  # what to trace with, in place of a sample
    check_sizes: Sequence[Sizes] = ()  # sizes to check at, in place of the usual ones
    checks: Sequence[Tensors] = ()  # the user's own inputs to check with, in place of any samples
    unloaded: frozenset[str] = frozenset()  # weights that the checkpoint lacks: the graph may use none
    axis_names: Mapping[str, str] = field(default_factory=dict)  # in the file, where they differ from ours
    output_axes: Mapping[str, Axes] = field(default_factory=dict)  # those that are known without running
    edit: Callable[[ir.Graph], None] | None = None  # what the traced graph still needs

    def named(self, axes: Iterable[int | str]) -> Axes:
        return tuple(self.axis_names.get(axis, axis) if isinstance(axis, str) else axis for axis in axes)

    def shapes(self, sizes: Sizes) -> dict[str, tuple[int, ...]]:
        return {
            name: tuple(sizes[axis] if isinstance(axis, str) else axis for axis in axes)
            for name, axes in self.axes.items()
        }

    def fixing(self, fixed: Sizes) -> Self:
        """Return the recipe with these dynamic axes held at these sizes."""
        return replace(
            self,
            axes={
                name: tuple(fixed.get(axis, axis) if isinstance(axis, str) else axis for axis in axes)
                for name, axes in self.axes.items()
            },
            sizes={axis: size for axis, size in self.sizes.items() if axis not in fixed},
        )

    def with_shapes(self, shapes: Mapping[str, Sequence[int]]) -> Self:
        """Return the recipe with these inputs' shapes fixed, and any axes that others share with them."""
        fixed: dict[str, int] = {}
        for name, shape in shapes.items():
            if name not in self.axes:
                raise UsageError(f"{self.label} has no input named {name!r}.{suggest(name, self.axes)}")
            axes = self.axes[name]
            if len(shape) != len(axes) or any(
                size != (fixed.setdefault(axis, size) if isinstance(axis, str) else axis)
                for axis, size in zip(axes, shape, strict=True)
            ):
                raise UsageError(
                    f"The shape {format_shape(shape)} does not fit {name!r}, which is "
                    f"[{', '.join(map(str, axes))}]. Axes that share a name must share a size."
                )
        return replace(self.fixing(fixed), example=None) if fixed else self


def format_shape(shape: Sequence[int | str]) -> str:
    return "x".join(map(str, shape)) or "scalar"


def format_shapes(tensors: Tensors) -> str:
    return ", ".join(f"{name}={format_shape(tensor.shape)}" for name, tensor in tensors.items())


def output_tensors(value: object, name: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    """Yield the tensors in a model's result, named by their keys, fields and positions."""
    if isinstance(value, torch.Tensor):
        yield name or "output", value
        return
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        value = value._asdict()
    elif is_dataclass(value) and not isinstance(value, Mapping):
        value = {each.name: getattr(value, each.name) for each in fields(value)}
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from output_tensors(item, f"{name}.{key}" if name else str(key))
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from output_tensors(item, f"{name or 'output'}_{index}")
