"""The lowered graph, in the patterns that onnxruntime fuses into integer kernels."""

from collections.abc import Mapping

import ml_dtypes
import numpy as np
import onnx

from weightsmith.onnx.precision.activations import Grid, Site
from weightsmith.onnx.precision.editing import Draft
from weightsmith.onnx.precision.layers import Layer, Product, site_of
from weightsmith.onnx.precision.plan import Plan
from weightsmith.onnx.precision.rounding import BLOCK, Form, pack_blocks
from weightsmith.onnx.shapes import fixed_lengths, input_shapes

_INT8_ARITHMETIC = 4  # MatMulNBits then quantises its input as it runs, with a scale for each block
_INT32_LIMIT = 2**31 - 2**24  # the products are summed on top of the bias


def write_model(plan: Plan, forms: Mapping[Layer, Form], caution: float) -> onnx.ModelProto:
    """The plan's model with each layer in its form, and with grids as `Peaks.grid` gives for `caution`."""
    return _Writer(plan, forms, caution).write()


class _Writer:
    def __init__(self, plan: Plan, forms: Mapping[Layer, Form], caution: float) -> None:
        self._plan, self._forms, self._caution = plan, forms, caution
        self._draft = Draft(plan.model)
        self._carried = plan.carried(forms)
        self._has_fixed_shapes = all(
            fixed_lengths(each) is not None for each in input_shapes(plan.model).values()
        )
        self._inputs: dict[Site, str] = {}
        self._weights: dict[Layer, tuple[str, str]] = {}

    def write(self) -> onnx.ModelProto:
        products = {each.node.output[0]: (layer, each) for layer in self._forms for each in layer.products}
        lookups = {node.output[0]: layer for layer in self._forms for node in layer.lookups}
        written: set[str] = set()  # outputs of the Add nodes that were written with their MatMul
        for node in self._plan.model.graph.node:
            name = next(iter(node.output), "")
            if name in written:
                continue
            output = self._draft.fresh(f"{name}/float") if name in self._carried else name
            if name in products:
                layer, product = products[name]
                if self._forms[layer] is Form.FLOAT:
                    self._draft.keep(node, [self._float_input(product), *node.input[1:]], output)
                elif layer.is_conv:
                    self._convolve(layer, product, output)
                else:
                    self._multiply(layer, product)
                    written.add(product.output)
            elif name in lookups and self._forms[lookups[name]] is not Form.FLOAT:
                self._look_up(lookups[name], node)
            else:
                self._draft.keep(node, output=output)
            if name in self._carried:
                self._round_trip(output, self._carried_grid(name), name)
        return self._draft.finish()

    def _carried_grid(self, name: str) -> Grid:
        return self._plan.grid((self._carried[name], 1), self._caution)

    def _round_trip(self, value: str, grid: Grid, output: str = "") -> str:
        scale = self._draft.constant(f"{value}/scale", grid.scale)
        zero = self._draft.constant(f"{value}/zero_point", grid.zero_point)
        integers = self._draft.add("QuantizeLinear", value, scale, zero)
        return self._draft.add("DequantizeLinear", integers, scale, zero, output=output)

    def _integer_input(self, site: Site) -> tuple[str, Grid]:
        value = site[0]
        if value in self._carried:
            return value, self._carried_grid(value)
        grid = self._plan.grid(site, self._caution)
        if site not in self._inputs:
            if (divisors := self._plan.divisors.get(site)) is not None:
                value = self._draft.add("Mul", value, self._draft.constant(f"{value}/balance", 1 / divisors))
            self._inputs[site] = self._round_trip(value, grid)
        return self._inputs[site], grid

    def _float_input(self, product: Product) -> str:
        # onnxruntime would itself quantise a layer that it finds between a DequantizeLinear and a
        # QuantizeLinear, with one scale for all its weights. A Sum of one term breaks that pattern.
        return self._draft.add("Sum", product.input) if self._carried else product.input

    def _stored(self, layer: Layer) -> tuple[str, str]:
        """The names of the layer's integers and scales, which all its nodes share."""
        if layer not in self._weights:
            draft, form = self._draft, self._forms[layer]
            codes = self._plan.codes(layer, form)
            if form.in_blocks:
                integers = pack_blocks(codes, form.bits)
                # The runtime widens these once, as it loads the model.
                narrow = draft.constant(f"{layer.weight}/scales", codes.scales[0].astype(ml_dtypes.bfloat16))
                scales = draft.add("Cast", narrow, to=onnx.TensorProto.FLOAT)
            else:
                as_stored = layer.is_conv or layer.lookups
                integers = codes.integers.reshape(layer.layout.shape) if as_stored else codes.integers[0].T
                scales = draft.constant(f"{layer.weight}/scales", codes.scales.reshape(-1))
            self._weights[layer] = draft.constant(f"{layer.weight}/integers", integers), scales
        return self._weights[layer]

    def _dequantized(self, layer: Layer) -> str:
        integers, scales = self._stored(layer)
        if layer.lookups:
            integers = self._draft.add("Transpose", integers)
        zeros = np.zeros(layer.layout.groups * layer.layout.outputs, np.int8)
        zero_points = self._draft.constant(f"{layer.weight}/zero_points", zeros)
        return self._draft.add("DequantizeLinear", integers, scales, zero_points, axis=int(not layer.is_conv))

    def _convolve(self, layer: Layer, product: Product, output: str) -> None:
        draft, form = self._draft, self._forms[layer]
        bias, stem = self._plan.bias(layer, product, form), f"{layer.weight}/bias"
        if form is not Form.INT8:
            value, biases = product.input, [] if bias is None else [draft.constant(stem, bias)]
        else:
            (value, grid), biases = self._integer_input(site_of(layer, product)), []
            if bias is not None:
                scales = self._plan.codes(layer, form).scales.reshape(-1) * grid.scale
                steps = np.clip(np.rint(bias / scales.astype(np.float64)), -_INT32_LIMIT, _INT32_LIMIT)
                stored = (
                    draft.constant(stem, steps.astype(np.int32)),
                    draft.constant(f"{stem}/scales", scales),
                )
                biases = [draft.add("DequantizeLinear", *stored, axis=0)]
        draft.keep(product.node, [value, self._dequantized(layer), *biases], output)

    def _multiply(self, layer: Layer, product: Product) -> None:
        draft, form, site = self._draft, self._forms[layer], site_of(layer, product)
        bias, name = self._plan.bias(layer, product, form), product.node.name
        # Where it can, onnxruntime makes a float Gemm of a MatMul and an Add. It leaves a Sum alone.
        shielded = not form.in_blocks and self._could_become_gemm(product, site)
        output = product.output if bias is None and not shielded else draft.fresh(f"{product.output}/product")
        value = self._integer_input(site)[0] if form is Form.INT8 else self._float_input(product)
        if form.in_blocks:
            draft.add(
                "com.microsoft::MatMulNBits",
                value,
                *self._stored(layer),
                output=output,
                name=name,
                K=layer.layout.inputs,
                N=layer.layout.outputs,
                bits=form.bits,
                block_size=BLOCK,
                accuracy_level=_INT8_ARITHMETIC,
            )
        else:
            draft.add("MatMul", value, self._dequantized(layer), output=output, name=name)
        if output != product.output:
            biases = [] if bias is None else [draft.constant(f"{layer.weight}/bias", bias)]
            draft.add("Sum" if shielded else "Add", output, *biases, output=product.output)

    def _could_become_gemm(self, product: Product, site: Site) -> bool:
        peaks = self._plan.peaks.get(site)
        return (
            self._has_fixed_shapes
            or product.node.op_type == "Gemm"
            or (peaks is not None and peaks.rank == 2)
        )

    def _look_up(self, layer: Layer, node: onnx.NodeProto) -> None:
        draft, form, indices = self._draft, self._forms[layer], node.input[1]
        integers, scales = self._stored(layer)
        by_row = draft.constant(f"{layer.weight}/by_row", np.array([layer.layout.outputs, -1], np.int64))
        if form.in_blocks:
            draft.add(
                "com.microsoft::GatherBlockQuantized",
                draft.add("Reshape", integers, by_row),
                indices,
                scales,
                output=node.output[0],
                name=node.name,
                bits=form.bits,
                block_size=BLOCK,
            )
        else:  # a DequantizeLinear before the Gather would widen the whole table on every run
            rows = draft.add("Cast", draft.add("Gather", integers, indices), to=onnx.TensorProto.FLOAT)
            steps = draft.add("Gather", draft.add("Reshape", scales, by_row), indices)
            draft.add("Mul", rows, steps, output=node.output[0], name=node.name)
