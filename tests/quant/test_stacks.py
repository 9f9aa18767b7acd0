import numpy as np
import pytest
import torch

import weightsmith as ws
from weightsmith.core.tensor import ArrayTensor
from weightsmith.formats.statistics import open_statistics, write_statistics
from weightsmith.quant.stacks import PooledStatistics, StackSums, with_unseen
from weightsmith.quant.statistics import Layout
from weightsmith.sources.pretrained import open_pretrained
from weightsmith.sources.source import open_source
from weightsmith.storage.outputs import Output

EXPERTS, INPUTS = 24, 96
LAYOUT = Layout((EXPERTS, 4, INPUTS), EXPERTS, stacked=True)


def routed(tokens):
    """Vectors that bfloat16 holds, of which some come twice, each for two experts. The last gets none."""
    rng = np.random.default_rng(tokens)
    vectors = rng.integers(-100, 120, (tokens, INPUTS)).astype(np.float32) / 32
    vectors[-5:] = vectors[0]
    return vectors, np.argsort(rng.random((tokens, EXPERTS - 1)), axis=1)[:, :2]


def expected_hessians(vectors, met):
    own = [vectors[(met == expert).any(axis=1)].astype(np.float64) for expert in range(EXPERTS)]
    pooled = vectors.T @ vectors / len(vectors)
    return [(x.T @ x + max(INPUTS - len(x), 0) * pooled) / max(INPUTS, len(x)) for x in own]


@pytest.mark.parametrize("library", [np, torch])
@pytest.mark.parametrize(("tokens", "keeps_vectors"), [(300, True), (800, True), (2500, False)])
def test_a_stack_is_stored_as_the_smaller_thing_and_reads_the_same(tmp_path, library, tokens, keeps_vectors):
    (vectors, met), sums = routed(tokens), StackSums(LAYOUT, library)
    for some in np.array_split(np.arange(tokens), 17):
        sums.add(library.asarray(vectors[some]), met[some])
    layer = sums.statistics()
    assert isinstance(layer, PooledStatistics) == keeps_vectors

    weights = {"w": np.ones(LAYOUT.shape, np.float32)}
    ws.save(weights, tmp_path / "w.safetensors")
    size = write_statistics(
        {"w": layer}, {"w": ArrayTensor(weights["w"])}, Output(tmp_path / "w.stats", False)
    )
    assert size == pytest.approx(StackSums.sizes(LAYOUT, tokens)[1], rel=0.1)
    found = open_statistics(
        tmp_path / "w.stats", open_pretrained(open_source(tmp_path / "w.safetensors")).model
    )
    expected = expected_hessians(vectors, met)
    np.testing.assert_allclose(found["w"].hessian, expected, atol=1e-3)
    for expert in (0, 5, EXPERTS - 1):
        np.testing.assert_allclose(found.of_group("w", expert).hessian[0], expected[expert], atol=1e-3)


def test_a_vector_that_comes_to_each_of_its_experts_in_turn_is_kept_once():
    (vectors, met), sums = routed(200), StackSums(LAYOUT)
    for expert in range(EXPERTS):
        own = vectors[(met == expert).any(axis=1)]
        sums.add(own, np.full((len(own), 1), expert))
    layer = sums.statistics()
    assert len(layer.vectors) == 195
    np.testing.assert_allclose(layer.apart().hessian, expected_hessians(vectors, met), atol=1e-4)


def test_an_expert_that_no_token_reached_is_taken_to_get_a_few():
    np.testing.assert_allclose(with_unseen(np.array([[99], [1], [0]]), 100)[:, 0], [99 + 16, 1 + 16, 16])
