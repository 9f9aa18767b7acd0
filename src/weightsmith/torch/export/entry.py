"""Exporting a live module, or a pretrained model from its files."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch

from weightsmith.core.blob import Blob
from weightsmith.core.errors import UsageError
from weightsmith.core.notes import note
from weightsmith.core.report import reporting
from weightsmith.sources.source import Source
from weightsmith.storage.locations import Location
from weightsmith.storage.outputs import Output, output_at
from weightsmith.torch.export.examples import Dynamic, recipe_from_example
from weightsmith.torch.export.grounding_dino.interface import grounding_dino_recipe, is_grounding_dino
from weightsmith.torch.export.pipeline import ExportSettings, export_folder, export_recipe
from weightsmith.torch.export.recipe import Recipe
from weightsmith.torch.export.report import ExportReport
from weightsmith.torch.export.signatures import recipe_from_signature


@reporting
def export_onnx(
    model: torch.nn.Module,
    inputs: object,
    path: Location,
    *,
    dynamic: Dynamic = True,
    check: Sequence[object] = (),
    target: str = "portable",
    opset: int = 17,
    simplify: bool = False,
    atol: float = 1e-3,
    allow_frozen_values: bool = False,
    force: bool = False,
    threads: int | None = None,
) -> ExportReport:
    """Write `model` as ONNX, once onnxruntime has matched it at several shapes. The model is left as it was.

    `inputs` is a tensor, a tuple of arguments or a dict of keyword arguments; a transformers model may take
    None. Batch, sequence and image axes are dynamic where the model allows. `dynamic=False` fixes them all,
    and `dynamic={"x": {0: "batch"}}` names exactly those that vary.

    `check` lists more inputs, each in the form of `inputs`, to check with in place of made-up ones. Use it if
    axes depend on each other. The axes in which they differ from `inputs` are then the dynamic ones.

    Raises CheckError, and writes nothing, if an output is off by more than `atol`. Likewise if the model
    turns its inputs' values into Python ones, as `if x.max() > 1` does, unless `allow_frozen_values`.
    """
    settings = ExportSettings(
        target=target,
        opset=opset,
        simplify=simplify,
        atol=atol,
        allow_frozen_values=allow_frozen_values,
        threads=threads,
    )
    output = output_at(path, force)
    if not isinstance(model, torch.nn.Module):
        raise UsageError(f"export_onnx takes a torch.nn.Module, not a {type(model).__name__}.")
    if inputs is not None and not is_grounding_dino(model):
        return export_recipe(recipe_from_example(model, inputs, dynamic, check), output, settings)
    if len(check):
        raise UsageError(
            "`check` goes with example inputs of the same form, and GroundingDINO takes neither."
        )
    if dynamic is not True or not hasattr(model, "main_input_name"):
        raise UsageError(
            "Only a transformers model with dynamic=True can do without example inputs, and GroundingDINO "
            "always does. To fix its shapes, use weightsmith.export(folder, shape=...)."
        )
    recipe = _recipe(type(model).__name__, model, settings)
    if inputs is not None:
        note("GroundingDINO has six inputs of its own: the example was not used.")
    return export_recipe(recipe, output, settings)


def export_pretrained(
    source: Source,
    output: Output,
    settings: ExportSettings,
    *,
    shapes: Mapping[str, Sequence[int]],
    cache: bool,
    write_folder: Callable[[Mapping[str, Blob], Mapping[str, Blob]], int] | None,
    trust_remote_code: bool,
) -> ExportReport:
    """Export a transformers folder, an `hf://` address, or a GroundingDINO checkpoint of the authors'.

    `write_folder` takes the companions and the graphs' files. Without it, the output is one graph.
    """
    # These import transformers.
    from weightsmith.torch.export.generation import export_generator
    from weightsmith.torch.export.pretrained import load_pretrained

    loaded = load_pretrained(source, trust_remote_code, to_generate=cache, to_folder=write_folder is not None)
    recipe = _recipe(source.label, loaded.model, settings).with_shapes(shapes)
    recipe = replace(loaded.embedder.recipe(recipe) if loaded.embedder else recipe, unloaded=loaded.missing)
    if write_folder is None:
        return export_recipe(recipe, output, settings)
    export = export_generator if cache else export_folder
    return export(recipe, output, settings, partial(write_folder, loaded.companions))


def _recipe(label: str, model: torch.nn.Module, settings: ExportSettings) -> Recipe:
    if is_grounding_dino(model):
        return grounding_dino_recipe(label, model, settings.target, settings.opset)
    return recipe_from_signature(label, model)
