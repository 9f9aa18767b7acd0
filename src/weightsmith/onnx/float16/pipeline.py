"""From a float32 graph to a float16 one: measure ranges, convert, and keep sensitive parts in float32."""

import math
from collections.abc import Collection, Container, Sequence
from functools import cache, partial

import numpy as np
import onnx

from weightsmith.core.errors import CheckError, InputError
from weightsmith.core.progress import announced
from weightsmith.evaluation.budget import Budget
from weightsmith.evaluation.outputs import Run
from weightsmith.evaluation.search import by_bisection, search_budget
from weightsmith.onnx.float16.ranges import measure_extents
from weightsmith.onnx.float16.rules import Survey, float32_nodes
from weightsmith.onnx.float16.writer import write_float16
from weightsmith.onnx.graph.nodes import STANDARD_DOMAINS, name_of, operator_of, subgraphs
from weightsmith.onnx.graph.shapes import element_types
from weightsmith.onnx.precision.report import Float32Node
from weightsmith.onnx.precision.request import Lowered, Request
from weightsmith.onnx.runtime.evaluators import HeldOutEvaluator
from weightsmith.onnx.runtime.sessions import Session
from weightsmith.quant.allocate import Candidate, Candidates, LayerChoice, choices_after, upgrade_steps

_STRETCHES = 24  # of nodes, each of which is tried alone
_BATCHES = 4
# More loss than this is no longer plain rounding. It is a relative error of 3%, or a KL of 0.001.
_TOLERATED_LOSS = 1e-3
_SENSITIVE = "its part of the graph caused much of the output error"


def lower_to_float16(
    model: onnx.ModelProto, label: str, request: Request, evaluator: HeldOutEvaluator | None
) -> Lowered:
    """Lower a model in normal form. Raises CheckError if only float32 meets the budget."""
    survey = Survey(model, _types(model, request.threads))
    if not any(survey.readers[name] for name in survey.tensors):
        raise InputError(f"{label} has no float32 weights, so there is nothing to convert to float16.")
    batches = evaluator.split.calibration("Finding ranges") if evaluator else ()
    extents = measure_extents(model, survey.floats, batches, evaluator.original) if evaluator else {}
    exact = {**survey.unfit_tensors, **request.exact}
    in_float32 = float32_nodes(survey, extents)
    for key, node in survey.nodes.items():
        excluded = (request.exact.get(name) for name in node.input if name in survey.tensors)
        if why := request.exact_nodes.get(name_of(node)) or next(filter(None, excluded), None):
            in_float32[key] = why
    if len(in_float32) == len(survey.nodes) and not _is_smaller(survey, exact):
        raise InputError(f"No node of {label} can be float16: {next(iter(in_float32.values()))}.")
    run = None
    if evaluator:
        nodes, weights, run = _sensitive_parts(survey, in_float32, exact, request.budget, evaluator)
        in_float32 = dict.fromkeys(nodes, _SENSITIVE) | in_float32
        exact = dict.fromkeys(weights, _SENSITIVE) | exact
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
        Float32Node(name=name_of(node), operator=operator_of(node), reason=in_float32[key])
        for key, node in survey.nodes.items()
        if key in in_float32 and node.op_type != "Constant" and not any(subgraphs(node))
    ]
    return Lowered(write_float16(survey, in_float32, exact), layers, listed, run=run)


def _types(model: onnx.ModelProto, threads: int) -> dict[str, int]:
    """Return each value's type. Only the runtime knows what its own operators give."""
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


def _sensitive_parts(
    survey: Survey,
    in_float32: Collection[str],
    exact: Collection[str],
    budget: Budget | None,
    evaluator: HeldOutEvaluator,
) -> tuple[list[str], set[str], Run]:
    """Return the fewest nodes and weights that must be float32 as well, and the held-out run with those.

    Nodes go in stretches. With option 1 a stretch computes in float32, and with 2 its weights stay so too.
    """
    keys = [
        key for key in survey.nodes if key not in in_float32 or _weights_of(survey, [key]).difference(exact)
    ]
    stretches = [part.tolist() for part in np.array_split(keys, min(_STRETCHES, len(keys)))]

    def parts(options: Sequence[int]) -> tuple[list[str], set[str]]:
        nodes, whole = (
            [key for own, option in zip(stretches, options, strict=True) if option >= least for key in own]
            for least in (1, 2)
        )
        return nodes, _weights_of(survey, whole)

    def session(options: Sequence[int]) -> Session:
        nodes, weights = parts(options)
        return evaluator.original.variant(write_float16(survey, {*in_float32, *nodes}, {*exact, *weights}))

    evaluated = cache(lambda options: evaluator.evaluate(session(options)))
    loss = cache(lambda options: evaluator.loss(session(options), "Trying", _BATCHES))

    def candidates_of(number: int) -> Candidates[int]:
        """Return the loss of each option, with all the other stretches exact."""
        losses = [loss(tuple(option if n == number else 2 for n in numbers)) for option in (0, 1)]
        return Candidates([Candidate(0, 16, losses[0]), Candidate(1, 16, losses[1]), Candidate(2, 32, 0)], 0)

    numbers = range(len(stretches))
    plain = (0,) * len(stretches)
    if budget.is_met(evaluated(plain)) if budget else loss(plain) <= _TOLERATED_LOSS:
        return *parts(plain), evaluated(plain)
    candidates = {n: candidates_of(n) for n in announced("Probing layers", numbers, len(numbers))}
    steps = [tuple(choices_after(candidates, each).values()) for each in upgrade_steps(candidates)]
    if budget is None:
        # Where every stretch does its share of the loss, float32 for a few is no remedy.
        shared = 2 * len(numbers) * float(np.median([each.options[0].loss for each in candidates.values()]))
        options = by_bisection(steps, lambda options: loss(options) / max(_TOLERATED_LOSS, shared)) or plain
        return *parts(options), evaluated(options)
    search = search_budget(
        budget, partial(by_bisection, steps), lambda options: (options, evaluated(options))
    )
    nodes, weights = parts(search.best.result)
    if not search.is_met or (all(search.best.result) and not _is_smaller(survey, {*exact, *weights})):
        raise CheckError(
            f"{evaluator.original.label} does not meet the budget {budget} with any part in float16, so "
            "nothing was written. Raise the budget, or run without one to see what output error to expect."
        )
    return nodes, weights, search.best.run


def _is_smaller(survey: Survey, exact: Container[str]) -> bool:
    return any(survey.is_weight(name) and name not in exact for name in survey.tensors)
