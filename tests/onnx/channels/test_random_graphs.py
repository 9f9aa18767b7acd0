"""Removing channels equals masking them, on graphs put together from blocks.

A block takes a value of shape [n, width, 4, 4], and returns another with its width.
"""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import TensorProto, helper

from tests.onnx.building import Builder
from tests.onnx.channels.masking import remove_and_check


def plain(b, x, width):
    makes = int(b.random.choice([4, 8, 12, 16]))
    return b.conv(x, width, makes, kernel=3), makes


def normalised(b, x, width):
    statistics = [b.weight(width), b.weight(width), b.weight(width), b.weight(width, low=0.5)]
    return b.node("BatchNormalization", x, *statistics), width


def instance_normalised(b, x, width):
    return b.node("InstanceNormalization", x, b.weight(width), b.weight(width), epsilon=0.1), width


def activated(b, x, width):
    x = b.node(str(b.random.choice(["Relu", "Sigmoid", "Tanh", "HardSigmoid", "LeakyRelu"])), x)
    x = b.node("Clip", x, b.constant(np.float32(-3)), b.constant(np.float32(3)))
    return b.node("HardSwish" if b.opset >= 14 else "Identity", x), width


def prelu(b, x, width):
    return b.node("PRelu", x, b.weight(width, 1, 1)), width


def affine(b, x, width):
    bias = b.node("Reshape", b.weight(width), b.constant([1, width, 1, 1]))
    scaled = b.node("Mul", b.weight(1, width, 1, 1), b.node("Mul", x, b.weight(1)))
    return b.node("Add", b.node("Add", scaled, bias), b.weight(4, 4)), width


def residual(b, x, width):
    return b.node("Add", x, b.conv(b.node("Relu", b.conv(x, width, 8)), 8, width)), width


def dense(b, x, width):
    return b.node("Concat", b.conv(x, width, 8), x, axis=-3), width + 8


def concat_then_add(b, x, width):
    joined = b.node("Concat", b.conv(x, width, 4), b.conv(x, width, 8), axis=1)
    return b.node("Add", joined, b.conv(x, width, 12)), 12


def doubled(b, x, width):
    return b.node("Concat", x, b.node("Neg", x), axis=1), 2 * width


def squeeze_and_excite(b, x, width):
    squeezed = b.node("Relu", b.conv(b.node("GlobalAveragePool", x), width, 4))
    return b.node("Mul", x, b.node("Sigmoid", b.conv(squeezed, 4, width))), width


def excite_by_gemm(b, x, width):
    mean = b.with_integers("ReduceMean", x, "axes", [2, -1], since=18, keepdims=0)
    hidden = b.node("Gemm", mean, b.weight(4, width), b.weight(4), transB=1)
    gate = b.node("Gemm", hidden, b.weight(4, width), b.weight(1, width))
    return b.node("Mul", b.with_integers("Unsqueeze", gate, "axes", [2, -1], since=13), x), width


def excite_by_view(b, x, width):
    pooled = b.node("Reshape", b.node("GlobalMaxPool", x), b.constant([0, -1]))
    gate = b.node("MatMul", pooled, b.weight(width, width))
    front = b.node("Slice", b.node("Shape", x), b.constant([0]), b.constant([2]))
    shape = b.node("Concat", front, b.constant([1, 1]), axis=0)
    return b.node("Mul", x, b.node("Reshape", b.node("Sigmoid", gate), shape)), width


def spatial_gate(b, x, width):
    return b.node("Mul", b.node("Sigmoid", b.conv(x, width, 1)), x), width


def depthwise(b, x, width):
    makes = width * int(b.random.choice([1, 2]))
    return b.conv(x, width, makes, group=width, kernel=3), makes


def grouped(b, x, width):
    return b.conv(x, width, 8, group=2), 8


def transposed(b, x, width):
    group = int(b.random.choice([1, 2, width]))
    makes = 2 * width if group == width else 8
    weight = b.weight(width, makes // group, 2, 2)
    larger = b.node("ConvTranspose", x, weight, b.weight(makes), group=group, strides=[2, 2])
    return b.node("MaxPool", larger, kernel_shape=[2, 2], strides=[2, 2]), makes


def padded(b, x, width):
    larger = b.node("Pad", x, b.constant([0, 0, 1, 0, 0, 0, 0, 1]))
    return b.node("AveragePool", larger, kernel_shape=[2, 2]), width


def resized(b, x, width):
    nothing = b.constant(np.zeros(0, np.float32))
    larger = b.node("Resize", x, nothing, b.constant(np.float32([1, 1, 2, 2])))
    batch = b.node("Gather", b.node("Shape", x), b.constant([0]))
    sizes = b.node("Concat", batch, b.constant([width, 4, 4]), axis=0)
    return b.node("Resize", larger, nothing, nothing, sizes, mode="linear"), width


def channels_last(b, x, width):
    product = b.node("MatMul", b.node("Transpose", x, perm=[0, 2, 3, 1]), b.weight(width, 8))
    return b.node("Transpose", b.node("Add", product, b.weight(8)), perm=[0, 3, 1, 2]), 8


def gated(b, x, width):
    parts = {"num_outputs": 2} if b.opset >= 18 else {}
    value, gate = b.node("Split", b.conv(x, width, 16), axis=1, outputs=2, **parts)
    return b.node("Mul", value, b.node("Sigmoid", gate)), 8


def partial(b, x, width):
    kept, worked = b.with_integers(
        "Split", b.conv(x, width, 12), "split", [4, 8], since=13, axis=1, outputs=2
    )
    return b.node("Concat", b.conv(worked, 8, 4), kept, axis=1), 8


def recurrent(b, x, width):
    weight = b.weight(width, width, 1, 1)
    return b.node("Conv", b.node("Tanh", b.node("Conv", x, weight)), weight), width


def shared_bias(b, x, width):
    bias = b.weight(8)
    return b.node("Conv", b.node("Conv", x, b.weight(8, width, 1, 1), bias), b.weight(8, 8, 1, 1), bias), 8


def softmax(b, x, width):
    return b.node("Softmax", x, axis=1), width


def shuffled(b, x, width):
    halves = b.node("Reshape", x, b.constant([0, 2, width // 2, 4, 4]))
    return b.node(
        "Reshape", b.node("Transpose", halves, perm=[0, 2, 1, 3, 4]), b.constant([0, -1, 4, 4])
    ), width


def divided_by_width(b, x, width):
    count = b.node("Gather", b.node("Shape", x), b.constant(1))
    return b.node("Div", x, b.node("Cast", count, to=TensorProto.FLOAT)), width


def branching(b, x, width):
    def branch(operator):
        name = f"{operator}_branch{len(b.nodes)}"
        output = helper.make_tensor_value_info(name, TensorProto.FLOAT, None)
        return helper.make_graph([helper.make_node(operator, [x], [name])], name, [], [output])

    return b.node("If", b.constant(True), then_branch=branch("Neg"), else_branch=branch("Abs")), width


def with_input(b, x, width):
    return b.node("Concat", "x", x, axis=1), width + 4


def over_the_input(b, x, width):
    mean = b.with_integers("ReduceMean", "x", "axes", [1], since=18)
    return b.node("Add", b.node("Mul", b.conv(x, width, 1), "x"), mean), 4


def flat_head(b, x, width):
    hidden = b.node("Gemm", b.node("Flatten", x), b.weight(8, width * 16), transB=1)
    return b.node("MatMul", b.node("Relu", hidden), b.weight(8, 3))


def reshaped_head(b, x, width):
    return b.node("Gemm", b.node("Reshape", x, b.constant([-1, width * 16])), b.weight(width * 16, 3))


def viewed_head(b, x, width):
    batch = b.node("Gather", b.node("Shape", x), b.constant(0))
    shape = b.node(
        "Concat", b.with_integers("Unsqueeze", batch, "axes", [0], since=13), b.constant([-1]), axis=0
    )
    return b.node("MatMul", b.node("Reshape", x, shape), b.weight(width * 16, 3))


def squeezed_head(b, x, width):
    pooled = b.with_integers("Squeeze", b.node("GlobalAveragePool", x), "axes", [2, 3], since=13)
    return b.node("Gemm", pooled, b.weight(width, 3))


def conv_head(b, x, width):
    return b.conv(x, width, 3)


FOLLOWED = [
    *(plain, normalised, instance_normalised, activated, prelu, affine, residual, dense, concat_then_add),
    *(doubled, squeeze_and_excite, excite_by_gemm, excite_by_view, spatial_gate, depthwise, grouped),
    *(transposed, padded, resized, channels_last, gated, partial, recurrent, shared_bias, with_input),
]
NOT_FOLLOWED = [softmax, shuffled, divided_by_width, branching]
HEADS = [flat_head, reshaped_head, viewed_head, squeezed_head, conv_head]


def build(blocks, head, batch="n", **options):
    b = Builder({"x": [batch, 4, 4, 4]}, **options)
    x, width = b.conv("x", 4, 16), 16
    for block in blocks:
        x, width = block(b, x, width)
    return b.model(head(b, x, width))


@settings(max_examples=150)
@given(
    blocks=st.lists(st.sampled_from([*FOLLOWED, *NOT_FOLLOWED, over_the_input]), min_size=2, max_size=6),
    head=st.sampled_from(HEADS),
    batch=st.sampled_from(["n", 1, 4]),
    opset=st.sampled_from([11, 13, 17, 19]),
    storage=st.sampled_from(["initializer", "node", "identity"]),
    seed=st.integers(0, 1000),
    share=st.sampled_from([0.2, 0.3, 0.5, 0.75, 0.99]),
)
def test_removing_channels_equals_masking_them(blocks, head, batch, opset, storage, seed, share):
    remove_and_check(build(blocks, head, batch, opset=opset, storage=storage, seed=seed), share)


@pytest.mark.parametrize("opset", [11, 19])
@pytest.mark.parametrize(
    ("block", "head"), [*((block, conv_head) for block in FOLLOWED), *((plain, head) for head in HEADS)]
)
def test_every_group_but_the_output_is_halved(block, head, opset):
    *inner, last = remove_and_check(build([block], head, opset=opset), 0.5).groups
    assert all(group.width_after == max(1, group.width_before // 2) for group in inner)
    assert (last.width_after, "the model's output" in last.reason) == (3, True)


@pytest.mark.parametrize(
    ("block", "operator"), list(zip(NOT_FOLLOWED, ["Softmax", "Reshape", "Cast", "If"], strict=True))
)
def test_a_group_that_meets_what_is_not_understood_stays_whole_and_others_go_on(block, operator):
    stopped, narrowed, _ = remove_and_check(build([block, shared_bias], lambda b, x, width: x), 0.5).groups
    assert stopped.width_after == 16
    assert stopped.reason.startswith(operator)
    assert (narrowed.width_after, narrowed.reason) == (4, None)
