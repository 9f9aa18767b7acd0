"""From a float graph to a lowered one: calibrate, round, probe, widen, check."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx

from weightsmith.core.errors import CheckError, InputError
from weightsmith.core.progress import progress
from weightsmith.formats.model import Model
from weightsmith.onnx.calibration import gather_statistics
from weightsmith.onnx.files import load_graph
from weightsmith.onnx.precision.activations import observe
from weightsmith.onnx.precision.balancing import balance_convolutions
from weightsmith.onnx.precision.feeding import Split, made_up
from weightsmith.onnx.precision.judging import Harm, Verdict, judge
from weightsmith.onnx.precision.layers import Layer, find_layers, passed_over, site_of
from weightsmith.onnx.precision.placement import addends, carried_values
from weightsmith.onnx.precision.plan import Plan
from weightsmith.onnx.precision.preparing import prepare
from weightsmith.onnx.precision.probing import Fragility, probe
from weightsmith.onnx.precision.rounding import Form
from weightsmith.onnx.precision.widening import Step, affordable_steps, all_steps, fewest_steps, forms_after
from weightsmith.onnx.precision.writing import write_model
from weightsmith.onnx.running import Session
from weightsmith.onnx.samples import Samples
from weightsmith.shrink.budget import Budget
from weightsmith.storage.locations import Location

# How much to fear clipping. The first serves until the outputs decide. Bolder ranges often win on the inputs
# that they were fitted to, and then lose on others.
_CAUTIONS = (256.0, 2048.0, math.inf)
_BATCHES_FOR_CAUTION = 12


@dataclass(frozen=True)
class Outcome:
    """What became of one layer. There is a reason if it is wider than was asked for."""

    name: str
    weights: int
    form: Form
    reason: str | None


@dataclass(frozen=True)
class Lowering:
    model: onnx.ModelProto
    layers: list[Outcome]
    verdict: Verdict | None  # without inputs, only its times mean anything
    notes: list[str]


def lower_precision(
    source: Model,
    precision: str,
    inputs: Location | None,
    budget: Budget | None,
    exact: Mapping[str, str],
    threads: int,
) -> Lowering:
    """Lower a model to "int8" or "int4". Raises CheckError if no choice of layers meets the budget.

    `exact` has the reason for each weight that is to stay in float.
    """
    model = prepare(load_graph(source), source.label, exact)
    layers = find_layers(model.graph)
    left = passed_over(model.graph, layers)
    if not layers:
        causes = "".join(f" For {name!r}, {reason}." for name, (_, reason) in list(left.items())[:2])
        raise InputError(
            f"{source.label} has no Conv, Gemm, MatMul or embedding whose weights can be quantised.{causes} "
            "Export it with constant float32 weights, or make it smaller with `weightsmith pack`."
        )
    if all(layer.weight in exact for layer in layers):
        raise InputError(
            f"--include and --exclude leave no layer of {source.label} to quantise. They match the names of "
            f"weights, such as {layers[0].weight!r}."
        )
    others = [Outcome(name, size, Form.FLOAT, reason) for name, (size, reason) in left.items()]
    if inputs is None:
        return _without_inputs(source, Plan(model, layers, precision, exact, {}, None), others, threads)

    original = Session(source, threads=threads)
    samples = Samples(inputs, original)
    split = Split(samples)
    notes = [f"The model takes no input named {name!r}." for name in samples.unused]
    if budget:
        _check_budget_applies(budget, split, original, str(inputs))
    if not split.holds_out:
        notes.append("With one batch of inputs none is held out, so expect more drift on others. Give more.")
    plan = _calibrate(model, layers, precision, exact, split, threads, source.label)
    fragilities = probe(plan, split, original, _CAUTIONS[0], threads)
    steps: Sequence[Step] = affordable_steps(plan, fragilities)
    caution = _choose_caution(plan, forms_after(plan, steps), split, original, threads)
    verdicts: dict[int, Verdict] = {}

    def check(steps: Sequence[Step]) -> Verdict:
        if len(steps) not in verdicts:
            lowered = _start(write_model(plan, forms_after(plan, steps), caution), original.label, threads)
            verdicts[len(steps)] = judge(original, lowered, split.held_out())
        return verdicts[len(steps)]

    if budget:
        found = fewest_steps(all_steps(plan, fragilities), lambda steps: budget.is_met(check(steps).outputs))
        if found is None:
            raise CheckError(
                f"{source.label} does not meet the budget {budget} with any layer in {precision}, so nothing "
                "was written. Raise the budget, or run without one to see what drift to expect."
            )
        steps = found
    forms = forms_after(plan, steps)
    outcomes = [_outcome(plan, layer, form, _reason(layer, fragilities)) for layer, form in forms.items()]
    return Lowering(write_model(plan, forms, caution), outcomes + others, check(steps), notes)


def _without_inputs(source: Model, plan: Plan, others: list[Outcome], threads: int) -> Lowering:
    forms = forms_after(plan, [])
    tied = [layer for layer, form in forms.items() if form is Form.INT4 and layer.lookups and layer.products]
    forms |= dict.fromkeys(tied, Form.INT8_BLOCKS)
    _round_all(plan, forms)
    model = write_model(plan, forms, math.inf)
    reason = "it is both an embedding and an output layer, so its error counts twice"
    outcomes = [_outcome(plan, layer, form, reason) for layer, form in forms.items()] + others
    try:
        original = Session(source, threads=threads)
    except InputError as error:  # a custom operator, perhaps, which saving allows for
        return Lowering(model, outcomes, None, [f"Speed was not measured. {error}"])
    batches = made_up(original)
    verdict = judge(original, _start(model, source.label, threads), batches) if batches else None
    return Lowering(model, outcomes, verdict, [])


def _check_budget_applies(budget: Budget, split: Split, original: Session, label: str) -> None:
    if not split.holds_out:
        raise InputError(
            f"{label} holds one batch, and --budget needs others to hold out. Give more samples."
        )
    # This raises if the budget bounds none of the outputs, which is better known before the long work.
    budget.spent(judge(original, original, split.calibration("Checking", 1)).outputs)


def _calibrate(
    model: onnx.ModelProto,
    layers: list[Layer],
    precision: str,
    exact: Mapping[str, str],
    split: Split,
    threads: int,
    label: str,
) -> Plan:
    peaks = None
    if precision == "int8":
        sites = {site_of(layer, product) for layer in layers for product in layer.products}
        carried = carried_values(model.graph, layers)
        sites |= {(name, 1) for name in carried}
        peaks = observe(
            model, sites, addends(model.graph, carried), split.calibration("Finding ranges"), threads, label
        )
        model, peaks = balance_convolutions(
            model, [each for each in layers if each.weight not in exact], peaks
        )
        layers = find_layers(model.graph)
    statistics = gather_statistics(model, split.calibration("Calibrating"), threads=threads, label=label)
    plan = Plan(model, layers, precision, exact, statistics, peaks)
    forms = forms_after(plan, [])
    if all(form is Form.FLOAT for form in forms.values()):
        raise InputError(
            f"On these inputs, every layer of {label} meets NaN, infinity or values too large to square, so "
            "no range can be chosen. Check how the inputs are scaled, or quantise without --inputs."
        )
    _round_all(plan, forms)
    return plan


def _round_all(plan: Plan, forms: Mapping[Layer, Form]) -> None:
    with progress("Rounding", sum(layer.size for layer in forms)) as advance:
        for layer, form in forms.items():
            if form is not Form.FLOAT:
                plan.codes(layer, form)
            advance(layer.size)


def _choose_caution(
    plan: Plan, forms: Mapping[Layer, Form], split: Split, original: Session, threads: int
) -> float:
    """How much clipping the model's own outputs favour."""
    if Form.INT8 not in forms.values():
        return _CAUTIONS[0]
    sessions = [_start(write_model(plan, forms, caution), original.label, threads) for caution in _CAUTIONS]
    harms = np.zeros(len(sessions))
    for batch in split.calibration("Trying ranges", _BATCHES_FOR_CAUTION):
        harm = Harm(original.run(batch.feeds), batch)
        harms += [harm.of(session.run(batch.feeds)) for session in sessions]
    return _CAUTIONS[int(harms.argmin())]


def _start(model: onnx.ModelProto, label: str, threads: int) -> Session:
    return Session(model, threads=threads, label=f"Nothing was written, because the quantised {label}")


def _reason(layer: Layer, fragilities: Mapping[Layer, Fragility]) -> str:
    if layer not in fragilities:
        return "its activations were empty or not finite on these inputs"
    share = fragilities[layer].harm / (sum(each.harm for each in fragilities.values()) or 1)
    return f"at its narrowest it caused {share:.1%} of the drift"


def _outcome(plan: Plan, layer: Layer, form: Form, reason: str) -> Outcome:
    if form is Form.FLOAT or form is not plan.ladders[layer][0]:
        return Outcome(layer.name, layer.size, form, plan.exact.get(layer.weight, reason))
    if plan.precision == "int4" and form is Form.INT8_WEIGHTS:
        cause = (
            "there is no int4 kernel for a Conv" if layer.is_conv else "its rows are not whole blocks of 32"
        )
        return Outcome(layer.name, layer.size, form, cause)
    return Outcome(layer.name, layer.size, form, None)
