"""Small models, made with the onnx library."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

node = helper.make_node


def weights(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng(seed).normal(size=shape).astype(dtype)


def raw(name, array):
    return numpy_helper.from_array(array, name)


def typed(name, array):
    return helper.make_tensor(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape, array.ravel())


def constant(name, array):
    return node("Constant", [], [name], value=raw("", array))


def graph(nodes, initializers=(), inputs=("x",), outputs=("y",), **more):
    def described(names):
        return [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in names]

    return helper.make_graph(nodes, "g", described(inputs), described(outputs), initializers, **more)


def function(name, inputs, outputs, nodes, **more):
    return helper.make_function("local", name, inputs, outputs, nodes, [helper.make_opsetid("", 17)], **more)


def model(nodes, initializers=(), functions=(), **more):
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("local", 1)]
    main = graph(nodes, initializers, **more)
    return helper.make_model(main, opset_imports=opsets, ir_version=9, functions=functions)


def save(proto, path, **more):
    copy = onnx.ModelProto()
    copy.CopyFrom(proto)
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(copy, path, save_as_external_data=bool(more), size_threshold=0, **more)
    return path


def everywhere(arrays, hold=raw):
    """A model that runs, with a Conv weight in each place that can hold one."""
    branch = graph([node("Conv", ["c", "inner"], ["t"])], [hold("inner", arrays["inner"])], (), ["t"])
    body = [
        node("Constant", [], ["local"], value=hold("value", arrays["local"])),
        node("Conv", ["i", "local"], ["o"]),
    ]
    nodes = [
        node("Constant", [], ["held"], value=hold("value", arrays["held"])),
        node("Conv", ["x", "main"], ["a"]),
        node("Conv", ["a", "held"], ["b"]),
        node("Block", ["b"], ["c"], domain="local"),
        constant("flag", np.array(True)),
        node(
            "If",
            ["flag"],
            ["y"],
            then_branch=branch,
            else_branch=graph([node("Conv", ["c", "main"], ["e"])], (), (), ["e"]),
        ),
    ]
    return model(nodes, [hold("main", arrays["main"])], [function("Block", ["i"], ["o"], body)])


def conv_weights(seed=0, dtype=np.float32):
    return dict(
        zip(("main", "held", "inner", "local"), weights(4, 4, 4, 1, 1, seed=seed, dtype=dtype), strict=True)
    )
