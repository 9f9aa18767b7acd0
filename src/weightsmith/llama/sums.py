"""The Hessians of a model's matrices, summed as llama.cpp computes their products."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from weightsmith.core.dtypes import Array
from weightsmith.quant.merging import merge_tied, stack_experts
from weightsmith.quant.statistics import CAPPED_TOGETHER, LayerStatistics, Layout, Moments, capped

if TYPE_CHECKING:
    from weightsmith.llama.ggml import Node
    from weightsmith.llama.runtime import Runtime

_FIRST_TOKENS = 0.25  # at most, of a batch, since texts that are written side by side all start at once


def survey(runtime: "Runtime", layouts: Mapping[str, Layout]) -> tuple[list[list[str]], list[str]]:
    """Return the matrices that the model multiplies by, in sets that read the same input, and its tables."""
    products, tables = defaultdict[str, list[object]](list), dict[str, None]()

    def hook(node: "Node") -> None:
        if node.weight in layouts and node.is_lookup:
            tables[node.weight] = None
        elif node.weight in layouts:
            products[node.weight].append((runtime.graphs, node.sources, layouts[node.weight].groups))

    with runtime.hooked(hook):
        runtime.run(np.zeros(8, np.int64))
    sets = defaultdict(list)
    for name, inputs in products.items():
        sets[tuple(inputs)].append(name)
    return list(sets.values()), list(tables)


class InputSums:
    """The sums of one input to a matrix, or to a stack with one for each expert or each head."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._moments = defaultdict[int, Moments](lambda: Moments(1, layout.inputs))
        self._pending: list[tuple[Array, Array]] = []  # vectors, and for each the matrices that it met

    def add(self, node: "Node") -> None:
        vectors = node.inputs().reshape(-1, self._layout.inputs)
        self._pending.append((vectors, node.matrices(self._layout.groups).reshape(len(vectors), -1)))
        if sum(len(each) for each, _ in self._pending) >= CAPPED_TOGETHER:
            self._flush()

    def statistics(self) -> LayerStatistics | None:
        """Return them for one output, whose sensitivity is each matrix's share of the vectors."""
        self._flush()
        single, total = Layout((1, self._layout.inputs)), sum(each.count for each in self._moments.values())
        own = {
            number: LayerStatistics(single, *each.averages(), each.count, np.full((1, 1), each.count / total))
            for number, each in self._moments.items()
        }
        self._moments.clear()
        if not own or not all(np.isfinite(each.hessian[0].diagonal()).all() for each in own.values()):
            return None
        return stack_experts(own, self._layout.groups) if self._layout.stacked else own[0]

    def _flush(self) -> None:
        if not self._pending:
            return
        (vectors, met), self._pending = map(np.concatenate, zip(*self._pending, strict=True)), []
        vectors = capped(vectors[None], rare=_FIRST_TOKENS)
        for number in np.unique(met).tolist():
            self._moments[number].add(vectors[:, (met == number).any(axis=1)])


def layer_statistics(
    layout: Layout, inputs: LayerStatistics | None, as_product: float, as_table: float
) -> LayerStatistics | None:
    """Return a weight's statistics from its sensitivity in each use, if either was measured."""
    product = None
    if inputs and as_product:
        assert inputs.sensitivity is not None
        sensitivity = np.repeat(as_product * inputs.sensitivity, layout.outputs, axis=1)
        product = replace(inputs, layout=layout, sensitivity=sensitivity.astype(np.float32))
    if not as_table or layout.stacked:
        return product
    # With no gradients, an error in a row that is looked up is taken to cost the same in any direction.
    hessian = np.eye(layout.inputs, dtype=np.float32)[None]
    sensitivity = np.full((1, layout.outputs), as_table / layout.outputs, np.float32)
    table = LayerStatistics(layout, hessian, 0 * hessian[:, 0], 1 << 30, sensitivity)
    return merge_tied(product, table) if product else table
