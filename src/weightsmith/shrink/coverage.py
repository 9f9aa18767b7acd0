"""How well a calibration covered a model's weights."""

from collections.abc import Mapping
from dataclasses import dataclass

from weightsmith.core.checkpoint import Checkpoint
from weightsmith.core.errors import InputError
from weightsmith.core.report import Report
from weightsmith.core.units import plural
from weightsmith.shrink.selection import select_weights
from weightsmith.shrink.statistics import LayerStatistics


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


def coverage_of(layers: Mapping[str, LayerStatistics], checkpoint: Checkpoint, label: str) -> Coverage:
    """Raises if there are no statistics at all."""
    if not layers:
        raise InputError(
            f"The data reached no linear layer, convolution or embedding of {label} with finite values, so "
            "there is nothing to calibrate. Check the data, or go without --calibration."
        )
    covered = [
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
    reached = {checkpoint.aliases.get(name, name) for name in layers}
    unreached = [name for name in select_weights(checkpoint, {}).chosen if name not in reached]
    notes = []
    if starved := [layer for layer in covered if layer.vectors < layer.inputs]:
        worst = min(starved, key=lambda layer: layer.vectors / layer.inputs)
        notes.append(
            f"Too little data for {plural(len(starved), 'layer')}: {worst.name!r} saw "
            f"{plural(worst.vectors, 'vector')} of {worst.inputs:,} inputs. Such covariances are singular "
            "and are damped heavily, so more data will do better."
        )
    if dead := [layer for layer in covered if layer.dead_inputs]:
        notes.append(
            f"Dead inputs in {plural(len(dead), 'layer')}, such as {dead[0].name!r}: "
            f"{sum(layer.dead_inputs for layer in dead):,} in all were always zero. They count as faint ones."
        )
    if unreached:
        notes.append(
            f"No statistics for {plural(len(unreached), 'weight')}, such as {unreached[0]!r}: no finite data "
            "passed through to the main output, or the operator is not covered. The data-free rule applies."
        )
    return Coverage(layers=covered, unreached=unreached, notes=notes)
