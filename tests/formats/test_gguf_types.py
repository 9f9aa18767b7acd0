"""Each of GGUF's block types, decoded by the gguf package."""

from ctypes import c_int64, c_void_p

import gguf
import numpy as np
import pytest

from tests.quant.layers import layer_for, rounded
from weightsmith.codecs import _native
from weightsmith.formats.gguf.types import TYPES
from weightsmith.quant.statistics import LayerStatistics, Layout

CODEBOOKS = ["IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"]


def awkward_weights(seed):
    rng = np.random.default_rng(seed)
    weights = np.float32(rng.standard_t(4, size=(1, 24, 512)) * 10 ** rng.uniform(-4, 0, size=(24, 1)))
    weights[0, 0], weights[0, 1], weights[0, 2], weights[0, 3, 40:] = 0, 0.37, np.abs(weights[0, 2]), 0
    weights[0, 4] *= 1e-9
    weights[0, 5, 300] = 1000 * np.abs(weights[0, 5]).max()
    weights[0, 6] *= 10 ** rng.uniform(-4, 0, size=512)
    return weights


@pytest.mark.parametrize("is_calibrated", [False, True])
@pytest.mark.parametrize("name", TYPES)
def test_blocks_decode_to_the_values_that_were_meant(name, is_calibrated):
    type, weights = TYPES[name], awkward_weights(is_calibrated)
    statistics = layer_for(Layout((24, 512)), np.random.default_rng(0)) if is_calibrated else None
    codes = rounded(weights, type.scheme, statistics)
    decoded = gguf.dequantize(type.pack(codes).reshape(24, -1), type.id)
    np.testing.assert_array_equal(decoded, codes.values()[0])
    assert type.scheme.bits == 8 * gguf.GGML_QUANT_SIZES[type.id][1] / type.length
    if not is_calibrated:
        error, size = (np.linalg.norm(each[0, 7:]) for each in (decoded - weights, weights))
        assert error < 2.6 * 2.0 ** -min(type.scheme.code_bits, type.scheme.bits) * size


@pytest.mark.parametrize("name", ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0"])
def test_searched_scales_lose_less_than_the_gguf_packages_own(name):
    type, weights = TYPES[name], np.float32(np.random.default_rng(0).normal(size=(1, 64, 256)))
    theirs = gguf.dequantize(gguf.quantize(weights[0], type.id), type.id)
    ours = rounded(weights, type.scheme).values()
    assert np.square(ours - weights).sum() < 0.92 * np.square(theirs - weights).sum()


@pytest.mark.parametrize("name", CODEBOOKS)
def test_a_codebook_loses_less_than_llama_cpps_own_search_by_the_same_weights(name):
    ggml = pytest.importorskip("weightsmith.llama.ggml")._library
    type, rng = TYPES[name], np.random.default_rng(0)
    weights, power = np.float32(rng.normal(size=(1, 64, 256))), np.ones(256, np.float32)
    blocks = np.empty((64, gguf.GGML_QUANT_SIZES[type.id][1]), np.uint8)
    source, target, costs = (c_void_p(each.ctypes.data) for each in (weights, blocks, power))
    ggml.ggml_quantize_chunk(int(type.id), source, target, *map(c_int64, (0, 64, 256)), costs)
    theirs, ours = gguf.dequantize(blocks, type.id), rounded(weights, type.scheme).values()
    assert np.square(ours - weights).sum() < 0.97 * np.square(theirs - weights).sum()


@pytest.mark.parametrize("name", CODEBOOKS)
def test_a_codebook_reaches_a_huge_weight_that_matters_and_keeps_a_row_of_zeros(name):
    weights = np.float32(np.random.default_rng(0).normal(size=(1, 33, 256)))
    hessian = np.eye(256, dtype=np.float32)[None]
    weights[0, :, 5], weights[0, 32], hessian[0, 5, 5] = -100, 0, 1e4
    layer = LayerStatistics(Layout((33, 256)), hessian, 0 * hessian[:, 0], 1 << 20)
    values = rounded(weights, TYPES[name].scheme, layer).values()[0]
    np.testing.assert_allclose(values[:32, 5], -100, rtol=0.01)
    assert not values[32].any()


@pytest.mark.parametrize("name", CODEBOOKS)
def test_a_codebook_uses_the_correlation_within_a_vector_and_between_vectors(name):
    rng, scheme = np.random.default_rng(0), TYPES[name].scheme
    weights = np.float32(rng.normal(size=(1, 32, 256)))
    for together in (np.arange(256) // 4, np.arange(256) % 16):
        hessian = np.float32(0.1 * np.eye(256) + (together[:, None] == together))[None]
        layer = LayerStatistics(Layout((32, 256)), hessian, 0 * hessian[:, 0], 1 << 20)
        plain, fed = (layer.loss(weights, rounded(weights, scheme, each).values()) for each in (None, layer))
        assert fed < 0.85 * plain


@pytest.mark.parametrize("name", ["IQ4_XS", "Q4_K", "Q6_K", *CODEBOOKS])
def test_every_instruction_set_gives_the_same_blocks(name):
    weights = awkward_weights(2)[:, 3:8, 256:]  # few, since this is also run under emulation
    results, statistics = set(), layer_for(Layout((5, 256)), np.random.default_rng(0))
    for kernels in _native.usable_kernels():  # the best comes last, and so stays chosen
        _native.choose_kernels(kernels)
        results.add(TYPES[name].pack(rounded(weights, TYPES[name].scheme, statistics)).tobytes())
    assert len(results) == 1
