"""Which of a model's weights are zeroed."""

from collections import Counter
from dataclasses import replace

from weightsmith.core.errors import NothingToDoError, UsageError
from weightsmith.core.tensor import Tensor
from weightsmith.core.units import plural
from weightsmith.formats.model import Model
from weightsmith.jobs.prune.options import DEFAULT_OPERATORS, PruneOptions
from weightsmith.shrink.axes import input_axes
from weightsmith.steps.selection.select import SHRINK, Selection, select_tensors


def choose(model: Model, options: PruneOptions) -> Selection:
    """Select the weights of any lossy job that the operators and the pattern allow."""
    if options.operators and not model.format.has_graph:
        raise UsageError(
            f"--ops names ONNX operators, and {model.label} is a {model.format} file. Use --include instead."
        )
    tensors, operators = model.checkpoint.distinct(), options.operators or DEFAULT_OPERATORS
    spared = {
        name: f"weight of {' and '.join(sorted(used_by))}"
        for name, tensor in tensors.items()
        if (used_by := tensor.usage.operators) and used_by.isdisjoint(operators)
    }
    unfit = {}
    if options.pattern:
        axes = input_axes(model.checkpoint)
        unfit = {
            n: why
            for n, tensor in tensors.items()
            if (why := _why_unfit(tensor, axes[n], options.pattern[1]))
        }
    change = replace(SHRINK, trusts_graph=options.transforms)
    selection = select_tensors(model, options.names, change, spared=spared, unfit=unfit)
    if not selection.chosen:
        raise NothingToDoError(
            f"{model.label} has nothing to prune: {_explain(model, options, selection.left)}"
        )
    return selection


def _why_unfit(tensor: Tensor, axis: int | None, run: int) -> str | None:
    if axis is None:
        return "no single input axis"
    return f"input axis not a multiple of {run}" if tensor.shape[axis] % run else None


def _explain(model: Model, options: PruneOptions, left: dict[str, str]) -> str:
    if not left:
        return "it holds no tensors."
    kind = f"{' or '.join(options.operators)} weight" if options.operators else "weight"
    reasons = ", ".join(f"{reason} ({count:,})" for reason, count in Counter(left.values()).most_common())
    flags = "--ops or --also" if model.format.has_graph else "--also"
    return f"no {kind} is chosen. Of {plural(len(left), 'tensor')}: {reasons}. {flags} can choose others."
