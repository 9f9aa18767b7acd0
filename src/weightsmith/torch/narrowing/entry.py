"""`narrow`: finding each of a module's tensors in a pruned model, and loading them."""

from collections import Counter
from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from weightsmith.core.errors import CheckError, InputError
from weightsmith.core.extras import require_extra
from weightsmith.core.notes import note
from weightsmith.core.report import Report, reporting
from weightsmith.core.units import some_of
from weightsmith.formats.model import Model
from weightsmith.sources.source import open_source
from weightsmith.storage.locations import Location
from weightsmith.torch.live import named_tensors
from weightsmith.torch.narrowing.layers import resize
from weightsmith.torch.tensors import to_torch


@dataclass(frozen=True, kw_only=True)
class NarrowReport(Report):
    source: str
    parameters_before: int
    parameters_after: int
    resized: list[str]  # the tensors that changed their shapes
    max_error: float | None  # of the outputs, against the graph's. None for a checkpoint.


@reporting
def narrow(
    model: nn.Module, source: Location, *, inputs: Any = None, member: str | None = None
) -> NarrowReport:
    """Resize `model` in place to the weights in `source`, and load them. Make its optimiser afterwards.

    The source is an ONNX export of this model that `prune --channels` has narrowed, or a checkpoint of a
    model that was narrowed before. With a graph, both are then run: on made-up inputs, or on `inputs`, in
    order or by the graph's names. If they differ, it raises CheckError, and the model is left as it was.
    """
    model, stored = _unwrapped(model), open_source(source).model(member)
    own = named_tensors(model)
    saved = {name: own[name] for name in model.state_dict(keep_vars=True) if name in own}
    prefix, is_graph = _prefix(saved, stored), stored.format.has_graph
    turned = _turned(stored) if is_graph else ()
    linear = {f"{name}.weight".lstrip(".") for name, x in model.named_modules() if isinstance(x, nn.Linear)}
    values = {}
    for name in (name for name in own if prefix + name in stored.checkpoint):
        tensor = to_torch(name, stored.checkpoint[prefix + name].numpy())
        if prefix + name in turned and tensor.ndim == 2 and (name in linear or _is_turned(tensor, own[name])):
            tensor = tensor.T
        values[name] = _fitted(name, tensor, own[name], stored.label)
    found = {id(own[name]) for name in values}
    lacking = [name for name, each in saved.items() if id(each) not in found and each.is_floating_point()]
    if not is_graph:
        _require_all(stored, lacking, [x for x in stored.checkpoint if x.startswith(prefix)], prefix, own)
    before, error, check = _count(model), None, None
    if is_graph:
        from weightsmith.torch.narrowing.check import GraphCheck

        check = GraphCheck(model, stored, inputs, prefix)
    with ExitStack() as undo:
        resize(model, values, undo)
        try:
            error = check.run() if check else None
        except CheckError as failure:
            if lacking:
                raise CheckError(
                    f"{stored.label} lacks {some_of(lacking)}, which the module has. If only training uses "
                    "them, prune with --exclude for the layers that they read. Or else export without "
                    f"--simplify and parametrizations, and narrow before quantising. {failure}"
                ) from failure
            raise
        undo.pop_all()
    if lacking:
        doubt = "" if check and check.trains else " Training could not be tried, and they may no longer fit."
        note(f"The graph does not use these, so they are as they were: {some_of(lacking)}.{doubt}")
    return NarrowReport(
        source=stored.label,
        parameters_before=before,
        parameters_after=_count(model),
        resized=[name for name, each in values.items() if each.shape != own[name].shape],
        max_error=error,
    )


def _unwrapped(model: nn.Module) -> nn.Module:
    while isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel) or hasattr(
        model, "_orig_mod"
    ):
        model = next(model.children())
    return model


def _is_turned(stored: torch.Tensor, own: torch.Tensor) -> bool:
    """Guess, for the check to confirm, whether a matrix that is no Linear's was transposed on export."""

    def likeness(each: torch.Tensor) -> tuple[bool, int, bool]:
        pairs = list(zip(each.shape, own.shape, strict=False))
        is_same = each.shape == own.shape and torch.allclose(each.to(own), own, 0.01, 1e-3)
        return all(a <= b for a, b in pairs), sum(a == b for a, b in pairs), is_same

    return likeness(stored.T) > likeness(stored)


def _prefix(own: Collection[str], stored: Model) -> str:
    """Return what the source has before most of the module's names, as `model.` in a training checkpoint."""
    cuts = (
        (name, at) for name in stored.checkpoint for at in range(len(name)) if name[at - 1 : at] in ("", ".")
    )
    counts = Counter(name[:at] for name, at in cuts if name[at:] in own)
    if not counts:
        raise InputError(
            f"{stored.label} has none of the module's tensors, such as {some_of(list(own), 2)}. Export this "
            "module with Weightsmith, which keeps their names."
        )
    best = [prefix for prefix, count in counts.items() if count == max(counts.values())]
    if len(best) > 1 and "" not in best:
        raise InputError(
            f"{stored.label} holds the module more than once, under {some_of(best)}. Pick one with "
            "`weightsmith convert --key`."
        )
    return min(best)


def _turned(graph: Model) -> set[str]:
    """Return the weights that the graph stores as [inputs, outputs]."""
    require_extra("onnx", "Narrowing to a graph")
    from weightsmith.onnx.graph.files import load_graph
    from weightsmith.onnx.graph.index import GraphIndex
    from weightsmith.onnx.graph.nodes import attribute

    proto = load_graph(graph, weights=False).graph
    products = (x for x in proto.node if x.op_type in ("MatMul", "Gemm") and not attribute(x, "transB"))
    return set(map(GraphIndex(proto).origin, (node.input[1] for node in products)))


def _fitted(name: str, new: torch.Tensor, old: torch.Tensor, label: str) -> torch.Tensor:
    """Return the tensor with the module's axes. A graph may store a vector as it is broadcast."""
    if new.ndim != old.ndim and new.squeeze().ndim <= 1 >= old.squeeze().ndim:
        new = new.reshape([-1 if length > 1 else 1 for length in old.shape])
    if new.ndim != old.ndim or any(a > b for a, b in zip(new.shape, old.shape, strict=True)):
        raise InputError(
            f"{name!r} is {list(new.shape)} in {label}, which is no narrower form of the module's "
            f"{list(old.shape)}."
        )
    if new.is_floating_point() != old.is_floating_point():
        raise InputError(f"{name!r} is {new.dtype} in {label}. Narrow to the model before it is quantised.")
    return new


def _require_all(
    stored: Model, lacking: list[str], names: list[str], prefix: str, own: Collection[str]
) -> None:
    """A checkpoint cannot be run, so it must match the module name for name."""
    extra = [name for name in names if name.removeprefix(prefix) not in own]
    if lacking or extra:
        fault = f"lacks {some_of(lacking)}" if lacking else f"has {some_of(extra)}, and the module does not"
        raise InputError(f"{stored.label} {fault}. Give a checkpoint of this module.")


def _count(model: nn.Module) -> int:
    return sum(each.numel() for each in model.parameters())
