"""The smallest ONNX model with a weight."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper


def save_matmul(path, weight, weight_name="w"):
    graph = helper.make_graph(
        [helper.make_node("MatMul", ["x", weight_name], ["y"], name="fc")],
        "matmul",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["batch", weight.shape[0]])],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, ["batch", weight.shape[1]])],
        [numpy_helper.from_array(weight.astype(np.float32), weight_name)],
    )
    onnx.save(helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 17)]), path)
    return path
