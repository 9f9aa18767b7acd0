import numpy as np
import pytest

from tests.onnx.building import Builder, linear
from weightsmith.onnx.runtime.outputs import compare_outputs
from weightsmith.onnx.runtime.sessions import Session
from weightsmith.sources.inputs import Inputs

random = np.random.default_rng(0)
X, FIRST = random.normal(size=(75, 6)), random.normal(size=(6, 5))
SECOND = FIRST + 0.3 * random.normal(size=FIRST.shape)


@pytest.fixture
def compared(tmp_path):
    np.savez(tmp_path / "x.npz", x=X)

    def measure(*models):
        return compare_outputs(*(Session(each, threads=1) for each in models), Inputs(tmp_path / "x.npz"))

    return measure


def softmax(logits):
    return np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)


def mean_kl():
    p, q = softmax(X @ FIRST), softmax(X @ SECOND)
    return (p * np.log(p / q)).sum(-1).mean()


@pytest.mark.parametrize("batch", ["n", 1, 8])
def test_the_figures_are_those_of_all_samples_taken_together(compared, batch):
    result = compared(linear(FIRST), linear(SECOND, batch=batch))
    [output], a, b = result.outputs, X @ FIRST, X @ SECOND
    assert result.samples == 75
    assert output.max_error == pytest.approx(np.abs(a - b).max(), rel=1e-4)
    assert output.relative_error == pytest.approx(np.linalg.norm(a - b) / np.linalg.norm(a), rel=1e-4)
    assert output.kl == pytest.approx(mean_kl(), rel=1e-4)
    assert output.top1_agreement == (a.argmax(1) == b.argmax(1)).mean()


def test_probabilities_are_not_put_through_a_second_softmax(compared):
    def model(weight):
        b = Builder({"x": ["n", 6]})
        return b.model(b.node("Softmax", b.node("MatMul", "x", b.constant(np.float32(weight)))))

    assert compared(model(FIRST), model(SECOND)).outputs[0].kl == pytest.approx(mean_kl(), rel=1e-4)


def test_embeddings_get_no_divergence(compared):
    [output] = compared(linear(FIRST, output="embedding"), linear(SECOND, output="embedding")).outputs
    assert (output.kl, output.top1_agreement) == (None, None)
    assert output.relative_error > 0


@pytest.mark.parametrize("weight", [FIRST, FIRST * 0, FIRST * np.nan])
def test_a_model_does_not_differ_from_itself(compared, weight):
    [output] = compared(linear(weight), linear(weight)).outputs
    assert (output.max_error, output.relative_error, output.kl or 0) == (0, 0, 0)


@pytest.mark.parametrize(("weight", "problem"), [(SECOND[:, :3], "shapes differ"), (SECOND * np.nan, "NaN")])
def test_an_output_that_cannot_be_compared_gives_the_reason_and_no_figure(compared, weight, problem):
    [output] = compared(linear(FIRST), linear(weight)).outputs
    assert problem in output.problem
    assert output.max_error is None


def test_renamed_outputs_pair_by_position(compared, notes):
    result = compared(linear(FIRST), linear(FIRST, output="y"))
    assert result.outputs[0].max_error == 0
    assert list(notes) == ["'logits' is compared with 'y', by position."]
