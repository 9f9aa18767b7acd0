"""One weight's statistics from those of its uses as a head and as a table."""

from dataclasses import replace

import numpy as np

from weightsmith.quant.statistics import LayerStatistics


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
