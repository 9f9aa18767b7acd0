import pytest

from tests.onnx.building import Builder
from weightsmith.onnx.graph.index import GraphIndex
from weightsmith.onnx.graph.layers import own_biases

LAYERS = {
    "gemm": (True, lambda b, w, c: b.node("Gemm", "x", w, c)),
    "added after": (True, lambda b, w, c: b.node("Add", c, b.node("MatMul", "x", w))),
    "behind Identity nodes": (
        True,
        lambda b, w, c: b.node("Gemm", "x", b.node("Identity", w), b.node("Identity", c)),
    ),
    "scaled": (False, lambda b, w, c: b.node("Gemm", "x", w, c, beta=2.0)),
    "one value": (False, lambda b, w, c: b.node("Gemm", "x", w, b.weight(1))),
    "one for each row": (False, lambda b, w, c: b.node("Gemm", "x", w, b.weight(4, 1))),
    "shared bias": (False, lambda b, w, c: b.node("Add", b.node("Gemm", "x", w, c), c)),
    "shared weight": (False, lambda b, w, c: b.node("MatMul", b.node("Gemm", "x", w, c), w)),
    "product read twice": (
        False,
        lambda b, w, c: b.node("Mul", product := b.node("MatMul", "x", w), b.node("Add", product, c)),
    ),
}


@pytest.mark.parametrize(("is_found", "layer"), LAYERS.values(), ids=LAYERS)
def test_a_bias_is_found_only_where_changing_it_shifts_that_layer_alone(is_found, layer):
    b = Builder({"x": [4, 4]})
    model = b.model(layer(b, b.weight(4, 4, name="w"), b.weight(4, name="c")))
    assert own_biases(GraphIndex(model.graph)) == ({"w": ("c", 1)} if is_found else {})
