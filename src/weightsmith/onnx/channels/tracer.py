"""Following every layer's channels through a graph, in one pass."""

from collections import defaultdict
from collections.abc import Callable
from typing import TypeAlias

import onnx

from weightsmith.onnx.channels import layers, layouts
from weightsmith.onnx.channels.coupling import Coupling, Cut, NotFollowedError, Outputs
from weightsmith.onnx.channels.lengths import output_lengths, pin_lengths
from weightsmith.onnx.channels.static import StaticInfo
from weightsmith.onnx.graph.nodes import name_of, names_read, operator_of

Rule: TypeAlias = Callable[[Coupling, onnx.NodeProto], Outputs]

_OPERATORS: dict[Rule, str] = {
    layers.convolution: "Conv ConvTranspose",
    layers.matrix_product: "Gemm MatMul",
    layers.normalisation: "BatchNormalization InstanceNormalization",
    layers.pooling: "AveragePool GlobalAveragePool GlobalLpPool GlobalMaxPool LpPool MaxPool",
    layers.activation: (
        "Abs Cast Celu Clip Cos Dropout Elu Erf Exp Gelu HardSigmoid HardSwish Identity LeakyRelu Log Mish "
        "Neg Reciprocal Relu Selu Sigmoid Sin Softplus Softsign Sqrt Swish Tanh ThresholdedRelu "
        "com.microsoft::Gelu com.microsoft::QuickGelu"
    ),
    layers.arithmetic: "Add Div Max Mean Min Mul Pow PRelu Sub Sum",
    layers.reduction: "ReduceL1 ReduceL2 ReduceMax ReduceMean ReduceMin ReduceSum",
    layouts.concat: "Concat",
    layouts.flatten: "Flatten",
    layouts.pad: "Pad",
    layouts.reshape: "Reshape",
    layouts.resize: "Resize Upsample",
    layouts.slice_: "Slice",
    layouts.split: "Split",
    layouts.squeeze: "Squeeze",
    layouts.transpose: "Transpose",
    layouts.unsqueeze: "Unsqueeze",
}
_RULES = {operator: rule for rule, operators in _OPERATORS.items() for operator in operators.split()}
_MAKE_CHANNELS = (layers.convolution, layers.matrix_product)
_TAKE_SHAPES = (layouts.reshape, layouts.resize)

LAYER_OPERATORS = frozenset(operator for operator, rule in _RULES.items() if rule in _MAKE_CHANNELS)


def trace(model: onnx.ModelProto) -> Coupling:
    """Return how the channels of the main graph are coupled. The model is not changed."""
    coupling = Coupling(StaticInfo(model))
    for node in model.graph.node:
        first_new_span = len(coupling.spans)
        try:
            _follow(coupling, node)
        except NotFollowedError as cause:
            _pin_node(coupling, node, first_new_span, str(cause))
        except (IndexError, ValueError):  # an axis out of range or an input short: the runtime will name it
            _pin_node(coupling, node, first_new_span, "is malformed")
    for output in model.graph.output:
        ids = [length.ids for length in coupling.lengths.get(output.name, ()) if length.ids is not None]
        ids += [coupling.channels[output.name].ids] if output.name in coupling.channels else []
        # First among the reasons, since it would hold even if every operator were understood.
        coupling.pins[:0] = [(each, f"it reaches the model's output {output.name!r}") for each in ids]
    _couple_shared_weights(coupling)
    return coupling


def _follow(coupling: Coupling, node: onnx.NodeProto) -> None:
    if (lengths := output_lengths(coupling, node)) is not None:
        coupling.lengths[node.output[0]] = lengths
        return
    rule = _RULES.get(operator_of(node))
    if rule is None:
        raise NotFollowedError("is an operator that is not understood")
    carries = any(name in coupling.channels for name in node.input)
    if not (carries and rule in _TAKE_SHAPES):
        pin_lengths(coupling, node, node.input)
    if carries or rule in _MAKE_CHANNELS:
        outputs = rule(coupling, node)
        if any(coupling.static.reads(name) for name in node.output[len(outputs) :]):
            raise NotFollowedError("has a second output in use")
        coupling.channels.update(zip(node.output, outputs, strict=False))


def _pin_node(coupling: Coupling, node: onnx.NodeProto, first_new_span: int, cause: str) -> None:
    """Pin all that the node reads, in its subgraphs too, and any ids that its rule had already made."""
    names = names_read(node)
    carried = [coupling.channels[name].ids for name in names if name in coupling.channels]
    for ids in carried + coupling.spans[first_new_span:]:
        coupling.pin(ids, f"{operator_of(node)} {name_of(node)!r} {cause}")
    pin_lengths(coupling, node, names)


def _couple_shared_weights(coupling: Coupling) -> None:
    """Keep shared weights shared, since a copy for each layer could make the model larger."""
    by_weight: defaultdict[str, list[Cut]] = defaultdict(list)
    for cut in coupling.cuts:
        if cut.is_weight:
            by_weight[cut.source].append(cut)
    for name, cuts in by_weight.items():
        has_other_use = coupling.static.uses(name) > len({cut.node.output[0] for cut in cuts})
        along = {cut.axis: cut.ids for cut in cuts}
        for cut in cuts:
            coupling.tie(along[cut.axis], cut.ids)
            if has_other_use:
                coupling.pin(cut.ids, f"its weight {name!r} has another use")
