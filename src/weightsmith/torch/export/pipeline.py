"""From a recipe to a file: run torch, trace, check, and only then write."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeAlias

import onnx
import onnx_ir as ir
import torch

from weightsmith.core.blob import Blob
from weightsmith.core.errors import CheckError, InputError, UsageError
from weightsmith.core.extras import require_extra
from weightsmith.core.notes import note
from weightsmith.core.parallel import thread_count
from weightsmith.core.progress import progress
from weightsmith.core.units import some_of
from weightsmith.onnx.graph.files import write_graph, write_graphs
from weightsmith.sources.generators import GRAPH
from weightsmith.storage.local import FileBlob
from weightsmith.storage.outputs import Output
from weightsmith.torch.errors import explained
from weightsmith.torch.export.bodies import attach_bodies, detach_bodies
from weightsmith.torch.export.check import NO_FILE, check_graph
from weightsmith.torch.export.frozen_values import FrozenValues
from weightsmith.torch.export.grounding_dino.attention import TARGETS
from weightsmith.torch.export.operators import Operator, OperatorCall, recording
from weightsmith.torch.export.parametrizations import folded
from weightsmith.torch.export.placement import on_the_cpu
from weightsmith.torch.export.recipe import Recipe
from weightsmith.torch.export.reference_runs import ReferenceRun, run_references
from weightsmith.torch.export.report import Check, ExportedPort, ExportReport
from weightsmith.torch.export.tracer import OPSETS, trace
from weightsmith.torch.live import evaluating, using_threads

WriteFolder: TypeAlias = Callable[[Mapping[str, Blob]], int]  # given the graphs' files, it returns a size


@dataclass(frozen=True, kw_only=True)
class ExportSettings:
    """The options of an export, which are validated as it is made."""

    target: str
    opset: int
    simplify: bool
    atol: float
    threads: int | None
    allow_frozen_values: bool

    def __post_init__(self) -> None:
        if self.target not in TARGETS:
            raise UsageError(f"There is no target {self.target!r}. Choose from: {', '.join(TARGETS)}.")
        if self.opset not in OPSETS:
            raise UsageError(f"The opset must be from {OPSETS[0]} to {OPSETS[-1]}, not {self.opset}.")
        if not 0 <= self.atol < math.inf:
            raise UsageError(f"The tolerance must be a finite number, 0 or more, not {self.atol}.")
        thread_count(self.threads)
        if self.simplify:
            require_extra("onnx", "Simplifying", "onnxslim")


@dataclass(frozen=True)
class TracedGraph:
    model: onnx.ModelProto
    operators: list[Operator]  # one for each custom node
    checks: Sequence[Check] = ()


def export_recipe(recipe: Recipe, output: Output, settings: ExportSettings) -> ExportReport:
    with exporting(recipe, output, settings) as (recipe, scratch):
        graph = checked_graph(recipe, settings, scratch)
    with output.staging() as scratch:
        files = write_graph(graph.model, scratch / output.path.name)
        size = output.write_beside({file.name: FileBlob(file).chunks() for file in files})
    return report_on(recipe.label, {output.path.name: graph}, output, size, settings)


def export_folder(
    recipe: Recipe, output: Output, settings: ExportSettings, write: WriteFolder
) -> ExportReport:
    with exporting(recipe, output, settings) as (recipe, scratch):
        graph = checked_graph(recipe, settings, scratch)
    with output.staging() as scratch:
        size = write(write_graphs({GRAPH: graph.model}, scratch, as_folder=True))
    return report_on(recipe.label, {GRAPH: graph}, output, size, settings)


@contextmanager
def exporting(recipe: Recipe, output: Output, settings: ExportSettings) -> Iterator[tuple[Recipe, Path]]:
    """Put the model on the CPU in eval mode, and yield its recipe there with a scratch folder."""
    with (
        output.staging() as scratch,
        evaluating(recipe.model),
        using_threads(settings.threads or torch.get_num_threads()),
        torch.no_grad(),
        on_the_cpu(recipe) as placed,
    ):
        yield placed, scratch


def checked_graph(recipe: Recipe, settings: ExportSettings, scratch: Path) -> TracedGraph:
    with progress("Tracing", 2) as advance:
        recipe, runs = run_references(recipe)
        advance(1)
        graph = traced_graph(recipe, runs, settings, scratch)
        advance(1)
    checks = check_graph(
        graph.model, recipe, runs, atol=settings.atol, threads=settings.threads, scratch=scratch
    )
    plugins = {operator for operator in graph.operators if not operator.has_body}
    detach_bodies(graph.model, plugins)
    _note_checks(recipe, checks, plugins, settings.target)
    return replace(graph, checks=checks)


def traced_graph(
    recipe: Recipe, runs: list[ReferenceRun], settings: ExportSettings, scratch: Path
) -> TracedGraph:
    """Trace the first of the `runs`. The others show which of the outputs' axes vary."""
    calls: list[OperatorCall] = []
    frozen = FrozenValues()
    with recording(calls), folded(recipe.model, recipe.unloaded):
        traced = trace(
            recipe.label,
            recipe.model,
            frozen.watching(recipe.traced or recipe.call),
            inputs=runs[0].inputs,
            axes={name: recipe.named(axes) for name, axes in recipe.axes.items()},
            outputs=list(runs[0].outputs),
            opset=settings.opset,
            scratch=scratch,
        )
    if random := sorted(recipe.unloaded.intersection(traced.graph.initializers)):
        raise InputError(f"{recipe.label} lacks weights that the model needs: {some_of(random)}.")
    if frozen.values and not settings.allow_frozen_values:
        raise CheckError(
            f"{recipe.label} takes a Python value from its inputs at {some_of(list(frozen.values))}. The "
            "graph would keep the example's branch or number, and be wrong for other inputs. Keep it a "
            "tensor, as torch.where does. If it is the same for all your inputs, add --allow-frozen-values "
            f"(in Python, allow_frozen_values=True). {NO_FILE}"
        )
    if recipe.edit:
        recipe.edit(traced.graph)
    for value, name in zip(traced.graph.outputs, runs[0].outputs, strict=True):
        value.shape = ir.Shape(recipe.named(recipe.output_axes.get(name) or _output_axes(name, recipe, runs)))
    model = ir.to_proto(traced)
    if settings.simplify:
        import onnxslim

        with explained(f"onnxslim cannot simplify {recipe.label}", "Export it without simplifying."):
            model = onnxslim.slim(model)
    if frozen.sizes and recipe.sizes:
        note(
            f"A size became a Python value at {some_of(list(frozen.sizes))}. The graph has only the "
            "example's branch or number, which held at every shape that was checked."
        )
    return TracedGraph(model, attach_bodies(model, calls, settings.opset, scratch))


def report_on(
    label: str, graphs: Mapping[str, TracedGraph], output: Output, size: int, settings: ExportSettings
) -> ExportReport:
    """Return the report on `graphs`, which are keyed by the files that they were written to."""
    checks = [check for graph in graphs.values() for check in graph.checks]
    return ExportReport(
        source=label,
        output=str(output.path),
        output_bytes=size,
        target=settings.target,
        opset=settings.opset,
        nodes=sum(len(graph.model.graph.node) for graph in graphs.values()),
        custom_nodes=dict(Counter(each.name for graph in graphs.values() for each in graph.operators)),
        inputs=[_port(file, value) for file, graph in graphs.items() for value in graph.model.graph.input],
        outputs=[_port(file, value) for file, graph in graphs.items() for value in graph.model.graph.output],
        checks=checks,
        max_error=max(error for check in checks for error in check.errors.values()),
        passed=True,
    )


def _output_axes(name: str, recipe: Recipe, runs: list[ReferenceRun]) -> Iterator[int | str]:
    """Yield each axis of an output: its fixed size, the input axis that it follows, or a new name."""
    following = {tuple(run.sizes[axis] for run in runs): axis for axis in recipe.sizes}
    shapes = [run.outputs.get(name, runs[0].outputs[name]).shape for run in runs]
    for index, size in enumerate(shapes[0]):
        seen = tuple(shape[index] if index < len(shape) else 0 for shape in shapes)
        yield size if set(seen) == {size} else following.get(seen, f"{name}_{index}")


def _port(file: str, value: onnx.ValueInfoProto) -> ExportedPort:
    tensor = value.type.tensor_type
    return ExportedPort(
        file=file,
        name=value.name,
        dtype=onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type).name,
        shape=[axis.dim_param or axis.dim_value for axis in tensor.shape.dim],
    )


def _note_checks(recipe: Recipe, checks: list[Check], plugins: set[Operator], target: str) -> None:
    if unused := [name for name in recipe.axes if name not in checks[0].shapes]:
        note(f"No output depends on these inputs, so the graph does not take them: {some_of(unused)}.")
    if reordered := sum(check.reordered for check in checks):
        note(
            f"onnxruntime ranked tied candidates differently at {reordered} places of a TopK. "
            "Those checks ran torch with the same ranking."
        )
    for name in sorted(plugin.name for plugin in plugins):
        note(f"{name} was checked with its reference in its place. The plugin itself was not run.")
    if plugins and target == "tensorrt":
        note("TensorRT 10.11 deprecates version 1 of its plugin. From there on, use --target tensorrt-v2.")
    if target != "portable":
        note(f"The graph was checked in onnxruntime only: {target} was not run, and no engine was built.")
