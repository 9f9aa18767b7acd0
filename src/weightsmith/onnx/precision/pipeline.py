"""From a float graph to one in int8 or int4: calibrate, round, choose precisions, evaluate."""

import math
from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import cast

import onnx

from weightsmith.core.errors import CheckError, InputError
from weightsmith.core.notes import note
from weightsmith.core.progress import announced
from weightsmith.core.units import plural
from weightsmith.evaluation.outputs import Run
from weightsmith.evaluation.search import by_bisection, search_budget
from weightsmith.onnx.graph.index import GraphIndex
from weightsmith.onnx.graph.layers import Layer
from weightsmith.onnx.measure.statistics import WIDE, gather_statistics
from weightsmith.onnx.precision.activations import Peaks, Site, observe, site_of
from weightsmith.onnx.precision.balance import balance_convolutions
from weightsmith.onnx.precision.eligible import lowerable_layers, passed_over
from weightsmith.onnx.precision.layer_losses import LayerLoss, estimate_losses, measure_losses
from weightsmith.onnx.precision.placement import addends, carried_values
from weightsmith.onnx.precision.plan import Part, Plan
from weightsmith.onnx.precision.precisions import Precision
from weightsmith.onnx.precision.request import Lowered, Request
from weightsmith.onnx.precision.symmetric import OperatorCoverage, with_own_operands
from weightsmith.onnx.precision.upgrades import candidates_of, default_upgrades
from weightsmith.onnx.precision.writer import write_model
from weightsmith.onnx.runtime.evaluators import HeldOutEvaluator
from weightsmith.onnx.runtime.sessions import Session
from weightsmith.quant.allocate import LayerChoice, Upgrade, choices_after, upgrade_steps
from weightsmith.quant.statistics import LayerStatistics

# How much to fear clipping. The first serves until the outputs decide. Bolder ranges often win on the inputs
# that they were fitted to, and then lose on others.
_CLIP_COSTS = (256.0, 2048.0, math.inf)
_BATCHES_FOR_CLIP_COST = 12
_LARGEST_HESSIAN = 128  # times the size of its weight, if it is wide: more is not worth the time and memory


def lower_to_integers(
    model: onnx.ModelProto, label: str, request: Request, evaluator: HeldOutEvaluator | None
) -> Lowered:
    """Lower a model in normal form. Raises CheckError if no choice of layers meets the budget."""
    index = GraphIndex(model.graph)
    layers = lowerable_layers(index)
    left = passed_over(index, layers)
    if not layers:
        causes = "".join(f" For {name!r}, {reason}." for name, (_, reason) in list(left.items())[:2])
        raise InputError(
            f"{label} has no Conv, Gemm, MatMul or embedding whose weights can be quantised.{causes} "
            "Export it with constant float32 weights, or make it smaller with `weightsmith pack`."
        )
    if all(layer.weight in request.exact for layer in layers):
        raise InputError(
            f"--include and --exclude leave no layer of {label} to quantise. They match the names of "
            f"weights and nodes, such as {layers[0].weight!r}."
        )
    lowered = (
        _with_inputs(model, request, evaluator) if evaluator else _without_inputs(model, layers, request)
    )
    others = [
        LayerChoice(name=name, weights=size, precision=Precision.FLOAT.value, reason=why)
        for name, (size, why) in left.items()
    ]
    return replace(lowered, layers=lowered.layers + others)


def _with_inputs(model: onnx.ModelProto, request: Request, evaluator: HeldOutEvaluator) -> Lowered:
    plan = _calibrate(with_own_operands(model) if request.symmetric else model, request, evaluator)
    losses = measure_losses(plan, evaluator, _CLIP_COSTS[0])
    candidates = candidates_of(plan, losses)
    upgrades: Sequence[Upgrade[Part]] = default_upgrades(candidates, request.precision)

    def precisions_after(upgrades: Sequence[Upgrade[Part]]) -> dict[Part, Precision]:
        return plan.lowest | choices_after(candidates, upgrades)

    def session(upgrades: Sequence[Upgrade[Part]], clip_cost: float) -> Session:
        tried = write_model(plan, precisions_after(upgrades), clip_cost)
        return evaluator.original.variant(tried, fused=not request.symmetric)

    def attempt(upgrades: Sequence[Upgrade[Part]]) -> tuple[dict[Part, Precision], Run]:
        return precisions_after(upgrades), evaluator.evaluate(session(upgrades, clip_cost))

    clip_cost = _CLIP_COSTS[0]
    if Precision.INT8 in plan.lowest.values():  # how much clipping the model's own outputs favour
        clip_cost = min(
            _CLIP_COSTS,
            key=lambda cost: evaluator.loss(session(upgrades, cost), "Trying ranges", _BATCHES_FOR_CLIP_COST),
        )
    if budget := request.budget:
        search = search_budget(budget, partial(by_bisection, upgrade_steps(candidates)), attempt)
        precisions, run = search.best.result, search.best.run
        if not search.is_met or all(precisions[each] is Precision.FLOAT for each in plan.layers):
            raise CheckError(
                f"{evaluator.original.label} does not meet the budget {budget} with any layer in "
                f"{request.precision}, so nothing was written. Raise the budget, or run without one to see "
                "what output error to expect."
            )
    else:
        precisions, run = attempt(upgrades)
    why = "its activations were empty or not finite on these inputs"
    lowered = replace(_lowered(plan, precisions, clip_cost, losses, why), run=run)
    if unseen := [
        each.weight for each in plan.layers if each.others and each in losses and not losses[each].loss
    ]:
        note(
            f"The samples that were probed do not reach {plural(len(unseen), 'weight')}, such as "
            f"{unseen[0]!r}, so the error of that branch may be unmeasured."
        )
    return lowered


def _without_inputs(model: onnx.ModelProto, layers: list[Layer], request: Request) -> Lowered:
    plan = Plan(model, layers, request, request.statistics, None)
    tied = [each for each in layers if plan.lowest[each] is Precision.INT4 and each.lookups and each.products]
    plan.lowest |= dict.fromkeys(tied, Precision.INT8_BLOCKS)
    _round_all(plan)
    losses = {layer: each for layer, each in estimate_losses(plan).items() if layer not in tied}
    candidates = candidates_of(plan, losses)
    precisions = plan.lowest | choices_after(candidates, default_upgrades(candidates, request.precision))
    why = "it is both an embedding and an output layer, so its error counts twice"
    return _lowered(plan, precisions, math.inf, losses, why)


def _calibrate(model: onnx.ModelProto, request: Request, evaluator: HeldOutEvaluator) -> Plan:
    layers, peaks = lowerable_layers(GraphIndex(model.graph)), None
    if request.precision == "int8":
        peaks = _observe(model, layers, request, evaluator, None)
        # A weight that this changes gets a new name, and so new statistics.
        free = [
            layer for layer in layers if layer.weight not in request.exact and not layer.is_transposed_conv
        ]
        model, peaks = balance_convolutions(model, free, peaks)
        layers = lowerable_layers(GraphIndex(model.graph))
        if request.symmetric:
            peaks = _observe(model, layers, request, evaluator, OperatorCoverage(model, layers, request))
    unknown = [
        layer
        for layer in layers
        if layer.weight not in request.statistics and layer.weight not in request.exact
        if layer.layout.inputs <= max(WIDE, _LARGEST_HESSIAN * layer.layout.outputs)
    ]
    gathered = gather_statistics(
        model, unknown, evaluator.split.calibration("Calibrating"), evaluator.original
    )
    statistics = ChainMap(gathered, cast(dict[str, LayerStatistics], request.statistics))
    plan = Plan(model, layers, request, statistics, peaks)
    if all(plan.lowest[layer] is Precision.FLOAT for layer in layers):
        raise InputError(
            f"On these inputs, every layer of {evaluator.original.label} meets NaN, infinity or values too "
            "large to square, so no range can be chosen. Check how the inputs are scaled, or quantise "
            "without --inputs."
        )
    _round_all(plan)
    return plan


def _observe(
    model: onnx.ModelProto,
    layers: list[Layer],
    request: Request,
    evaluator: HeldOutEvaluator,
    coverage: OperatorCoverage | None,
) -> dict[Site, Peaks]:
    index = GraphIndex(model.graph)
    carried = coverage.carried(layers, lambda name: True) if coverage else carried_values(index, layers)
    sites = {site_of(layer, product) for layer in layers for product in layer.products}
    sites |= {coverage.site_of(name) if coverage else (name, 1) for name in carried}
    batches = evaluator.split.calibration("Finding ranges")
    return observe(model, sites, addends(index, carried), batches, evaluator.original, request.symmetric)


def _round_all(plan: Plan) -> None:
    total = sum(layer.size for layer in plan.layers)
    for layer in announced("Rounding", plan.layers, total, lambda layer: layer.size):
        if plan.lowest[layer] is not Precision.FLOAT:
            plan.codes(layer, plan.lowest[layer])


def _lowered(
    plan: Plan,
    precisions: Mapping[Part, Precision],
    clip_cost: float,
    losses: Mapping[Part, LayerLoss],
    otherwise: str,
) -> Lowered:
    """Write the model. `otherwise` is why a layer that has no measured loss is kept in higher precision."""
    total = sum(each.loss for each in losses.values()) or 1

    def reason(layer: Layer, precision: Precision) -> str | None:
        if precision is Precision.FLOAT or precision is not plan.precisions[layer][0]:
            if layer not in losses:
                return plan.exact.get(layer.weight, otherwise)
            own, lowest = losses[layer], plan.lowest[layer].value
            if own.reshapes:
                return f"in {lowest} it changed the shape of an output"
            return f"in {lowest} it caused {own.loss / total:.1%} of the output error"
        if precision is not Precision.INT8_WEIGHTS:
            return None
        if layer.others:
            return "there is no integer kernel for where or how it is read"
        if plan.precision != "int4":
            return None
        return "there is no int4 kernel for a Conv" if layer.is_conv else "its rows are no whole blocks of 32"

    choices = [
        LayerChoice(
            name=each.name,
            weights=each.size,
            precision=precisions[each].value,
            reason=reason(each, precisions[each]),
        )
        for each in plan.layers
    ]
    uncalibrated = [layer.name for layer in plan.uncalibrated(precisions)]
    return Lowered(
        write_model(plan, precisions, clip_cost), choices, plan.float32_nodes(precisions), uncalibrated
    )
