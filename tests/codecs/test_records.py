"""Quantised weights, with their scales and codes apart, and the choice of the smallest block."""

import gguf
import numpy as np
import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from tests.archive import reference
from tests.codecs.shapes import BF16, normal, quantised, structured
from weightsmith.codecs import _native
from weightsmith.codecs.blocks import CorruptError, encode_block
from weightsmith.codecs.lossless import decode_any, encode_smallest, packing_of
from weightsmith.codecs.records import Plane, decode_records, encode_records, is_sound, size_of
from weightsmith.core.tensor import ArrayTensor
from weightsmith.formats.gguf.records import RECORDS


def coded(array, record=None):
    """The size of its block, which is checked to decode."""
    values, record = array.ravel(), record or packing_of(ArrayTensor(array))
    block = np.frombuffer(encode_smallest(values, array.shape[-1], None, record), np.uint8)
    assert (
        decode_any(np.empty_like(values), block, array.shape[-1], None, record).tobytes() == values.tobytes()
    )
    return len(block)


@pytest.mark.parametrize("name", RECORDS)
def test_each_record_is_as_long_as_ggufs_block(name):
    assert is_sound(RECORDS[name])
    assert size_of(RECORDS[name]) == gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]][1]


@given(st.sampled_from(sorted(RECORDS)), st.sampled_from([1, 3, 700]), st.integers(1, 4), st.integers(0, 99))
def test_any_bytes_come_back(name, rows, per_row, seed):
    row_bytes = per_row * size_of(RECORDS[name])
    data = np.random.default_rng(seed).integers(256, size=rows * row_bytes, dtype=np.uint8)
    block = np.frombuffer(encode_records(data, RECORDS[name], row_bytes), np.uint8)
    decode_records(back := np.empty_like(data), block, RECORDS[name], row_bytes)
    assert (back == data).all()


@pytest.mark.parametrize(
    ("name", "rows"), [("Q8_0", 260), ("Q5_0", 260), ("Q6_K", 3), ("Q3_K", 3), ("MXFP4", 3)]
)
def test_the_decoder_written_from_the_specification_agrees(name, rows):
    noise = np.random.default_rng(0).integers(256, size=(rows, size_of(RECORDS[name])), dtype=np.uint8)
    data = noise if name.endswith("K") else quantised(name, rows, 256)
    block = encode_records(data.ravel(), RECORDS[name], data.shape[1])
    assert block[0] == (rows > 256)
    assert reference.decode_records(block, RECORDS[name], data.size, data.shape[1]) == data.tobytes()


@pytest.mark.parametrize(("name", "most"), [("Q4_0", 0.97), ("Q4_1", 0.97), ("Q5_0", 0.96), ("Q8_0", 0.98)])
def test_fields_apart_are_smaller_than_bytes_together(name, most):
    data = quantised(name, 256, 1024)
    assert coded(data, RECORDS[name]) < most * min(coded(data), len(zstandard.compress(data.tobytes())))


def test_q8_0_scales_of_a_bfloat16_model_cost_three_bits_less():
    wide, narrow = (coded(quantised("Q8_0", 256, 1024, each), RECORDS["Q8_0"]) for each in (np.float32, BF16))
    assert 8 * (wide - narrow) / (256 * 32) > 2.5


@pytest.mark.parametrize(("bits", "dtype"), [(4, np.int32), (4, np.uint32), (4, np.int16), (8, np.int32)])
def test_codes_that_are_packed_in_integers_cost_their_entropy(bits, dtype):
    codes = (
        np.rint(normal((128, 1024)) * 2 ** (bits + 1.5) + 2 ** (bits - 1))
        .clip(0, 2**bits - 1)
        .astype(np.uint8)
    )
    shares = np.unique(codes, return_counts=True)[1] / codes.size
    packed = (codes[:, ::2] | codes[:, 1::2] << 4 if bits == 4 else codes).view(dtype)
    assert 8 * coded(packed) < 1.015 * codes.size * -(shares @ np.log2(shares))


REPEATING = {
    "rows twice": np.repeat(normal((200, 256)), 2, axis=0),
    "tiled": np.tile(normal(1000, BF16), 100).reshape(-1, 500),
    "shifted rows": np.stack([np.roll(normal(64), row) for row in range(900)]),
    "triangle": np.tril(np.ones((300, 300), np.float32)),
    "rotary cache": np.tile(np.cos(np.outer(range(2048), 0.87 ** np.arange(64))), 2).astype(BF16),
    "many rows twice": np.repeat(normal((2048, 64)), 2, axis=0),
    "long rows twice": np.repeat(normal((8, 20_000), BF16), 2, axis=0),
    "columns twice": np.repeat(normal((200, 256), BF16), 2, axis=1),
    "inflated kernels": np.repeat(normal((64, 64, 1, 3, 3)), 3, axis=2).reshape(64, -1),
    "odd period": np.resize(normal(10_007), (300, 1024)),
    "distances": (np.abs(np.subtract.outer(range(500), range(500))) * -0.7071).astype(np.float32),
    "dequantised": np.rint(normal((2048, 128)) * 100) * normal((2048, 1), seed=1),
    "hashes": np.random.default_rng(0).choice(normal(400).view(np.int64), (300, 300)),
    "few integers": np.random.default_rng(0).choice(
        np.random.default_rng(1).integers(2**32, size=200, dtype=np.uint32), (300, 300)
    ),
    "positions": np.arange(50_000).reshape(100, -1),
}


@pytest.mark.parametrize("name", [*REPEATING, *sorted(structured(2, 2).keys() - {"complex"})])
def test_no_array_is_larger_than_in_zstd(name):
    array = (REPEATING | structured(191, 173))[name]
    assert coded(array) <= 1 + len(zstandard.compress(array.tobytes(), 3))


def test_packed_codes_whose_last_row_is_short_are_no_larger_than_in_zstd():
    codes = np.rint(normal(1 << 17) * 45 + 8).clip(0, 15).astype(np.uint8)
    packed = (codes[::2] | codes[1::2] << 4).view(np.int32)[:-8]
    block = encode_smallest(packed, 1024, None, packing_of(ArrayTensor(packed)))
    assert len(block) <= 1 + len(zstandard.compress(packed.tobytes(), 3))


@pytest.mark.parametrize(("dtype", "share_of_zeros"), [(BF16, 0), (np.float32, 0), (BF16, 0.5)])
def test_ordinary_weights_are_spared_a_try_with_zstd(dtype, share_of_zeros):
    weights = normal((512, 576), dtype).ravel()
    weights[np.random.default_rng(1).random(weights.size) < share_of_zeros] = 0
    assert not _native.has_repeats(weights.view(np.uint8), weights.itemsize, 576)


def test_ordinary_weights_get_a_plain_block():
    weights = normal((300, 300), BF16).ravel()
    assert encode_smallest(weights, 300, None, None) == encode_block(weights, 300)


@pytest.mark.parametrize(
    "record",
    [
        (),
        ((),),
        ((Plane(1, 4),),),
        ((Plane(0, 4),), (Plane(2, 4),)),
        ((Plane(0, 4, 3),),),
        ((Plane(0, 4, 4, 3),),),
        ((Plane(0, 4, 16),),),
        ((Plane(0, 4, 4), Plane(4, 4, 1)),),
        ((Plane(0, 4), Plane(4, 4)),),
        ((Plane(0, 2000),),),
    ],
)
def test_a_record_with_a_gap_an_overlap_or_odd_planes_is_unsound(record):
    assert not is_sound(record)


@pytest.mark.parametrize(
    "edit", [lambda block: block[:-1], lambda block: block + bytes(4), lambda block: b""]
)
def test_a_block_of_another_length_is_refused(edit):
    data = quantised("Q4_0", 4, 64)
    block = edit(encode_records(data.ravel(), RECORDS["Q4_0"], 36))
    with pytest.raises(CorruptError):
        decode_records(data.ravel(), np.frombuffer(block, np.uint8), RECORDS["Q4_0"], 36)


@pytest.mark.parametrize("bits", [1, 2, 4])
@pytest.mark.parametrize("record_size", [3, 5])
def test_neighbouring_numbers_of_any_width_follow_the_specification(bits, record_size):
    record = ((Plane(0, 3, bits),), (Plane(3, 2, 16),))[: record_size // 2]
    data = np.random.default_rng(bits).integers(256, size=90 * record_size, dtype=np.uint8)
    block = encode_records(data, record, 9 * record_size)
    assert reference.decode_records(block, record, data.size, 9 * record_size) == data.tobytes()
    decode_records(back := np.empty_like(data), np.frombuffer(block, np.uint8), record, 9 * record_size)
    assert (back == data).all()
