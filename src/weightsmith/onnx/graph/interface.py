"""The inputs, outputs and opsets that a graph declares."""

import onnx

from weightsmith.onnx.graph.shapes import input_shapes, shape_of
from weightsmith.shrink.summary import Interface, Port


def interface_of(model: onnx.ModelProto) -> Interface:
    fed = input_shapes(model)
    return Interface(
        inputs=[_port(each) for each in model.graph.input if each.name in fed],
        outputs=[_port(each) for each in model.graph.output],
        opsets={each.domain or "ai.onnx": each.version for each in model.opset_import},
    )


def _port(value: onnx.ValueInfoProto) -> Port:
    tensor, lengths = value.type.tensor_type, shape_of(value.type)
    if tensor.elem_type not in onnx.helper.get_all_tensor_dtypes():
        kind = value.type.WhichOneof("value") or "undeclared"
        return Port(name=value.name, dtype=kind.removesuffix("_type"), shape=None)
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type).name.replace("object", "string")
    axes = [
        axis.dim_param or "?" if n is None else n
        for axis, n in zip(tensor.shape.dim, lengths or (), strict=True)
    ]
    return Port(name=value.name, dtype=dtype, shape=None if lengths is None else axes)
