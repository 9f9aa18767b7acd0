"""How well a calibration covered a model's weights."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from weightsmith.core.checkpoint import Checkpoint
from weightsmith.core.dtypes import is_float
from weightsmith.core.errors import InputError
from weightsmith.core.notes import note
from weightsmith.core.report import Report
from weightsmith.core.roles import WEIGHT_ROLES, role_of
from weightsmith.core.tensor import Tensor
from weightsmith.core.units import plural
from weightsmith.quant.statistics import LayerStatistics


@dataclass(frozen=True, kw_only=True)
class CoveredLayer:
    name: str
    inputs: int
    outputs: int
    vectors: int  # of inputs, that were seen
    dead_inputs: int
    has_sensitivity: bool


@dataclass(frozen=True, kw_only=True)
class Coverage(Report):
    """`unreached` are the weights with no statistics, which are left to the data-free rule."""

    layers: list[CoveredLayer]
    unreached: list[str]


@dataclass(frozen=True)
class Calibrated:
    """Statistics that have been gathered, as the parts of a file that is yet to be joined."""

    coverage: Coverage
    parts: list[Checkpoint]
    identities: Mapping[str, object]  # of the weights that they were made from
    data: str  # a label of what the model was really run on
    samples: int  # for text, its windows
    tokens: int | None


def covered_layers(layers: Mapping[str, LayerStatistics]) -> list[CoveredLayer]:
    return [
        CoveredLayer(
            name=name,
            inputs=layer.layout.inputs,
            outputs=layer.layout.groups * layer.layout.outputs,
            vectors=layer.count,
            dead_inputs=layer.dead_inputs,
            has_sensitivity=layer.sensitivity is not None,
        )
        for name, layer in layers.items()
    ]


def first_with_nan(tensors: Mapping[str, Tensor]) -> str | None:
    floats = (name for name, tensor in tensors.items() if is_float(tensor.dtype))
    with np.errstate(invalid="ignore"):
        return next(
            (name for name in floats if any(np.isnan(each).any() for each in tensors[name].chunks())), None
        )


def coverage_of(covered: list[CoveredLayer], checkpoint: Checkpoint, label: str) -> Coverage:
    """Report which weights have statistics. Raises if none has."""
    if not covered:
        broken = first_with_nan(checkpoint)
        remedy = f"Its tensor {broken!r} holds NaN: repair that" if broken else "Check the data"
        raise InputError(
            f"The data reached no linear layer, convolution or embedding of {label} with finite values, so "
            f"there is nothing to calibrate. {remedy}, or go without --calibration."
        )
    reached = {checkpoint.aliases.get(layer.name, layer.name) for layer in covered}
    unreached = [
        name
        for name, tensor in checkpoint.distinct().items()
        if name not in reached
        and tensor.size
        and is_float(tensor.dtype)
        and role_of(name, tensor) in WEIGHT_ROLES
    ]
    if starved := [layer for layer in covered if layer.vectors < layer.inputs]:
        worst = min(starved, key=lambda layer: layer.vectors / layer.inputs)
        note(
            f"Too little data for {plural(len(starved), 'layer')}: {worst.name!r} saw "
            f"{plural(worst.vectors, 'vector')} of {worst.inputs:,} inputs. Such Hessians are singular "
            "and are damped heavily, so more data will do better."
        )
    if dead := [layer for layer in covered if layer.dead_inputs]:
        note(
            f"Dead inputs in {plural(len(dead), 'layer')}, such as {dead[0].name!r}: "
            f"{sum(layer.dead_inputs for layer in dead):,} in all were always zero. They count as faint ones."
        )
    if unreached:
        note(
            f"No statistics for {plural(len(unreached), 'weight')}, such as {unreached[0]!r}: the main "
            "output does not depend on them, or their operator is not covered. Any that are quantised or "
            "pruned go by the data-free rule."
        )
        if broken := first_with_nan(checkpoint):
            note(f"The tensor {broken!r} holds NaN, which spoils all that is computed from it.")
    return Coverage(layers=covered, unreached=unreached)
