"""The quantiser alone, with no container."""

import numpy as np
import pytest

from tests.quant.layers import layer_for
from weightsmith.core.checkpoint import Checkpoint
from weightsmith.core.tensor import ArrayTensor
from weightsmith.quant import round as rounding
from weightsmith.quant.model import Matrix, MatrixSet
from weightsmith.quant.quantizer import Quantizer
from weightsmith.quant.schemes.integer import IntegerScheme
from weightsmith.quant.statistics import Layout

SCHEMES = [
    IntegerScheme(-4, 3, group_size=16),
    IntegerScheme(-8, 7, group_size=128),
    IntegerScheme(-32, 31, group_size=32),
]


class Layers(dict):
    def of_group(self, name, group):
        return self[name]


@pytest.fixture
def model():
    """Two matrices that must take one scheme, of which the second is stored transposed."""
    rng = np.random.default_rng(0)
    arrays = {name: np.float32(rng.normal(size=(96, 256))) for name in "ab"}
    statistics = Layers({name: layer_for(Layout((96, 256)), rng) for name in arrays})
    matrices = [Matrix(ArrayTensor(arrays[name]), name, is_transposed=name == "b") for name in arrays]
    checkpoint = Checkpoint({"a": ArrayTensor(arrays["a"]), "b": ArrayTensor(arrays["b"].T.copy())})
    return Quantizer({"both": MatrixSet(matrices, SCHEMES)}, statistics, 1), checkpoint


def test_each_hessian_is_factorised_once_however_many_schemes_are_tried(model, monkeypatch):
    quantizer, calls, factorise = model[0], [], rounding.factorise
    monkeypatch.setattr(rounding, "factorise", lambda *given: calls.append(1) or factorise(*given))
    quantizer.candidates()
    for scheme in SCHEMES:
        quantizer.quantize({"both": scheme})
    assert len(calls) == 2


def test_the_estimate_falls_with_each_bit_as_the_error_of_the_weights_does(model):
    quantizer, original = model
    options = quantizer.candidates()["both"].options
    squares = []
    for scheme in SCHEMES:
        rounded = quantizer.quantize({"both": scheme}).dequantized(original)
        squares.append(sum(np.square(rounded[name].numpy() - original[name].numpy()).sum() for name in "ab"))
    assert np.log2(options[0].loss / options[2].loss) == pytest.approx(6, abs=1)
    assert np.log2(squares[0] / squares[2]) == pytest.approx(6, abs=1)
