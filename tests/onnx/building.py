"""Small ONNX models for tests, written a node at a time."""

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper


class Builder:
    """Its weights are all different, so a value tells where in the original it came from."""

    def __init__(self, inputs, *, opset=17, storage="initializer", seed=0):
        self.inputs = [
            helper.make_tensor_value_info(name, TensorProto.FLOAT, s) for name, s in inputs.items()
        ]
        self.opset, self.storage = opset, storage
        self.random = np.random.default_rng(seed)
        self.nodes, self.initializers = [], []
        self._seen = np.zeros(0, np.float32)

    def node(self, operator, *inputs, outputs=1, **attributes):
        name = f"{operator}{len(self.nodes)}"
        names = [name] if outputs == 1 else [f"{name}_{index}" for index in range(outputs)]
        self.nodes.append(helper.make_node(operator, inputs, names, **attributes))
        return name if outputs == 1 else names

    def constant(self, values, name=None):
        name = name or f"constant{len(self.nodes) + len(self.initializers)}"
        tensor = numpy_helper.from_array(np.asarray(values), name)
        if self.storage == "node":
            self.nodes.append(helper.make_node("Constant", [], [name], value=tensor))
        else:
            self.initializers.append(tensor)
        return self.node("Identity", name) if self.storage == "identity" and np.size(values) else name

    def weight(self, *shape, name=None, low=-1.0):
        size = int(np.prod(shape))
        values = self.random.uniform(low, 1, 2 * size + 8) * 2 / np.sqrt(np.prod(shape[1:]) + 3)
        fresh = self.random.permutation(np.setdiff1d(values.astype(np.float32), self._seen))[:size]
        self._seen = np.concatenate([self._seen, fresh])
        return self.constant(fresh.reshape(shape), name)

    def conv(self, x, reads, makes, *, group=1, kernel=1, name=None):
        weight = self.weight(makes, reads // group, kernel, kernel, name=name)
        return self.node("Conv", x, weight, self.weight(makes), group=group, pads=[kernel // 2] * 4)

    def with_integers(self, operator, x, name, values, *, since, **attributes):
        """A node whose integers moved from an attribute to an input in the opset `since`."""
        if self.opset < since:
            return self.node(operator, x, **{name: values}, **attributes)
        return self.node(operator, x, self.constant(values), **attributes)

    def model(self, *outputs, ir_version=8):
        declared = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs]
        inputs = self.inputs + [
            helper.make_tensor_value_info(each.name, each.data_type, each.dims)
            for each in (self.initializers if ir_version < 4 else ())
        ]
        graph = helper.make_graph(self.nodes, "test", inputs, declared, self.initializers)
        domains = {node.domain for node in self.nodes} - {""}
        opsets = [helper.make_opsetid("", self.opset), *(helper.make_opsetid(each, 1) for each in domains)]
        # Inference records every shape, as exporters do, and those go stale when the graph changes.
        model = helper.make_model(graph, opset_imports=opsets, ir_version=ir_version)
        return onnx.shape_inference.infer_shapes(model)


def run(model, **feeds):
    """The outputs from onnxruntime itself."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def linear(weight, *, batch="n", output="logits"):
    """A model whose output is `x @ weight`."""
    builder = Builder({"x": [batch, len(weight)]})
    product = builder.node("MatMul", "x", builder.constant(np.float32(weight), "weight"))
    builder.nodes.append(helper.make_node("Identity", [product], [output]))
    return builder.model(output)
