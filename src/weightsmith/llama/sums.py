"""The Hessians of a model's matrices, summed as llama.cpp computes their products."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from weightsmith.quant.merging import merge_tied
from weightsmith.quant.stacks import StackSums, with_unseen
from weightsmith.quant.statistics import LayerStatistics, Layout

if TYPE_CHECKING:
    from weightsmith.llama.ggml import Node
    from weightsmith.llama.runtime import Runtime

_FIRST_TOKENS = 0.25  # at most, of a batch, since texts that are written side by side all start at once
_SURVEYED = 8  # tokens


@dataclass(frozen=True)
class Input:
    """What some matrices all multiply."""

    readers: list[str]
    vectors_per_token: float


def survey(runtime: "Runtime", layouts: Mapping[str, Layout]) -> tuple[list[Input], list[str]]:
    """Return the inputs of the matrices that the model multiplies by, and its tables."""
    products, tables, vectors = defaultdict[str, list[object]](list), dict[str, None](), Counter[str]()

    def hook(node: "Node") -> None:
        if node.weight in layouts and node.is_lookup:
            tables[node.weight] = None
        elif node.weight in layouts:
            products[node.weight].append((runtime.graphs, node.sources, layouts[node.weight].groups))
            vectors[node.weight] += node.input_size // layouts[node.weight].inputs

    with runtime.hooked(hook):
        runtime.run(np.zeros(_SURVEYED, np.int64))
    sets = defaultdict(list)
    for name, inputs in products.items():
        sets[tuple(inputs)].append(name)
    return [Input(names, vectors[names[0]] / _SURVEYED) for names in sets.values()], list(tables)


class InputSums:
    """The sums of one input to a matrix, or to a stack with one for each expert or each head."""

    def __init__(self, layout: Layout) -> None:
        self._layout, self._sums = layout, StackSums(layout, rare=_FIRST_TOKENS)

    def add(self, node: "Node") -> None:
        vectors = node.inputs().reshape(-1, self._layout.inputs)
        self._sums.add(vectors, node.matrices(self._layout.groups).reshape(len(vectors), -1))

    def statistics(self) -> LayerStatistics | None:
        """Return them with one sensitivity for each matrix, which is its share of the vectors."""
        if not (total := int(self._sums.seen.sum())):
            return None
        layer, shares = self._sums.statistics(), self._sums.seen[:, None] / total
        sensitivity = with_unseen(shares, total) if self._layout.stacked else shares
        return replace(layer, sensitivity=sensitivity) if layer.is_finite else None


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
