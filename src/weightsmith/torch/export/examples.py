"""The recipe for any module, worked out from example inputs."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch.utils._pytree import keystr, tree_flatten_with_path, tree_unflatten

from weightsmith.core.errors import UsageError
from weightsmith.core.patterns import suggest
from weightsmith.torch.export.recipe import Axes, Recipe, Tensors, output_tensors

Dynamic: TypeAlias = bool | Mapping[str, Mapping[int, str]]

# By rank. These are only proposals: an axis stays dynamic if the model runs with it at another size.
_USUAL_AXES: dict[int, dict[int, str]] = {
    0: {},
    1: {0: "batch"},
    2: {0: "batch", 1: "sequence"},
    3: {0: "batch", 1: "sequence", 2: "length"},
    4: {0: "batch", 2: "height", 3: "width"},
    5: {0: "batch", 2: "depth", 3: "height", 4: "width"},
}


def recipe_from_example(
    model: torch.nn.Module, inputs: object, dynamic: Dynamic, check: Sequence[object] = ()
) -> Recipe:
    """Make a recipe. `inputs`, like each of `check`, is one argument, a sequence of them or a mapping."""
    leaves, structure = _leaves(model, inputs)
    example = _tensors(leaves)
    label = type(model).__name__
    if not example:
        raise UsageError(f"The inputs for {label} hold no tensor. Give a tensor, a tuple or a dict of them.")

    def call(tensors: Tensors) -> Tensors:
        arguments: dict[str, Any] = tree_unflatten((leaves | tensors).values(), structure)
        result = model(**arguments) if isinstance(inputs, Mapping) else model(*arguments.values())
        return {f"{name}_out" if name in example else name: value for name, value in output_tensors(result)}

    def sample(shapes: Mapping[str, tuple[int, ...]], generator: torch.Generator) -> Tensors:
        return {name: _resampled(example[name], shape, generator) for name, shape in shapes.items()}

    if not isinstance(check, list | tuple):
        raise UsageError("`check` is a list, with one whole set of inputs in each place.")
    checks = [_like(leaves, _leaves(model, each)[0], f"check[{number}]") for number, each in enumerate(check)]
    axes, sizes = _name_axes(
        example, _varying_axes(example, checks) if checks and dynamic is True else dynamic
    )
    return Recipe(
        label=label,
        model=model,
        axes=axes,
        sizes=sizes,
        sample=sample,
        call=call,
        example=example,
        checks=checks,
    )


def _leaves(model: torch.nn.Module, inputs: object) -> tuple[dict[str, Any], Any]:
    """Return the arguments by their dotted names, and the structure to put them back in."""
    if not isinstance(inputs, Mapping):
        values = inputs if isinstance(inputs, tuple | list) else [inputs]
        inputs = dict(zip(_argument_names(model, len(values)), values, strict=True))
    found, structure = tree_flatten_with_path(dict(inputs))
    return {_dotted(keystr(path)): leaf for path, leaf in found}, structure


def _tensors(leaves: Mapping[str, Any]) -> Tensors:
    return {name: leaf.detach() for name, leaf in leaves.items() if isinstance(leaf, torch.Tensor)}


def _like(example: Mapping[str, Any], other: Mapping[str, Any], label: str) -> Tensors:
    """Return the tensors of `other`. Its other arguments are fixed in the graph, so must match `example`."""

    def kind(leaf: Any) -> object:
        return (leaf.dtype, leaf.ndim, leaf.device) if isinstance(leaf, torch.Tensor) else repr(leaf)

    for name in dict.fromkeys([*example, *other]):
        if name not in example or name not in other or kind(example[name]) != kind(other[name]):
            raise UsageError(
                f"{label} differs from the example in {name!r}. Give the same arguments, and change only the "
                "sizes and values of tensors."
            )
    return _tensors({name: other[name] for name in example})


def _varying_axes(example: Tensors, checks: Sequence[Tensors]) -> dict[str, dict[int, str]]:
    """Name the axes that vary between the sets of inputs. Axes that vary together share a name."""
    names: dict[tuple[int, ...], str] = {}
    varying: dict[str, dict[int, str]] = {name: {} for name in example}
    for name, tensor in example.items():
        for index, sizes in enumerate(zip(tensor.shape, *(each[name].shape for each in checks), strict=True)):
            if len(set(sizes)) > 1:
                usual = _usual_axes(tensor, example).get(index)
                own = f"{name}_{index}" if usual is None or usual in names.values() else usual
                varying[name][index] = names.setdefault(sizes, own)
    return varying


def _argument_names(model: torch.nn.Module, count: int) -> list[str]:
    try:
        parameters = list(inspect.signature(model.forward).parameters.values())
    except ValueError:  # a scripted module has no signature
        parameters = []
    names = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD][:count]
    return names + [f"input_{index}" for index in range(len(names), count)]


def _dotted(path: str) -> str:
    """Rewrite `['features'][0]` as `features.0`."""
    return path.replace("[", ".").replace("]", "").replace("'", "").lstrip(".")


def _name_axes(example: Tensors, dynamic: Dynamic) -> tuple[dict[str, Axes], dict[str, int]]:
    if isinstance(dynamic, bool):
        dynamic = {name: _usual_axes(tensor, example) for name, tensor in example.items() if dynamic}
    axes: dict[str, list[int | str]] = {name: list(tensor.shape) for name, tensor in example.items()}
    sizes: dict[str, int] = {}
    for name, named in dynamic.items():
        if name not in example:
            raise UsageError(f"dynamic names {name!r}, which is not an input.{suggest(name, example)}")
        shape = example[name].shape
        for index, axis in named.items():
            if not -len(shape) <= index < len(shape):
                raise UsageError(f"dynamic names axis {index} of {name!r}, which has {len(shape)} axes.")
            namesakes = (axis, *(f"{axis}_{number}" for number in range(2, len(sizes) + 2)))
            size = shape[index]
            if size:  # an empty axis has no values to draw others from
                axes[name][index] = next(each for each in namesakes if sizes.setdefault(each, size) == size)
    return {name: tuple(each) for name, each in axes.items()}, sizes


def _usual_axes(tensor: torch.Tensor, example: Tensors) -> dict[int, str]:
    if tensor.ndim == 3 and any(t.ndim == 4 and t.shape[2:] == tensor.shape[1:] for t in example.values()):
        return {0: "batch", 1: "height", 2: "width"}  # an image's mask
    if tensor.ndim == 3 and not tensor.is_floating_point() and tensor.shape[1] == tensor.shape[2]:
        return {0: "batch", 1: "sequence", 2: "sequence"}  # an attention mask
    return _USUAL_AXES.get(tensor.ndim, {0: "batch"})


def _resampled(example: torch.Tensor, shape: tuple[int, ...], generator: torch.Generator) -> torch.Tensor:
    """Return a tensor like the example in another shape, with values that the model should accept."""
    if example.is_floating_point() and example.numel() and example.isfinite().all():
        if example.numel() > 1 and example.min() == example.max():  # a placeholder would prove nothing
            return torch.rand(shape, generator=generator).to(example)
        return example.flatten()[torch.randint(example.numel(), shape, generator=generator)]
    # Ids, masks and positions have a structure, which repeating keeps better than shuffling does.
    for axis, size in enumerate(shape):
        indices = torch.arange(size, device=example.device) % max(1, example.shape[axis])
        example = example.index_select(axis, indices)
    return example
