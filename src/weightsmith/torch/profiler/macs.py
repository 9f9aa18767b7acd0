"""Multiply-accumulates of torch's operators.

Every layer and functional call comes down to these few. torch's own FLOP counter lacks several that a CPU
uses, fused attention and recurrent layers among them, and counts them as nothing.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

_Formula = Callable[[Sequence[Any], Any], int]  # from an operator's arguments and its result


def _product(left: int) -> _Formula:
    """Return the formula for a product whose factors are arguments `left` and `left + 1`."""

    def formula(args: Sequence[Any], result: Any) -> int:
        a, b = args[left : left + 2]
        return int(a.numel() * (b.shape[-1] if b.ndim > 1 else 1))

    return formula


def _grouped_product(args: Sequence[Any], result: Any) -> int:
    a, b = args[:2]
    groups = a.shape[0] if a.ndim > b.ndim else 1  # each column then meets only its own group's matrix
    return int(a.numel() // groups * b.shape[-1])


def _convolution(args: Sequence[Any], result: Tensor) -> int:
    source, weight, transposed = args[0], args[1], args[6]
    return int((source if transposed else result).numel() * math.prod(weight.shape[1:]))


def _attention(args: Sequence[Any], result: Any) -> int:
    """Count the scores and their product with the values. Masked positions count, as in a matmul."""
    query, key, value = args[:3]
    return int(math.prod(query.shape[:-1]) * key.shape[-2] * (query.shape[-1] + value.shape[-1]))


def _recurrent(source: Tensor, weights: Sequence[Tensor]) -> int:
    """Count each weight matrix once for each step of each sequence."""
    return math.prod(source.shape[:-1]) * sum(weight.numel() for weight in weights if weight.ndim == 2)


def _bilinear(args: Sequence[Any], result: Tensor) -> int:
    weight = args[1]
    return int(result.numel() * (weight.shape[1] + 1) * weight.shape[2])


_FORMULAS: dict[str, _Formula] = {
    f"aten::{name}": formula
    for names, formula in {
        "mm bmm mv dot vdot _int_mm _scaled_mm": _product(0),
        "addmm addmm_ addmv addmv_ addbmm addbmm_ baddbmm baddbmm_ _addmm_activation": _product(1),
        "_grouped_mm": _grouped_product,
        "convolution _convolution": _convolution,
        "_scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_for_cpu": _attention,
        "_scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention": _attention,
        "_scaled_dot_product_attention_math_for_mps": _attention,
        "_scaled_dot_product_fused_attention_overrideable": _attention,
        "mkldnn_rnn_layer": lambda args, result: _recurrent(args[0], args[1:3]),
        "_cudnn_rnn miopen_rnn": lambda args, result: _recurrent(args[0], args[1]),
        "_trilinear": _bilinear,
    }.items()
    for name in names.split()
}
_BOOKKEEPING = ("aten", "prim", "prims", "profiler", "c10d", "_c10d_functional")
_HEAVY = ("attention", "lstm", "gru", "rnn", "conv_tbc", "pack_mm", "sparse_addmm", "cdist", "euclidean")


def macs_of(operator: str, args: Sequence[Any], result: Any) -> int | None:
    """Return the multiply-accumulates of one call of an operator such as "aten::mm", or None if unknown."""
    if formula := _FORMULAS.get(operator):
        return formula(args, result)
    namespace, _, name = operator.partition("::")
    is_light = name.endswith(("_cell", "_flatten_weight")) or not any(word in name for word in _HEAVY)
    return 0 if namespace in _BOOKKEEPING and is_light else None
