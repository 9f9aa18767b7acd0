from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.quant.layers import layer_for, rounded
from weightsmith.core.dtypes import DTYPES
from weightsmith.quant.packing import pack_codes, unpack_codes
from weightsmith.quant.schemes.floating import FloatingScheme
from weightsmith.quant.schemes.integer import IntegerScheme
from weightsmith.quant.statistics import LayerStatistics, Layout


@given(
    st.integers(1, 3),
    st.integers(1, 270),
    st.sampled_from([None, 8, 32, 128]),
    st.integers(2, 8),
    st.booleans(),
)
def test_rounding_is_as_close_as_with_the_largest_weight_on_the_last_level(
    groups, inputs, size, bits, is_even
):
    high = 2 ** (bits - 1) - 1
    scheme = IntegerScheme(-high if is_even else -high - 1, high, group_size=size)
    weights = np.float32(np.random.default_rng(inputs).normal(size=(groups, 5, inputs)))
    codes = rounded(weights, scheme)
    assert scheme.low <= codes.codes.min() <= codes.codes.max() <= scheme.high
    blocks = scheme.in_groups(weights)
    peaks = np.take_along_axis(blocks, np.abs(blocks).argmax(axis=3)[..., None], axis=3)
    steps = peaks / scheme.low if size else np.abs(peaks) / scheme.high
    plain = np.clip(np.rint(blocks / steps), scheme.low, scheme.high) * steps - blocks
    errors = scheme.in_groups(codes.values() - weights)
    assert (np.square(errors).sum(axis=3) <= 1.001 * np.square(plain).sum(axis=3) + 1e-9).all()


@pytest.mark.parametrize("scale_type", ["float16", "bfloat16"])
def test_scales_are_exact_in_the_type_that_stores_them(scale_type):
    weights = np.float32(np.random.default_rng(0).normal(size=(1, 9, 64)))
    scales = rounded(weights, IntegerScheme(-8, 7, group_size=32, scale_type=DTYPES[scale_type])).scales
    np.testing.assert_array_equal(scales.astype(DTYPES[scale_type]).astype(np.float32), scales)


def test_outputs_whose_gradients_correlate_make_up_for_each_other():
    rng = np.random.default_rng(1)
    gradients = rng.normal(size=(500, 6)) @ rng.normal(size=(6, 128)) + 0.5 * rng.normal(size=(500, 128))
    coupling = np.float32(np.corrcoef(gradients.T))
    plain = replace(
        layer_for(Layout((128, 64)), rng), sensitivity=np.ones((1, 128), np.float32), coupling=None
    )
    weights = np.float32(rng.normal(size=(1, 128, 64)))

    def cost(layer):
        error = (rounded(weights, IntegerScheme(-8, 7, group_size=32), layer).values() - weights)[0]
        return np.trace(coupling @ error @ plain.hessian[0] @ error.T)

    assert cost(replace(plain, coupling=coupling)) < 0.6 * cost(plain)


SCHEMES = [
    IntegerScheme(-8, 7, group_size=128),
    IntegerScheme(0, 255, has_offset=True, group_size=64),
    IntegerScheme(-127, 127),
    FloatingScheme(DTYPES["float8_e4m3fn"]),
    FloatingScheme(DTYPES["float4_e2m1fn"], group_size=16),
]


@pytest.mark.parametrize("scheme", SCHEMES)
def test_error_feedback_lowers_the_output_error_in_every_scheme(scheme):
    rng = np.random.default_rng(2)
    inputs = rng.normal(size=(2000, 24)) @ rng.normal(size=(24, 256)) + rng.normal(size=(2000, 256))
    hessian, mean = np.float32(inputs.T @ inputs / 2000)[None], np.zeros((1, 256), np.float32)
    layer = LayerStatistics(Layout((16, 256)), hessian, mean, 2000)
    weights = np.float32(rng.normal(size=(1, 16, 256)))
    errors = [(rounded(weights, scheme, each).values() - weights)[0] for each in (None, layer)]
    assert np.linalg.norm(errors[0]) < 2.6 * 2.0 ** -min(scheme.code_bits, 6) * np.linalg.norm(weights)
    assert np.linalg.norm(inputs @ errors[1].T) < 0.7 * np.linalg.norm(inputs @ errors[0].T)


def test_fp8_is_rounded_as_torch_rounds_it():
    weights = np.float32(np.random.default_rng(3).normal(size=(1, 8, 64)))
    scales = torch.tensor(weights).abs().amax(2, keepdim=True) / 448
    expected = (torch.tensor(weights) / scales).to(torch.float8_e4m3fn).float() * scales
    np.testing.assert_array_equal(rounded(weights, SCHEMES[3]).values(), expected)


@given(st.integers(1, 8), st.integers(1, 70))
def test_packed_codes_are_one_little_endian_number(bits, count):
    numbers = np.random.default_rng(count).integers(1 << bits, size=(2, count), dtype=np.uint8)
    packed = pack_codes(numbers, bits)
    assert int.from_bytes(packed[1], "little") == sum(int(n) << bits * at for at, n in enumerate(numbers[1]))
    np.testing.assert_array_equal(unpack_codes(packed, bits, count), numbers)
