"""Zeroing with statistics: weights go by their effect on the output, and the rest are refitted."""

from dataclasses import dataclass, field

import numpy as np

from weightsmith.core.dtypes import is_float
from weightsmith.core.errors import InputError
from weightsmith.core.extras import require_extra
from weightsmith.core.progress import progress
from weightsmith.core.tensor import Role, Tensor
from weightsmith.formats.model import Model
from weightsmith.formats.statistics import open_statistics
from weightsmith.jobs.prune.options import Options
from weightsmith.shrink.refitting import Layer, narrowed
from weightsmith.shrink.roles import role_of
from weightsmith.shrink.selection import named_by
from weightsmith.shrink.sparsifying import Guard, costs_of, largest_of_runs, share_zeros, sparsify
from weightsmith.shrink.statistics import Layout
from weightsmith.storage.spill import Spill


@dataclass(frozen=True)
class Refitted:
    weights: dict[str, Tensor] = field(default_factory=dict)
    biases: dict[str, Tensor] = field(default_factory=dict)
    uncalibrated: dict[str, str] = field(default_factory=dict)  # with the reasons
    notes: list[str] = field(default_factory=list)


def refit(model: Model, chosen: list[str], options: Options) -> Refitted:
    """Prune the chosen weights that have statistics, if any do. One layer is in memory at a time."""
    if options.calibration is None:
        return Refitted()
    statistics = open_statistics(options.calibration, model)
    checkpoint = model.checkpoint
    sizes = {name: checkpoint[name].size for name in chosen if name in statistics}
    biases = _correctable_biases(model, set(chosen), options)

    def load(name: str) -> Layer:
        values = checkpoint[name].numpy()
        if not np.isfinite(values).all():
            raise InputError(
                f"{model.label}: tensor {name!r} holds NaN or infinity, so it cannot be refitted. "
                "Repair the model, or leave the tensor with --exclude."
            )
        known = statistics[name]
        outputs = known.layout.groups * known.layout.outputs
        return Layer.of(values, known, name in biases and checkpoint[biases[name]].size == outputs)

    zeros = {name: round(size * options.sparsity) for name, size in sizes.items()}
    if options.method == "global":
        costs = {}
        with progress("Weighing layers", sum(sizes.values())) as advance:
            for name, size in sizes.items():
                costs[name] = costs_of(load(name))
                advance(size)
        zeros = share_zeros(costs, options.sparsity)

    result = Refitted(uncalibrated={name: "no statistics" for name in chosen if name not in sizes})
    spill = Spill()
    starved = []
    with progress("Refitting", sum(sizes.values())) as advance:
        for name, size in sizes.items():
            layer = load(name)
            layout = layer.statistics.layout
            if options.pattern and not _runs_fit(layout, options.pattern[1]):
                result.uncalibrated[name] = "the pattern does not fit its inputs"
                continue
            sparse = sparsify(layer, zeros[name], _guard(layout, options.pattern))
            result.weights[name] = spill.keep(narrowed(layout.from_matrices(sparse), checkpoint[name].dtype))
            if layer.has_bias and (shift := layer.bias_shift(sparse)).any():
                bias = checkpoint[biases[name]]
                moved = bias.numpy().astype(np.float64) + shift
                result.biases[biases[name]] = spill.keep(narrowed(moved, bias.dtype))
            starved += [name] if layer.statistics.count < layout.inputs else []
            advance(size)
    if starved:
        result.notes.append(
            f"Too little data: {len(starved):,} of the layers, such as {starved[0]!r}, saw fewer vectors "
            "than they have inputs, and so were refitted with caution. Calibrate on more."
        )
    return result


def _runs_fit(layout: Layout, run: int) -> bool:
    return layout.shape[0 if layout.transposed else 1] % run == 0


def _guard(layout: Layout, pattern: tuple[int, int] | None) -> Guard | None:
    if pattern is None:
        return None
    return largest_of_runs(*pattern, stride=1 if layout.transposed else layout.inputs // layout.shape[1])


def _correctable_biases(model: Model, chosen: set[str], options: Options) -> dict[str, str]:
    """By weight, the bias of its layer, if the options let that change."""
    checkpoint = model.checkpoint
    tied = {*checkpoint.aliases, *checkpoint.aliases.values()}
    barred = chosen | tied | set(model.fixed) | named_by(checkpoint, options.exclude)
    allowed = named_by(checkpoint, options.include) or checkpoint
    return {
        weight: bias
        for weight, bias in _find_biases(model).items()
        if weight not in tied and bias in allowed and bias not in barred and is_float(checkpoint[bias].dtype)
    }


def _find_biases(model: Model) -> dict[str, str]:
    if model.format == "onnx":
        require_extra("onnx", "Pruning an ONNX model with statistics")
        from weightsmith.onnx.biases import find_biases
        from weightsmith.onnx.files import load_graph

        return find_biases(load_graph(model, weights=False).graph)
    checkpoint = model.checkpoint
    return {
        name: bias
        for name, tensor in checkpoint.items()
        if name.endswith("weight") and role_of(name, tensor) is Role.WEIGHT
        if (bias := f"{name.removesuffix('weight')}bias") in checkpoint and checkpoint[bias].ndim == 1
    }
