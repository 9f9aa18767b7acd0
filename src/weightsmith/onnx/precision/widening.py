"""Choosing which layers get a wider form than the narrowest."""

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

from weightsmith.onnx.precision.layers import Layer
from weightsmith.onnx.precision.plan import Plan
from weightsmith.onnx.precision.probing import Fragility
from weightsmith.onnx.precision.rounding import Form

# Rough shares of a layer's harm that are left in its second form.
_HARM_LEFT = {Form.INT8_WEIGHTS: 1 / 16, Form.INT8_BLOCKS: 1 / 128, Form.FLOAT: 0.0}
# A layer that does this much harm alone is widened whatever that costs.
_RUINOUS = {"int8": 0.02, "int4": 0.5}
_NEGLIGIBLE_SHARE = 0.002

# What widening may cost when there is no budget.
_SPARE_BITS = {"int8": 1.0, "int4": 0.4}  # for each weight of the model
_SPARE_TABLE_BITS = 4.0  # for each weight of an embedding table, which plain int4 leaves in float
_SPARE_MACS = 0.03  # the share of the work that may move from integers to float
_FLOAT_SLOWDOWN = 3.5  # over int8, with VNNI
_COST_OF_FLOAT_INPUTS = 0.06  # as a share of that of float: the runtime still multiplies integers
# Around a float Conv, each value changes its type and its order in memory, and then changes back.
_MACS_TO_CONVERT = 200


@dataclass(frozen=True)
class Step:
    """Moving a layer from one form to the next."""

    layer: Layer
    before: Form
    after: Form
    gain: float  # the harm that it removes
    macs: int
    outputs: int

    @property
    def bits(self) -> int:
        return self.layer.size * (self.after.bits - self.before.bits)

    @property
    def float_macs(self) -> float:
        if self.after is Form.FLOAT:
            return self.macs + (_MACS_TO_CONVERT * self.outputs if self.layer.is_conv else 0)
        return self.macs * _COST_OF_FLOAT_INPUTS if self.after is Form.INT8_WEIGHTS else 0


def forms_after(plan: Plan, steps: Sequence[Step]) -> dict[Layer, Form]:
    narrowest = {layer: ladder[0] for layer, ladder in plan.ladders.items()}
    return narrowest | {step.layer: step.after for step in steps}


def all_steps(plan: Plan, fragilities: Mapping[Layer, Fragility]) -> list[Step]:
    """Every step, the largest gain first. Those of one layer are in the order of its ladder."""
    steps = []
    for layer, fragility in fragilities.items():
        ladder, harm = plan.ladders[layer], fragility.harm
        for before, after in pairwise(ladder):
            left = fragility.harm * _HARM_LEFT[after]
            steps.append(Step(layer, before, after, harm - left, fragility.macs, fragility.outputs))
            harm = left
    return sorted(steps, key=lambda step: -step.gain)


def affordable_steps(plan: Plan, fragilities: Mapping[Layer, Fragility]) -> list[Step]:
    """The steps that remove more than their layer's share of the harm, for little size and speed."""
    steps = all_steps(plan, fragilities)
    taken = [step for step in steps if step.gain > _RUINOUS[plan.precision]]
    if all(form is Form.FLOAT for form in forms_after(plan, taken).values()):
        taken = []
    rest = steps[len(taken) :]
    harm = sum(step.gain for step in rest)
    weights = sum(layer.size for layer in fragilities)
    macs = sum(each.macs for each in fragilities.values()) or 1
    spare_bits, spare_macs = _SPARE_BITS[plan.precision] * weights, _SPARE_MACS * macs
    if plan.precision == "int4":
        spare_bits += _SPARE_TABLE_BITS * sum(layer.size for layer in fragilities if layer.lookups)

    def cost(step: Step) -> float:
        return max(step.bits / spare_bits, step.float_macs / spare_macs, 1e-9)

    forms, bits, float_macs = forms_after(plan, taken), 0, 0.0
    for step in sorted(rest, key=lambda step: -step.gain / cost(step)):
        share = step.layer.size / weights if step.bits else step.macs / macs
        share = max(share, _FLOAT_SLOWDOWN * step.float_macs / macs)
        is_fragile = step.gain > harm * max(share, _NEGLIGIBLE_SHARE)
        fits = bits + step.bits <= spare_bits and float_macs + step.float_macs <= spare_macs
        if is_fragile and fits and forms[step.layer] is step.before:
            taken.append(step)
            forms[step.layer] = step.after
            bits, float_macs = bits + step.bits, float_macs + step.float_macs
    return taken


def fewest_steps(steps: Sequence[Step], meets: Callable[[Sequence[Step]], bool]) -> Sequence[Step] | None:
    """The shortest start of `steps` that `meets` accepts, by bisection. All of them would lower nothing."""
    if meets(steps[:0]):
        return steps[:0]
    count = bisect_left(range(len(steps)), True, lo=1, key=lambda count: meets(steps[:count]))
    return steps[:count] if count < len(steps) else None
