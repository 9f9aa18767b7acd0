"""From a float32 graph to a float16 one: measure ranges, convert, and widen what still drifts too far."""

import math
from collections.abc import Collection, Container, Sequence
from functools import cache, partial

import numpy as np
import onnx

from weightsmith.core.errors import CheckError, InputError
from weightsmith.core.progress import announced
from weightsmith.onnx.float16.ranges import measure_extents
from weightsmith.onnx.float16.rules import Survey, float32_nodes
from weightsmith.onnx.float16.writer import write_float16
from weightsmith.onnx.graph.nodes import STANDARD_DOMAINS, name_of, operator_of, subgraphs
from weightsmith.onnx.graph.shapes import element_types
from weightsmith.onnx.precision.report import Float32Node
from weightsmith.onnx.precision.request import Lowered, Request
from weightsmith.onnx.runtime.jury import Jury
from weightsmith.onnx.runtime.sessions import Session
from weightsmith.quant.allocate import Candidate, Candidates, LayerChoice, Upgrade, fewest_upgrades
from weightsmith.shrink.budget import Budget
from weightsmith.shrink.drift import Run

_STRETCHES = 24  # of nodes, each of which is tried alone
_BATCHES = 4
# More loss than this is no longer plain rounding. It is a relative error of 3%, or a KL of 0.001.
_TOLERATED_LOSS = 1e-3
_FRAGILE = "its part of the graph caused much of the drift"


def lower_to_float16(model: onnx.ModelProto, label: str, request: Request, jury: Jury | None) -> Lowered:
    """For a model in normal precision. Raises CheckError if only float32 meets the budget."""
    survey = Survey(model, _types(model, request.threads))
    if not any(survey.readers[name] for name in survey.tensors):
        raise InputError(f"{label} has no float32 weights, so there is nothing to convert to float16.")
    batches = jury.split.calibration("Finding ranges") if jury else ()
    extents = measure_extents(model, survey.floats, batches, jury.original) if jury else {}
    exact = {**survey.unfit_tensors, **request.exact}
    wide = float32_nodes(survey, extents)
    for key, node in survey.nodes.items():
        excluded = (request.exact.get(name) for name in node.input if name in survey.tensors)
        if why := request.exact_nodes.get(name_of(node)) or next(filter(None, excluded), None):
            wide[key] = why
    if len(wide) == len(survey.nodes) and not _is_smaller(survey, exact):
        raise InputError(f"No node of {label} can be float16: {next(iter(wide.values()))}.")
    run = None
    if jury:
        nodes, weights, run = _fragile_parts(survey, wide, exact, request.budget, jury)
        wide, exact = dict.fromkeys(nodes, _FRAGILE) | wide, dict.fromkeys(weights, _FRAGILE) | exact
    layers = [
        LayerChoice(
            name=name_of(survey.nodes[readers[0]]),
            weights=math.prod(tensor.dims),
            precision="float" if name in exact else "float16",
            reason=exact.get(name),
        )
        for name, tensor in survey.tensors.items()
        if (readers := survey.readers[name]) and len(tensor.dims) > 1 < max(tensor.dims)
    ]
    listed = [
        Float32Node(name=name_of(node), operator=operator_of(node), reason=wide[key])
        for key, node in survey.nodes.items()
        if key in wide and node.op_type != "Constant" and not any(subgraphs(node))
    ]
    return Lowered(write_float16(survey, wide, exact), layers, listed, run=run)


def _types(model: onnx.ModelProto, threads: int) -> dict[str, int]:
    """Only the runtime knows what its own operators give."""
    types = element_types(model)
    custom = [
        name for node in model.graph.node if node.domain not in STANDARD_DOMAINS for name in node.output
    ]
    if not (unknown := [name for name in custom if name and name not in types]):
        return types
    told = Session(model, threads=threads).variant(model, unknown).element_types()
    model.graph.value_info.extend(
        onnx.helper.make_tensor_value_info(n, told[n], None) for n in unknown if n in told
    )
    return element_types(model)


def _weights_of(survey: Survey, keys: Collection[str]) -> set[str]:
    return {name for key in keys for name in survey.nodes[key].input if name in survey.tensors}


def _fragile_parts(
    survey: Survey, wide: Collection[str], exact: Collection[str], budget: Budget | None, jury: Jury
) -> tuple[list[str], set[str], Run]:
    """The fewest nodes and weights that must be float32 as well, and the held-out run with those.

    Nodes are widened in stretches. A stretch first computes in float32, and then keeps its weights in that
    too.
    """
    keys = [key for key in survey.nodes if key not in wide or _weights_of(survey, [key]).difference(exact)]
    stretches = [part.tolist() for part in np.array_split(keys, min(_STRETCHES, len(keys)))]

    def parts(options: Sequence[int]) -> tuple[list[str], set[str]]:
        nodes, whole = (
            [key for own, option in zip(stretches, options, strict=True) if option >= least for key in own]
            for least in (1, 2)
        )
        return nodes, _weights_of(survey, whole)

    def session(options: Sequence[int]) -> Session:
        nodes, weights = parts(options)
        return jury.original.variant(write_float16(survey, {*wide, *nodes}, {*exact, *weights}))

    def options_after(upgrades: Sequence[Upgrade[int]]) -> tuple[int, ...]:
        return tuple(max((each.option for each in upgrades if each.key == n), default=0) for n in numbers)

    judged = cache(lambda options: jury.judge(session(options)))
    loss = cache(lambda options: jury.loss(session(options), "Trying", _BATCHES))

    def meets(upgrades: Sequence[Upgrade[int]], tolerated: float = _TOLERATED_LOSS) -> bool:
        options = options_after(upgrades)
        return budget.is_met(judged(options)) if budget else loss(options) <= tolerated

    def candidates_of(number: int) -> Candidates[int]:
        """The loss of each option, with all the other stretches exact."""
        losses = [loss(tuple(option if n == number else 2 for n in numbers)) for option in (0, 1)]
        return Candidates([Candidate(0, 16, losses[0]), Candidate(1, 16, losses[1]), Candidate(2, 32, 0)], 0)

    numbers = range(len(stretches))
    found: Sequence[Upgrade[int]] | None = []
    if not meets([]):
        candidates = {
            number: candidates_of(number) for number in announced("Probing layers", numbers, len(numbers))
        }
        # Where every stretch does its share of the loss, float32 for a few is no remedy.
        shared = (
            2 * len(candidates) * float(np.median([each.options[0].loss for each in candidates.values()]))
        )
        found = fewest_upgrades(candidates, partial(meets, tolerated=max(_TOLERATED_LOSS, shared)))
    options = options_after(found or ())
    if budget and (found is None or (all(options) and not _is_smaller(survey, {*exact, *parts(options)[1]}))):
        raise CheckError(
            f"{jury.original.label} does not meet the budget {budget} with any part in float16, so nothing "
            "was written. Raise the budget, or run without one to see what drift to expect."
        )
    return *parts(options), judged(options)


def _is_smaller(survey: Survey, exact: Container[str]) -> bool:
    return any(survey.is_weight(name) and name not in exact for name in survey.tensors)
