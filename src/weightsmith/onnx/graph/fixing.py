"""`--shape`: giving a model's inputs fixed shapes, and folding the arithmetic that then is constant."""

from collections.abc import Mapping, Sequence

import onnx
from onnx import helper, numpy_helper

from weightsmith.core.errors import InputError
from weightsmith.core.patterns import suggest
from weightsmith.onnx.graph.draft import Draft
from weightsmith.onnx.graph.nodes import operator_of
from weightsmith.onnx.graph.shapes import Shape, fixed_lengths, infer, input_shapes, without_weights


def shapes_given(model: onnx.ModelProto, given: Mapping[str, Sequence[int]]) -> dict[str, Shape | None]:
    """Return every input's shape. A length given for a named axis holds in every input with that axis."""
    shapes = input_shapes(model)
    for name in given.keys() - shapes.keys():
        raise InputError(f"The model has no input named {name!r}.{suggest(name, shapes)}")
    axes = {
        each.name: [axis.dim_param for axis in each.type.tensor_type.shape.dim] for each in model.graph.input
    }
    named = {axis: n for name in given for axis, n in zip(axes[name], given[name], strict=False)}
    for name, shape in shapes.items():
        if shape is not None:
            known = zip(axes[name], shape, strict=True)
            shapes[name] = tuple(named.get(axis, n) if axis not in ("", "?") else n for axis, n in known)
    return shapes | {name: tuple(shape) for name, shape in given.items()}


def fix_shapes(model: onnx.ModelProto, given: Mapping[str, Sequence[int]]) -> onnx.ModelProto:
    """Return a copy of the model that takes only inputs of these shapes."""
    shapes, declared = shapes_given(model, given), input_shapes(model)
    for name, shape in given.items():
        if (axes := declared[name]) is not None and (
            len(axes) != len(shape) or any(a not in (None, b) for a, b in zip(axes, shape, strict=True))
        ):
            allowed = "x".join("?" if length is None else str(length) for length in axes) or "a scalar"
            raise InputError(f"--shape cannot make {name!r} {'x'.join(map(str, shape))}: it is {allowed}.")
    known = infer(without_weights(model), {name: shape for name, shape in shapes.items() if shape})
    draft = Draft(model)
    for node in model.graph.node:
        name = next(iter(node.output), "")
        if name in known.values and operator_of(node) not in ("Constant", "Identity"):
            unnamed = numpy_helper.from_array(numpy_helper.to_array(known.values[name]))
            draft.add("Constant", output=name, value=unnamed)
        else:
            draft.keep(node)
    fixed = draft.finish()
    del fixed.graph.value_info[:]
    for each in (*fixed.graph.input, *fixed.graph.output):
        if (lengths := fixed_lengths(known.shapes.get(each.name))) is not None:
            each.type.CopyFrom(helper.make_tensor_type_proto(each.type.tensor_type.elem_type, lengths))
    return fixed
