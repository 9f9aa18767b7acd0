"""Running the model in torch at several shapes, to learn which axes may vary and what the graph must give."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from weightsmith.core.errors import InputError
from weightsmith.core.notes import note
from weightsmith.torch.errors import explained
from weightsmith.torch.export.recipe import Recipe, Sizes, Tensors, format_shapes


@dataclass(frozen=True)
class ReferenceRun:
    sizes: Sizes
    inputs: Tensors
    outputs: Tensors


def run_references(recipe: Recipe) -> tuple[Recipe, list[ReferenceRun]]:
    """Run torch at several sizes. Return the runs, and the recipe with the axes fixed that cannot vary.

    The first run is the one to trace. The others have other values, and other sizes wherever they can.
    """
    generator = torch.Generator().manual_seed(0)
    inputs = recipe.example or recipe.sample(recipe.shapes(recipe.sizes), generator)
    with explained(f"{recipe.label} does not run in torch at {format_shapes(inputs)}", "Check its inputs."):
        runs = [_run(recipe, recipe.sizes, inputs)]
    if not runs[0].outputs:
        raise InputError(f"{recipe.label} returns no tensor, so there is nothing to export.")
    for inputs in recipe.checks:
        sizes = _sizes_of(recipe, inputs)
        with explained(f"{recipe.label} does not run in torch at {format_shapes(inputs)}", "Check `check`."):
            runs.append(_run(recipe, sizes, inputs))
    for wanted in () if recipe.checks else recipe.check_sizes or _usual_sizes(recipe.sizes):
        sizes = {axis: wanted[axis] for axis in recipe.sizes}
        is_new = all(sizes != run.sizes for run in runs[1:])
        if is_new and (run := _nearest(recipe, sizes, generator)):
            runs.append(run)
    seen = {axis: {run.sizes[axis] for run in runs} for axis in recipe.sizes}
    # Where a stride rounds the difference away, a model of one size also runs at those next to it.
    slack = 0 if recipe.checks or recipe.check_sizes else 0.25
    stuck = {axis: n for axis, n in recipe.sizes.items() if all(abs(x - n) <= slack * n for x in seen[axis])}
    if stuck:
        listed = ", ".join(f"{axis} = {size}" for axis, size in stuck.items())
        note(f"The model ran in torch at no other size of these axes, so they are fixed: {listed}.")
    if any(len(seen[axis]) > 1 for axis in stuck):
        return run_references(recipe.fixing(stuck))
    return recipe.fixing(stuck), runs


def _sizes_of(recipe: Recipe, inputs: Tensors) -> Sizes:
    """Return the sizes of the dynamic axes in inputs that the user gave."""
    held = recipe.with_shapes({name: tensor.shape for name, tensor in inputs.items()}).axes
    places = (place for name in held for place in zip(recipe.axes[name], held[name], strict=True))
    return {axis: int(size) for axis, size in places if isinstance(axis, str)}


def _usual_sizes(traced: Sizes) -> Iterator[Sizes]:
    """Yield three sets of sizes: smaller and odd, larger and unequal, and half as large again."""
    batch = traced.get("batch", 1)
    yield {axis: size * 3 // 4 | 1 for axis, size in traced.items()} | {"batch": 1 if batch > 1 else 3}
    yield {axis: size + size // 8 + 2 * index + 1 for index, (axis, size) in enumerate(traced.items())} | {
        "batch": batch + 1
    }
    yield {axis: size * 3 // 2 for axis, size in traced.items()} | {"batch": 1}


def _nearest(recipe: Recipe, wanted: Sizes, generator: torch.Generator) -> ReferenceRun | None:
    """Return a run at the wanted sizes, or else with as many axes changed as the model accepts."""

    def attempt(sizes: Sizes) -> ReferenceRun | None:
        try:
            return _run(recipe, sizes, recipe.sample(recipe.shapes(sizes), generator))
        except Exception:  # the model's way to refuse a size
            return None

    if run := attempt(wanted):
        return run
    for axis, size in recipe.sizes.items():
        # A model that needs multiples of some stride takes double the size, and one at its limit takes half.
        for candidate in (wanted[axis], 2 * size, max(1, size // 2)):
            if changed := attempt({**(run.sizes if run else recipe.sizes), axis: candidate}):
                run = changed
                break
    return run or attempt(recipe.sizes)


def _run(recipe: Recipe, sizes: Sizes, inputs: Tensors) -> ReferenceRun:
    return ReferenceRun(sizes, inputs, recipe.call(copies(inputs)))


def copies(inputs: Tensors) -> Tensors:
    """Return copies of the inputs, since a model may write to them."""
    return {name: tensor.clone() for name, tensor in inputs.items()}
