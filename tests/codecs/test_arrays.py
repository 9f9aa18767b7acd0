import numpy as np
import pytest

import weightsmith as ws
from tests.archive import reference
from tests.codecs.shapes import BF16, normal, structured
from weightsmith.codecs.blocks import crc32c
from weightsmith.core.dtypes import DTYPES, bits_of


def same(a, b):
    return (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes())


@pytest.mark.parametrize("dtype", DTYPES.values(), ids=DTYPES)
@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2), (7,), (50, 3, 41)])
def test_every_dtype_and_shape_comes_back(dtype, shape):
    limit = 2 if dtype == np.bool_ else 1 << min(bits_of(dtype), 6)
    data = np.random.default_rng(0).integers(0, limit, (*shape, dtype.itemsize), np.uint8)
    array = data.view(dtype).reshape(shape)
    assert same(ws.decode(ws.encode(array)), array)


def test_views_and_foreign_byte_order_come_back_as_their_values():
    array = normal((40, 50))
    for view in (array.T, array[::2, ::-3], array.astype(">f4"), np.broadcast_to(array[0], (9, 50))):
        assert same(ws.decode(ws.encode(view)), np.array(view, np.float32))


def test_the_result_can_be_written_to():
    assert ws.decode(ws.encode(normal(10))).flags.writeable


@pytest.mark.parametrize("scale", [None, 1000])
def test_the_bytes_do_not_depend_on_the_threads(scale):
    array = normal((3300, 1024))
    data = ws.encode(array, scale=scale, threads=1)
    assert all(ws.encode(array, scale=scale, threads=threads) == data for threads in (2, 3, 16))
    assert same(ws.decode(data, threads=3), ws.decode(data, threads=1))


def test_the_decoder_written_from_the_specification_agrees():
    for array in structured(9, 31).values():
        assert same(reference.decode_array(ws.encode(array)), array)


@pytest.mark.parametrize("dtype", [np.float16, BF16, np.float32, np.float64])
@pytest.mark.parametrize("scale", [0.7, 256, 3e4, 1e8])
def test_a_scale_rounds_in_float64_and_then_once_to_the_dtype(dtype, scale):
    array = (normal(1500) * np.exp(np.linspace(-14, 4, 1500))).astype(dtype)
    array[:3] = np.nan, np.inf, -np.inf
    exact = [round(float(value) * scale) / scale for value in array[3:]]
    data = ws.encode(array, scale=scale)
    decoded = ws.decode(data)
    assert decoded[:3].tobytes() == array[:3].tobytes()
    words = reference.to_words(decoded[3:].tobytes(), array.itemsize)
    assert words == [reference.round_once(value, array.dtype) for value in exact]
    assert same(reference.decode_array(data), decoded)


def test_a_scale_that_overflows_names_the_largest_that_fits():
    with pytest.raises(ws.WeightsmithError, match="71582788"):
        ws.encode(np.array([30.0], np.float32), scale=1e8)


@pytest.mark.parametrize("scale", [None, 100])
def test_data_cut_or_flipped_anywhere_is_refused(scale):
    data = ws.encode(normal((12, 25), BF16), scale=scale)
    damaged = [data[:size] for size in range(len(data))] + [data + b"\0"]
    damaged += [data[:i] + bytes([data[i] ^ 1 << i % 8]) + data[i + 1 :] for i in range(len(data))]
    for bad in damaged:
        with pytest.raises(ws.WeightsmithError):
            ws.decode(bad)


def test_a_huge_claimed_shape_is_refused_before_memory_is_taken():
    data = ws.encode(normal(100))
    header = data[:22] + (1 << 50).to_bytes(8, "little")
    with pytest.raises(ws.WeightsmithError, match="cut short"):
        ws.decode(header + crc32c(header).to_bytes(4, "little") + data[34:])


@pytest.mark.parametrize("array", [np.array(["a"]), np.array([None]), np.zeros(2, "i4,f4")])
def test_what_is_not_numbers_is_refused(array):
    with pytest.raises(ws.WeightsmithError, match="numbers"):
        ws.encode(array)
