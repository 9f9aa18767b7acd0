"""Each of GGUF's block types, decoded by the gguf package."""

import gguf
import numpy as np
import pytest

from tests.quant.layers import layer_for, rounded
from weightsmith.codecs import _native
from weightsmith.formats.gguf.types import TYPES
from weightsmith.quant.statistics import Layout


def awkward_weights(seed):
    rng = np.random.default_rng(seed)
    weights = np.float32(rng.standard_t(4, size=(1, 24, 512)) * 10 ** rng.uniform(-4, 0, size=(24, 1)))
    weights[0, 0], weights[0, 1], weights[0, 2], weights[0, 3, 40:] = 0, 0.37, np.abs(weights[0, 2]), 0
    weights[0, 4] *= 1e-9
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
        assert np.linalg.norm(decoded - weights) < 2.6 * 2.0**-type.scheme.code_bits * np.linalg.norm(weights)


@pytest.mark.parametrize("name", ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0"])
def test_searched_scales_lose_less_than_the_gguf_packages_own(name):
    type, weights = TYPES[name], np.float32(np.random.default_rng(0).normal(size=(1, 64, 256)))
    theirs = gguf.dequantize(gguf.quantize(weights[0], type.id), type.id)
    ours = rounded(weights, type.scheme).values()
    assert np.square(ours - weights).sum() < 0.92 * np.square(theirs - weights).sum()


@pytest.mark.parametrize("name", ["IQ4_XS", "Q4_K", "Q6_K"])
def test_every_instruction_set_gives_the_same_blocks(name):
    results, statistics = set(), layer_for(Layout((24, 512)), np.random.default_rng(0))
    for kernels in _native.usable_kernels():  # the best comes last, and so stays chosen
        _native.choose_kernels(kernels)
        results.add(TYPES[name].pack(rounded(awkward_weights(2), TYPES[name].scheme, statistics)).tobytes())
    assert len(results) == 1
