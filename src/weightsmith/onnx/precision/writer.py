"""The lowered graph, in the patterns that onnxruntime, or for symmetric int8 a device, fuses into kernels."""

from collections.abc import Mapping

import numpy as np
import onnx

from weightsmith.onnx.graph.draft import Draft
from weightsmith.onnx.graph.layers import Layer, Product
from weightsmith.onnx.graph.nodes import operator_of
from weightsmith.onnx.graph.shapes import fixed_lengths, input_shapes
from weightsmith.onnx.precision.activations import Range, Site, site_of
from weightsmith.onnx.precision.plan import Part, Plan
from weightsmith.onnx.precision.precisions import BLOCK, Precision, pack_blocks

_INT8_ARITHMETIC = 4  # MatMulNBits then quantises its input as it runs, with a scale for each block
_INT32_LIMIT = 2**31 - 2**24  # the products are summed on top of the bias


def write_model(plan: Plan, precisions: Mapping[Part, Precision], clip_cost: float) -> onnx.ModelProto:
    """Return the plan's model with each layer in its precision, and activations clipped for `clip_cost`."""
    return _Writer(plan, precisions, clip_cost).write()


class _Writer:
    def __init__(self, plan: Plan, precisions: Mapping[Part, Precision], clip_cost: float) -> None:
        self._plan, self._precisions, self._clip_cost = plan, precisions, clip_cost
        self._draft = Draft(plan.model)
        self._carried = plan.carried(precisions)
        self._has_fixed_shapes = all(
            fixed_lengths(each) is not None for each in input_shapes(plan.model).values()
        )
        self._unrounded: dict[str, str] = {}
        self._inputs: dict[Site, str] = {}
        self._weights: dict[Layer, tuple[str, str]] = {}

    def write(self) -> onnx.ModelProto:
        layers = self._plan.layers
        lowered = [layer for layer in layers if self._precisions[layer] is not Precision.FLOAT]
        products = {each.node.output[0]: (layer, each) for layer in lowered for each in layer.products}
        lookups = {node.output[0]: layer for layer in lowered for node in layer.lookups}
        in_float = {each.node.output[0]: each for layer in layers for each in layer.products}
        # The outputs of nodes that were written in another precision, or with another, as a MatMul's Add is.
        written = {self._widened(layer, layer.weight) for layer in lowered if layer.others}
        for node in self._plan.model.graph.node:
            name = next(iter(node.output), "")
            if name in written:
                continue
            names = [products[name][1].output] if name in products else list(node.output)
            outputs = [
                self._draft.fresh(f"{each}/float") if each in self._carried else each for each in names
            ]
            if name in products:
                layer, product = products[name]
                (self._convolve if layer.is_conv else self._multiply)(layer, product, outputs[0])
                written.add(product.output)
            elif name in in_float:
                self._draft.keep(node, [self._float_input(in_float[name]), *node.input[1:]], *outputs)
            elif name in lookups:
                self._look_up(lookups[name], node, outputs[0])
            elif operator_of(node) == "Identity" and name in self._carried:
                outputs = [node.input[0]]
            else:
                self._draft.keep(node, None, *outputs)
            for each, output in zip(names, outputs, strict=True):
                if each in self._carried:
                    self._unrounded[each] = output
                    self._round_trip(output, self._carried_grid(each), each)
        return self._draft.finish()

    def _carried_grid(self, name: str) -> Range:
        return self._plan.grid_of(self._carried[name], self._clip_cost)

    def _round_trip(self, value: str, grid: Range, output: str = "") -> str:
        scale = self._draft.constant(f"{value}/scale", grid.scale)
        zero = self._draft.constant(f"{value}/zero_point", grid.zero_point)
        integers = self._draft.add("QuantizeLinear", value, scale, zero)
        return self._draft.add("DequantizeLinear", integers, scale, zero, output=output)

    def _integer_input(self, site: Site) -> tuple[str, Range]:
        value = site[0]
        if value in self._carried and site not in self._plan.divisors:
            return value, self._carried_grid(value)
        grid = self._plan.grid(site, self._clip_cost)
        if site not in self._inputs:
            if (divisors := self._plan.divisors.get(site)) is not None:
                factors = self._draft.constant(f"{value}/balance", 1 / divisors)
                value = self._draft.add("Mul", self._unrounded.get(value, value), factors)
            self._inputs[site] = self._round_trip(value, grid)
        return self._inputs[site], grid

    def _float_input(self, product: Product) -> str:
        # onnxruntime would itself quantise a layer that it finds between a DequantizeLinear and a
        # QuantizeLinear, with one scale for all its weights. A Sum of one term breaks that pattern.
        is_exposed = product.input in self._carried if self._plan.symmetric else self._carried
        return self._draft.add("Sum", product.input) if is_exposed else product.input

    def _stored(self, layer: Layer) -> tuple[str, str]:
        """Return the names of the layer's integers and scales, which all its nodes share."""
        if layer not in self._weights:
            draft, precision = self._draft, self._precisions[layer]
            codes = self._plan.codes(layer, precision)
            if precision.in_blocks:
                integers = pack_blocks(codes)
                # The runtime widens these once, as it loads the model.
                narrow = draft.constant(
                    f"{layer.weight}/scales", codes.scales[0].astype(codes.scheme.scale_type)
                )
                scales = draft.add("Cast", narrow, to=onnx.TensorProto.FLOAT)
            else:
                as_stored = layer.is_conv or layer.lookups or layer.others
                integers = layer.layout.from_matrices(codes.codes) if as_stored else codes.codes[0].T
                count = layer.layout.shape[layer.output_axis]
                each = (codes.scales if codes.scales.size == count else codes.scales[0]).reshape(count, -1)[
                    :, 0
                ]
                scales = draft.constant(f"{layer.weight}/scales", each)
            self._weights[layer] = draft.constant(f"{layer.weight}/integers", integers), scales
        return self._weights[layer]

    def _widened(self, layer: Layer, output: str = "") -> str:
        """Return the weight as it was stored, in float."""
        draft, (integers, scales), shape = self._draft, self._stored(layer), layer.layout.shape
        if self._plan.symmetric or not layer.others:
            return self._dequantize(layer, integers, layer.output_axis, output)
        # onnxruntime folds these as it loads the model. A DequantizeLinear would run each time.
        spread = np.array([-1] + [1] * (len(shape) - layer.output_axis - 1), np.int64)
        scales = draft.add("Reshape", scales, draft.constant(f"{layer.weight}/by_output", spread))
        return draft.add("Mul", draft.add("Cast", integers, to=onnx.TensorProto.FLOAT), scales, output=output)

    def _matrix(self, layer: Layer) -> str:
        """Return the weight as [inputs, outputs], in float."""
        integers = self._stored(layer)[0]
        if layer.lookups and self._plan.symmetric:  # TensorRT takes stored integers only to dequantise them
            return self._draft.add("Transpose", self._widened(layer))
        return self._dequantize(
            layer, self._draft.add("Transpose", integers) if layer.lookups else integers, 1
        )

    def _dequantize(self, layer: Layer, integers: str, axis: int, output: str = "") -> str:
        zeros = np.zeros(layer.layout.shape[layer.output_axis], np.int8)
        operands = self._stored(layer)[1], self._draft.constant(f"{layer.weight}/zero_points", zeros)
        return self._draft.add("DequantizeLinear", integers, *operands, output=output, axis=axis)

    def _convolve(self, layer: Layer, product: Product, output: str) -> None:
        draft, precision = self._draft, self._precisions[layer]
        bias, stem = self._plan.bias(layer, product, precision), f"{layer.weight}/bias"
        if precision is not Precision.INT8 or self._plan.symmetric:  # TensorRT refuses an int32 bias
            site = site_of(layer, product)
            value = self._integer_input(site)[0] if precision is Precision.INT8 else product.input
            biases = [] if bias is None else [draft.constant(stem, bias)]
        else:
            (value, grid), biases = self._integer_input(site_of(layer, product)), []
            if bias is not None:
                scales = self._plan.codes(layer, precision).scales.reshape(-1) * grid.scale
                steps = np.clip(np.rint(bias / scales.astype(np.float64)), -_INT32_LIMIT, _INT32_LIMIT)
                stored = draft.constant(stem, steps.astype(np.int32))
                units = draft.constant(f"{stem}/scales", scales)
                biases = [draft.add("DequantizeLinear", stored, units, axis=0)]
        draft.keep(product.node, [value, self._widened(layer), *biases], output)

    def _multiply(self, layer: Layer, product: Product, result: str) -> None:
        draft, precision, site = self._draft, self._precisions[layer], site_of(layer, product)
        bias, name = self._plan.bias(layer, product, precision), product.node.name
        # Where it can, onnxruntime makes a float Gemm of a MatMul and an Add. It leaves a Sum alone.
        shielded = not (precision.in_blocks or self._plan.symmetric) and self._could_become_gemm(
            product, site
        )
        output = result if bias is None and not shielded else draft.fresh(f"{product.output}/product")
        value = self._integer_input(site)[0] if precision is Precision.INT8 else self._float_input(product)
        if precision.in_blocks:
            draft.add(
                "com.microsoft::MatMulNBits",
                value,
                *self._stored(layer),
                output=output,
                name=name,
                K=layer.layout.inputs,
                N=layer.layout.outputs,
                bits=precision.bits,
                block_size=BLOCK,
                accuracy_level=_INT8_ARITHMETIC,
            )
        else:
            draft.add("MatMul", value, self._matrix(layer), output=output, name=name)
        if output != result:
            # An Add's bias may have more axes than the product, and so add them to the result.
            shape = (
                product.bias_tensor.dims if product.bias_tensor and product.node.op_type == "MatMul" else -1
            )
            biases = [] if bias is None else [draft.constant(f"{layer.weight}/bias", bias.reshape(shape))]
            draft.add("Sum" if shielded else "Add", output, *biases, output=result)

    def _could_become_gemm(self, product: Product, site: Site) -> bool:
        peaks = self._plan.peaks.get(site)
        is_matrix = product.node.op_type == "Gemm" or (peaks is not None and peaks.rank == 2)
        return is_matrix or self._has_fixed_shapes

    def _look_up(self, layer: Layer, node: onnx.NodeProto, output: str) -> None:
        draft, precision, indices = self._draft, self._precisions[layer], node.input[1]
        integers, scales = self._stored(layer)
        by_row = draft.constant(f"{layer.weight}/by_row", np.array([layer.layout.outputs, -1], np.int64))
        if precision.in_blocks:
            draft.add(
                "com.microsoft::GatherBlockQuantized",
                draft.add("Reshape", integers, by_row),
                indices,
                scales,
                output=output,
                name=node.name,
                bits=precision.bits,
                block_size=BLOCK,
            )
        elif self._plan.symmetric:
            draft.keep(node, [self._widened(layer), indices], output)
        else:  # a DequantizeLinear before the Gather would widen the whole table on every run
            rows = draft.add("Cast", draft.add("Gather", integers, indices), to=onnx.TensorProto.FLOAT)
            steps = draft.add("Gather", draft.add("Reshape", scales, by_row), indices)
            draft.add("Mul", rows, steps, output=output, name=node.name)
