"""How a node that multiplies by a weight reads its other input."""

from dataclasses import dataclass

import numpy as np
import onnx

from weightsmith.core.dtypes import Array
from weightsmith.onnx.graph.nodes import attribute
from weightsmith.quant.statistics import Layout
from weightsmith.shrink.patches import ConvWindow


@dataclass(frozen=True)
class Operand:
    """A layer's input value, and how it is unfolded into vectors. Equal operands share statistics."""

    value: str
    window: ConvWindow | None = None
    pads: tuple[int, ...] | str = ()  # all the starts and then all the ends, or an `auto_pad` rule
    by_columns: bool = False

    def vectors(self, values: Array, rng: np.random.Generator) -> Array:
        """Return the vectors that the weight multiplies, as [groups, count, inputs]."""
        if self.window is not None:
            pads = [(0, 0), (0, 0), *self._padding(self.window, values.shape[2:])]
            return self.window.patches(np.pad(values, pads), rng)
        if self.by_columns and values.ndim > 1:
            values = values.swapaxes(-1, -2)
        return values.reshape(1, -1, values.shape[-1])

    def _padding(self, window: ConvWindow, sizes: tuple[int, ...]) -> list[tuple[int, int]]:
        if not isinstance(self.pads, str):
            return list(zip(self.pads[: len(sizes)], self.pads[len(sizes) :], strict=True))
        axes = zip(sizes, window.strides, window.spans, strict=True)
        totals = [max(0, (size - 1) // stride * stride + span - size) for size, stride, span in axes]
        order = 1 if self.pads == "SAME_UPPER" else -1
        return [(total // 2, total - total // 2)[::order] for total in totals]  # type: ignore[misc]


def operand_of(
    node: onnx.NodeProto, shape: tuple[int, ...], transposed: bool, is_first: bool
) -> tuple[Operand, Layout] | None:
    """Return the operand and weight layout of a convolution, Gemm or MatMul, or None if no layout fits.

    The weight is stored in `shape`. It may be `transposed` on its way, and `is_first` if it is input 0.
    """
    if node.op_type.startswith("Conv"):
        if is_first or len(shape) < 3:
            return None
        ones = (1,) * (len(shape) - 2)
        if node.op_type == "ConvTranspose":  # each place of the input is spread through the kernel alone
            window = ConvWindow(ones, ones, ones, attribute(node, "group", 1))
            layout = Layout(shape, window.groups, transposed=True)
            return Operand(node.input[0], window, (0,) * 2 * len(ones)), layout
        strides, dilations = (tuple(attribute(node, key, ones)) for key in ("strides", "dilations"))
        window = ConvWindow(shape[2:], strides, dilations, attribute(node, "group", 1))
        rule = attribute(node, "auto_pad", b"").decode()
        pads = rule if rule.startswith("SAME") else tuple(attribute(node, "pads", [0] * 2 * len(ones)))
        return Operand(node.input[0], window, pads), Layout(shape, window.groups)
    if len(shape) != 2:
        return None
    left, right = (bool(attribute(node, key, 0)) for key in ("transA", "transB"))
    if is_first:
        return Operand(node.input[1], by_columns=not right), Layout(shape, transposed=left != transposed)
    return Operand(node.input[0], by_columns=left), Layout(shape, transposed=right == transposed)
