"""One weight's statistics from those of its uses: as a head and a table, or as each of its experts."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from weightsmith.core.dtypes import Array
from weightsmith.quant.statistics import LayerStatistics, Layout

_UNSEEN_TOKENS = 16  # that every expert is taken to get on other data


def merge_tied(head: LayerStatistics, table: LayerStatistics) -> LayerStatistics:
    """Return one set of statistics for an embedding that is also the head.

    The two costs differ in their Hessians and in their sensitivities. But a token is predicted about as
    often as it is read, so little is lost by blending each, in proportion to how much each use matters.
    """
    if head.sensitivity is None or table.sensitivity is None or not table.count:
        return head
    ratio = float(table.sensitivity.sum() / head.sensitivity.sum())
    as_head, as_table = (float(np.median(each.hessian[0].diagonal())) for each in (head, table))
    share = ratio * as_table / (as_head + ratio * as_table or 1)
    return replace(
        head,
        hessian=head.hessian + ratio * table.hessian,
        sensitivity=(1 - share) * head.sensitivity + share / ratio * table.sensitivity,
        coupling=None,
    )


def stack_experts(experts: Mapping[int, LayerStatistics], count: int) -> LayerStatistics:
    """Return the statistics of a stack of `count` experts, from those that tokens reached.

    An expert that saw fewer vectors than it has inputs makes up the difference from the mean of them all.
    """
    first = next(iter(experts.values())).layout
    layout = Layout((count, *first.shape), count, first.transposed, stacked=True)
    seen = np.array([experts[n].count if n in experts else 0 for n in range(count)], np.float32)
    borrowed = np.maximum(layout.inputs - seen, 0) / np.maximum(seen, layout.inputs)

    def stacked(part: str, *shape: int) -> Array:
        stack = np.zeros((count, *shape), np.float32)
        for number, expert in experts.items():
            if (array := getattr(expert, part)) is not None:
                stack[number] = array[0]
        return stack

    hessian, mean = stacked("hessian", layout.inputs, layout.inputs), stacked("mean", layout.inputs)
    for stack in (hessian, mean):
        pooled = np.tensordot(seen / seen.sum(), stack, 1)
        for own, share in zip(stack, borrowed, strict=True):
            own += share * (pooled - own)
    sensitivity = stacked("sensitivity", layout.outputs)  # a sum over tokens, so a rare expert's is low
    sensitivity += _UNSEEN_TOKENS * sensitivity.sum(axis=0) / seen.sum()
    return LayerStatistics(
        layout, hessian, mean, max(1, int(seen.mean())), sensitivity if sensitivity.any() else None
    )
