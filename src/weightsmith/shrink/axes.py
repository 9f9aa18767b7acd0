"""Which axis of a weight runs along its inputs, where the format cannot tell."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

from weightsmith.core.roles import is_parameter, parts_of, role_of
from weightsmith.core.tensor import Role, Tensor

# Weights that are not stored as torch's [outputs, inputs, ...].
_KERNEL = re.compile(r"(^|[./])kernel(:0)?$")  # Keras and Flax: [..., inputs, outputs]
_GGUF_EXPERTS = re.compile(r"_exps\.weight$")  # [experts, outputs, inputs]
_GPT2_LAYER = re.compile(r"(^|\.)(c_attn|q_attn|c_fc|c_proj)\.weight$")  # [inputs, outputs]
_GPT2_WIDENING = re.compile(r"(^|\.)(c_attn|c_fc)\.weight$")

_BLOCK = re.compile(r"(.*\.\d+\.)?")
_EXPERTS = re.compile(r"expert|moe|switch_mlp")
_LAST_OF_EXPERT = re.compile(r"down|out|w2|fc2|c_proj|\bwo\b")


def input_axes(tensors: Mapping[str, Tensor]) -> dict[str, int | None]:
    """Return the axis that each weight's operator sums over, or None where no single one is known.

    Without the format's word, torch's layout is assumed unless the names or shapes show another.
    """
    # Ports of GPT-2 keep its names but not always its layout. The layers that widen show which it is.
    is_gpt2_layout = any(
        _GPT2_WIDENING.search(name) and tensor.ndim == 2 and tensor.shape[0] < tensor.shape[1]
        for name, tensor in tensors.items()
    )
    stacked = _axes_of_experts(tensors)

    def axis_of(name: str, tensor: Tensor) -> int | None:
        if tensor.usage.input_axis is not None or tensor.usage.operators or not tensor.ndim:
            return tensor.usage.input_axis
        if tensor.ndim == 1 or (is_gpt2_layout and _GPT2_LAYER.search(name)):
            return 0
        if _KERNEL.search(name):
            return tensor.ndim - 2
        return tensor.ndim - 1 if _GGUF_EXPERTS.search(name) else stacked.get(name, 1)

    return {name: axis_of(name, tensor) for name, tensor in tensors.items()}


def _axes_of_experts(tensors: Mapping[str, Tensor]) -> dict[str, int | None]:
    # Experts are stacked as [experts, outputs, inputs] or the other way round, under the same names.
    blocks: defaultdict[str, dict[str, tuple[int, ...]]] = defaultdict(dict)
    for name, tensor in tensors.items():
        if tensor.ndim in (2, 3) and role_of(name, tensor) is Role.WEIGHT:
            inner = _BLOCK.sub("", name, count=1)
            blocks[name.removesuffix(inner)][inner] = tensor.shape
    axes: dict[str, int | None] = {}
    for block, shapes in blocks.items():
        routers = [shape for shape in shapes.values() if len(shape) == 2]
        stacks = {name: shape for name, shape in shapes.items() if _is_stack(name, shape, routers)}
        widths = {width for count, width in routers if any(count == shape[0] for shape in stacks.values())}
        fitting = [axis for axis in (1, 2) if stacks and _chains(stacks, axis, widths)]
        axes |= dict.fromkeys((block + name for name in stacks), fitting[0] if len(fitting) == 1 else None)
    return axes


def _is_stack(name: str, shape: tuple[int, ...], routers: Sequence[tuple[int, ...]]) -> bool:
    # A Conv1d has three axes too, but is a module's plain weight, and has no router beside it.
    if len(shape) != 3:
        return False
    is_routed = any(count == shape[0] and width in shape[1:] for count, width in routers)
    is_plain = is_parameter(parts_of(name)) or "weight" in name
    return _EXPERTS.search(name) is not None or (is_routed and not is_plain)


def _chains(stacks: Mapping[str, tuple[int, ...]], axis: int, widths: set[int]) -> bool:
    """Say whether, with inputs on `axis`, an expert goes from the router's width to its own and back."""
    ends, ups, downs = set(), set(), set()
    for name, shape in stacks.items():
        inputs, outputs = shape[axis], shape[3 - axis]
        if _LAST_OF_EXPERT.search(name):
            ends.add(outputs)
            downs.add(inputs)
        else:
            ends.add(inputs)
            ups.add(outputs)
    is_joined = all(up in (down, 2 * down) for up in ups for down in downs)  # twice, with a fused gate
    return len(ends) == 1 and is_joined and (not widths or ends <= widths)
