import struct

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.archive import reference
from tests.codecs.shapes import BF16, FP8, normal, nudged, structured
from weightsmith.codecs import _native
from weightsmith.codecs.blocks import CorruptError, block_layout, crc32c, decode_block, encode_block

REAL = [name for name in structured(2, 2) if name != "complex"]


@pytest.fixture
def paths():
    yield _native.usable_kernels()
    _native.choose_kernels(_native.usable_kernels()[-1])


def bits_per_value(array, base=None):
    return 8 * len(encode_block(array.ravel(), array.shape[1], base)) / array.size


def entropy(values):
    shares = np.unique(values, return_counts=True)[1] / values.size
    return -(shares * np.log2(shares)).sum()


@pytest.mark.parametrize("shape", [(3, 5), (41, 67), (93, 101), (301, 251), (523, 509)])
@pytest.mark.parametrize("with_base", [False, True])
def test_every_path_writes_the_same_bytes_and_reads_them_back(paths, shape, with_base):
    for name, array in structured(*shape).items():
        if name not in REAL:
            continue
        values = array.ravel()
        base = nudged(values) if with_base else None
        blocks = set()
        for path in paths:
            _native.choose_kernels(path)
            blocks.add(block := encode_block(values, shape[1], base))
            decoded = decode_block(block, values.dtype, values.size, shape[1], base)
            assert decoded.tobytes() == values.tobytes(), (name, path)
        assert len(blocks) == 1, name


@given(
    dtype=st.sampled_from([BF16, np.float16, np.float32]),
    count=st.integers(16_384, 25_000),
    dead=st.floats(0, 1),
    seed=st.integers(0, 99),
)
def test_raw_bits_apart_come_back_at_any_width_and_length(dtype, count, dead, seed):
    values, dead = normal(count, dtype, seed), int(dead * (ml_dtypes.finfo(dtype).nmant - 2))
    values[count // 3], values[count // 2], values[-1] = -0.0, np.inf, 0
    values = (values.view(f"u{values.itemsize}") >> dead << dead).view(dtype)
    blocks = set()
    for path in _native.usable_kernels():  # which ends with the default
        _native.choose_kernels(path)
        blocks.add(block := encode_block(values, 128))
        assert decode_block(block, values.dtype, count, 128).tobytes() == values.tobytes()
    assert len(blocks) == 1
    assert len(block) < 1.01 * len(encode_block(values, 128))


@pytest.mark.parametrize("name", ["bfloat16", "float16", "float32", "scaled"])
def test_raw_bits_apart_follow_the_specification(name):
    array = structured(199, 167)[name]
    block = encode_block(array.ravel(), 167)
    assert block[0] == 12
    assert reference.decode_block(block, False, array.dtype, array.size, 167) == array.tobytes()


@pytest.mark.parametrize("count", [16_384, (1 << 17) + 1, (1 << 20) - 1])  # 64, 128 and 256 lanes
@pytest.mark.parametrize("dtype", [BF16, np.float32])
@pytest.mark.parametrize("spread", [0, 3, 5])
def test_raw_bits_apart_come_back_with_no_escapes_or_with_many(paths, count, dtype, spread):
    rng = np.random.default_rng(count)
    values = (rng.choice([-1, 1], count) * 2 ** rng.uniform(-2 - spread, spread, count)).astype(dtype)
    blocks = set()
    for path in paths:
        _native.choose_kernels(path)
        blocks.add(block := encode_block(values, 1000))
        assert decode_block(block, values.dtype, count, 1000).tobytes() == values.tobytes()
    assert len(blocks) == 1
    assert block[0] == 12
    assert len(block) < 1.01 * len(encode_block(values, 1000))


def test_raw_bits_apart_cannot_be_nested():
    values = normal(20_000, BF16)
    inner = encode_block(values, 4096)
    outer = b"\x0c" + struct.pack("<II", values.size, len(inner)) + inner
    with pytest.raises(CorruptError, match="mode is unknown"):
        decode_block(outer, values.dtype, values.size, 4096)


def test_pruned_weights_keep_their_raw_bits_in_the_states_where_zeros_have_none():
    assert encode_block(structured(199, 167)["pruned"].ravel(), 167)[0] == 5


def test_the_decoder_written_from_the_specification_agrees_in_every_mode():
    reference.MODES_SEEN.clear()
    arrays = structured(67, 61)
    cases = [(arrays[name], None) for name in REAL]
    cases += [
        (arrays[name], nudged(arrays[name])) for name in ("bfloat16", "wild", "float64", "int8", "pruned")
    ]
    cases += [(arrays["float32"], arrays["float32"]), (structured(199, 167)["scaled"], None)]
    for array, base in cases:
        block = encode_block(array.ravel(), array.shape[1], base)
        base_bytes = None if base is None else base.tobytes()
        decoded = reference.decode_block(block, False, array.dtype, array.size, array.shape[1], base_bytes)
        assert decoded == array.tobytes()
    assert {*range(9), 12} == reference.MODES_SEEN


@given(
    st.sampled_from(["u1", "i1", "f2", "i2", "f4", "i4", "u4", "f8", "i8"]),
    st.lists(st.binary(min_size=8, max_size=8), min_size=1, max_size=40),
    st.integers(1, 40_000),
    st.integers(1, 3000),
    st.booleans(),
)
def test_any_bit_patterns_come_back(dtype, pool, count, row_length, with_base):
    rng = np.random.default_rng(count)
    patterns = np.frombuffer(b"".join(pool), dtype)
    values, base = (patterns[rng.geometric(0.2, count) % len(patterns)] for _ in range(2))
    values.view(np.uint8)[:: values.itemsize] ^= rng.integers(0, 1 + count % 7, count, np.uint8)
    base = np.where(rng.random(count) < 0.9, values, base) if with_base else None
    block = encode_block(values, row_length, base)
    assert len(block) <= values.nbytes + 1
    assert decode_block(block, values.dtype, count, row_length, base).tobytes() == values.tobytes()


def test_normal_weights_are_coded_within_a_fortieth_of_a_bit_of_their_entropy():
    array = normal((1024, 1024), BF16)
    assert bits_per_value(array) < entropy(array.view(np.uint16)) + 0.025


def test_widening_costs_nothing():
    narrow = normal((512, 512), np.float16)
    assert bits_per_value(narrow.astype(np.float32)) < bits_per_value(narrow) + 0.03


def test_dead_bits_are_found_row_by_row():
    array = normal((512, 512))
    before = bits_per_value(array)
    array[::4] = array[::4].astype(np.float16)
    assert bits_per_value(array) < before - 13 / 4 + 0.05


def test_row_and_column_scales_cost_almost_nothing():
    rng = np.random.default_rng(1)
    array = normal((512, 1024))
    scaled = array * np.exp(rng.normal(size=(512, 1)) + rng.normal(size=1024)).astype(np.float32)
    assert bits_per_value(scaled) < bits_per_value(array) + 0.08


def test_a_sign_that_is_mostly_negative_costs_its_entropy():
    array = np.abs(normal((512, 512)))
    negative = np.random.default_rng(1).random(array.shape) < 0.9
    assert (
        bits_per_value(np.where(negative, -array, array)) < bits_per_value(array) + entropy(negative) + 0.03
    )


@pytest.mark.parametrize("scale", [30, 256, 4000])
def test_few_distinct_values_cost_their_entropy(scale):
    array = (np.rint(normal((1024, 1024)) * scale) / (scale + 0.37) + 0.0).astype(np.float32)
    assert bits_per_value(array) < entropy(array) * 1.01 + 0.02


@pytest.mark.parametrize("dtype", [np.float32, BF16])
@pytest.mark.parametrize("sparsity", [0.3, 0.9, 0.99])
def test_pruned_weights_cost_their_mask_and_their_remaining_values(dtype, sparsity):
    array = normal((1024, 1024), dtype)
    sizes = np.abs(array.astype(np.float32))
    mask = sizes >= np.quantile(sizes, sparsity)
    remaining = 8 * len(encode_block(array[mask], 1024)) / array.size
    assert bits_per_value(np.where(mask, array, np.zeros_like(array))) < 1.02 * (entropy(mask) + remaining)


def test_noise_is_stored_as_it_is():
    noise = structured(100, 100)["noise"]
    assert encode_block(noise.ravel(), 100) == b"\0" + noise.tobytes()


def test_a_base_saves_about_the_logarithm_of_how_much_closer_it_is():
    base = normal((512, 512))
    tuned = base + normal(base.shape, seed=1) / 64
    assert bits_per_value(tuned, base) < bits_per_value(tuned) - 6 + 0.15


def test_a_block_that_needs_a_base_is_refused_without_one():
    values = normal(5000)
    with pytest.raises(CorruptError, match="needs a base"):
        decode_block(encode_block(values, 100, nudged(values)), values.dtype, values.size, 100)


@given(st.lists(st.integers(1, 70_000), max_size=4))
def test_blocks_are_laid_out_as_specified(shape):
    assert block_layout(tuple(shape)) == reference.layout(shape)


@pytest.mark.parametrize("size", [0, 1, 9, 255, 256, 511, 512, 98_303, 98_304, 200_001])
def test_checksums_are_crc32c_on_every_path(paths, size):
    data = np.random.default_rng(size).bytes(size)
    expected = reference.crc(data)
    for path in paths:
        _native.choose_kernels(path)
        assert crc32c(data) == expected
        assert crc32c(b"123456789") == 0xE3069283


@given(
    dtype=st.sampled_from(
        [BF16, np.float16, np.float32, FP8, np.uint8, np.int16, np.uint16, np.int32, np.uint32]
    ),
    seed=st.integers(0, 2**32),
    dead=st.floats(0, 0.99),
    odd_share=st.sampled_from([0, 0.0005, 0.3]),
    is_positive=st.booleans(),
)
@settings(max_examples=200)
def test_every_path_agrees_on_any_width_among_zeros_and_escapes(dtype, seed, dead, odd_share, is_positive):
    rng, bits = np.random.default_rng(seed), 8 * np.dtype(dtype).itemsize
    x = rng.standard_normal(40_000)
    if np.issubdtype(dtype, np.integer):  # one-sided, with a long tail, as deltas would not suit
        x = np.minimum(x**4 / 200, 0.99) * np.iinfo(dtype).max
    words = (np.abs(x) if is_positive else x).astype(dtype).view(f"u{bits // 8}")
    odd = rng.choice([0, 0 if is_positive else 1 << bits - 1, 1, (1 << bits - 1) - 1], words.size)
    words = np.where(rng.random(words.size) < odd_share, odd, words).astype(words.dtype)
    values = (words >> int(dead * (bits - 4)) << int(dead * (bits - 4))).view(dtype)
    blocks = set()
    for path in _native.usable_kernels():  # which ends with the default
        _native.choose_kernels(path)
        blocks.add(block := encode_block(values, 200))
        assert decode_block(block, values.dtype, values.size, 200).tobytes() == values.tobytes()
    assert len(blocks) == 1
