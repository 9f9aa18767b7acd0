"""Zeroing with statistics: weights go by their effect on the output, and the rest are refitted."""

from dataclasses import dataclass, field

import numpy as np

from weightsmith.core.dtypes import is_float
from weightsmith.core.errors import InputError
from weightsmith.core.extras import require_extra
from weightsmith.core.notes import note
from weightsmith.core.progress import announced
from weightsmith.core.roles import role_of
from weightsmith.core.strided import untranspose
from weightsmith.core.tensor import Role, Tensor
from weightsmith.formats.model import Model
from weightsmith.jobs.prune.options import PruneOptions
from weightsmith.quant.statistics import Layout
from weightsmith.shrink.admm import Guard, costs_of, largest_of_runs, share_zeros, sparsify
from weightsmith.shrink.least_squares import Bias, LinearFit, narrowed
from weightsmith.steps.selection.select import Selection, named_by
from weightsmith.storage.spill import Spill


@dataclass(frozen=True)
class Refitted:
    weights: dict[str, Tensor] = field(default_factory=dict)
    biases: dict[str, Tensor] = field(default_factory=dict)
    uncalibrated: dict[str, str] = field(default_factory=dict)  # with the reasons


def refit(model: Model, selection: Selection, options: PruneOptions) -> Refitted:
    """Prune the chosen weights that have statistics, if any do. One layer is in memory at a time."""
    if (statistics := options.statistics) is None:
        return Refitted()
    checkpoint, chosen = model.checkpoint, selection.chosen
    sizes = {name: checkpoint[name].size for name in chosen if name in statistics}
    biases = _correctable_biases(model, selection, options)

    def load(name: str) -> LinearFit:
        values = checkpoint[name].numpy()
        if not np.isfinite(values).all():
            raise InputError(
                f"{model.label}: tensor {name!r} holds NaN or infinity, so it cannot be refitted. "
                "Repair the model, or leave the tensor with --exclude."
            )
        known = statistics[name]
        outputs = known.layout.groups * known.layout.outputs
        return LinearFit.of(values, known, name in biases and checkpoint[biases[name].name].size == outputs)

    zeros = {name: round(size * options.sparsity) for name, size in sizes.items()}
    if options.method == "global":
        weighed = announced("Weighing layers", sizes, sum(sizes.values()), sizes.__getitem__)
        costs = {name: costs_of(load(name)) for name in weighed}
        zeros = share_zeros(costs, options.sparsity)

    result = Refitted(uncalibrated={name: "no statistics" for name in chosen if name not in sizes})
    spill = Spill()
    starved = []
    for name in announced("Refitting", sizes, sum(sizes.values()), sizes.__getitem__):
        layer = load(name)
        layout = layer.statistics.layout
        if options.pattern and not _runs_fit(layout, options.pattern[1]):
            result.uncalibrated[name] = "the pattern does not fit its inputs"
            continue
        sparse = sparsify(layer, zeros[name], _guard(layout, options.pattern))
        values = narrowed(layout.from_matrices(sparse), checkpoint[name].dtype)
        order = model.stored_axes.get(name, range(values.ndim))  # in which it will be read back
        result.weights[name] = untranspose(spill.keep(np.ascontiguousarray(values.transpose(order))), order)
        if layer.has_bias and (shift := layer.bias_shift(sparse)).any():
            stored = checkpoint[(bias := biases[name]).name]
            result.biases[bias.name] = spill.keep(narrowed(bias.moved(stored.numpy(), shift), stored.dtype))
        starved += [name] if layer.statistics.count < layout.inputs else []
    if starved:
        note(
            f"Too little data: {len(starved):,} of the layers, such as {starved[0]!r}, saw fewer vectors "
            "than they have inputs, and so were refitted with heavy damping. Calibrate on more."
        )
    return result


def _runs_fit(layout: Layout, run: int) -> bool:
    return (layout.inputs if layout.transposed else layout.shape[1]) % run == 0


def _guard(layout: Layout, pattern: tuple[int, int] | None) -> Guard | None:
    if pattern is None:
        return None
    return largest_of_runs(*pattern, stride=1 if layout.transposed else layout.inputs // layout.shape[1])


def _correctable_biases(model: Model, selection: Selection, options: PruneOptions) -> dict[str, Bias]:
    """Return the bias of each weight's layer, if the options let that change."""
    checkpoint = model.checkpoint
    tied = {*checkpoint.aliases, *checkpoint.aliases.values()}
    barred = {*selection.chosen, *tied, *model.fixed, *selection.excluded}
    allowed = named_by(model, options.names.include) or checkpoint
    return {
        weight: bias
        for weight, bias in _find_biases(model).items()
        if weight not in tied and bias.name in allowed and bias.name not in barred
        if is_float(checkpoint[bias.name].dtype)
    }


def _find_biases(model: Model) -> dict[str, Bias]:
    if model.format.has_graph:
        require_extra("onnx", "Pruning an ONNX model with statistics")
        from weightsmith.onnx.graph.files import load_graph
        from weightsmith.onnx.graph.index import GraphIndex
        from weightsmith.onnx.graph.layers import own_biases

        return own_biases(GraphIndex(load_graph(model, weights=False).graph))
    checkpoint = model.checkpoint
    return {
        name: Bias(bias)
        for name, tensor in checkpoint.items()
        if name.endswith("weight") and role_of(name, tensor) is Role.WEIGHT
        if (bias := f"{name.removesuffix('weight')}bias") in checkpoint and checkpoint[bias].ndim == 1
    }
