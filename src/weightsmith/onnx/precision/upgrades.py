"""What each higher precision gains and costs in onnxruntime, and how much a model may spend on them."""

from collections.abc import Mapping

from weightsmith.onnx.graph.layers import Layer
from weightsmith.onnx.precision.layer_losses import LayerLoss
from weightsmith.onnx.precision.plan import Part, Plan
from weightsmith.onnx.precision.precisions import Precision
from weightsmith.quant.allocate import Candidate, Candidates, Upgrade, affordable_upgrades

# Rough shares of a layer's loss that are left in its second precision.
_LOSS_LEFT = {Precision.INT8_WEIGHTS: 1 / 16, Precision.INT8_BLOCKS: 1 / 128, Precision.FLOAT: 0.0}
# A layer that does this much loss alone is upgraded whatever that costs.
_RUINOUS = {"int8": 0.02, "int4": 0.5}
# What upgrades may cost when there is no budget.
_SPARE_BITS = {"int8": 1.0, "int4": 0.4}  # for each weight of the model
_SPARE_TABLE_BITS = 4.0  # for each weight of an embedding table, which plain int4 leaves in float
_SPARE_MACS = 0.03  # the share of the work that may move from integers to float
_FLOAT_SLOWDOWN = 3.5  # over int8, with VNNI
_COST_OF_FLOAT_INPUTS = 0.06  # as a share of that of float: the runtime still multiplies integers
# Around a float Conv, each value changes its type and its order in memory, and then changes back.
_MACS_TO_CONVERT = 200


def candidates_of(plan: Plan, losses: Mapping[Part, LayerLoss]) -> dict[Part, Candidates[Precision]]:
    candidates = {}
    for part, layer_loss in losses.items():
        lowest, *higher = plan.precisions[part]
        is_converted = isinstance(part, str) or part.is_conv
        in_float = layer_loss.macs + (_MACS_TO_CONVERT * layer_loss.outputs if is_converted else 0)
        float_inputs = in_float if plan.symmetric else layer_loss.macs * _COST_OF_FLOAT_INPUTS
        float_macs = {Precision.FLOAT: in_float, Precision.INT8_WEIGHTS: float_inputs}
        options = [
            Candidate(
                precision,
                precision.bits,
                layer_loss.loss * _LOSS_LEFT[precision],
                _FLOAT_SLOWDOWN * float_macs.get(precision, 0),
            )
            for precision in higher
        ]
        weights = 0 if isinstance(part, str) else part.size
        work = layer_loss.macs if weights else in_float
        candidates[part] = Candidates(
            [Candidate(lowest, lowest.bits, layer_loss.loss), *options], weights, work
        )
    return candidates


def default_upgrades(candidates: Mapping[Part, Candidates[Precision]], precision: str) -> list[Upgrade[Part]]:
    layers = [part for part in candidates if isinstance(part, Layer)]
    bits = _SPARE_BITS[precision] * sum(layer.size for layer in layers)
    if precision == "int4":
        bits += _SPARE_TABLE_BITS * sum(layer.size for layer in layers if layer.lookups)
    return affordable_upgrades(
        candidates, spare_bits=bits, spare_work=_FLOAT_SLOWDOWN * _SPARE_MACS, ruinous=_RUINOUS[precision]
    )
