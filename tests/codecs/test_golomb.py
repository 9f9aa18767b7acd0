import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from weightsmith import WeightsmithError
from weightsmith.codecs import golomb


def plain_code(value, order, signed):
    number = {None: value, "h264": 2 * abs(value) - (value > 0), "sign-bit": abs(value)}[signed]
    digits = f"{number + 2**order:b}"
    return "0" * (len(digits) - order - 1) + digits + (str(int(value < 0)) if signed == "sign-bit" else "")


def text_of(data):
    return "".join(f"{byte:08b}" for byte in data)


@pytest.mark.parametrize(
    ("values", "signed", "codes"),
    [
        ([0, 1, 2], None, "1 010 011"),
        ([0, 1, -1, 2, -2], "h264", "1 010 011 00100 00101"),
        ([0, 1, -1], "sign-bit", "10 0100 0101"),
    ],
)
def test_the_published_codes(values, signed, codes):
    assert text_of(golomb.encode(values, signed=signed)).rstrip("0") == codes.replace(" ", "")


@pytest.mark.parametrize("signed", [None, "h264", "sign-bit"])
@given(data=st.data(), order=st.integers(0, 31))
def test_streams_equal_those_of_plain_python_bit_for_bit(signed, data, order):
    least, most = (-(2**31), 2**31 - 1) if signed else (0, 2**32 - 1)
    numbers = st.integers(max(least, -9), 9) | st.integers(least, most) | st.sampled_from([least, most])
    values = data.draw(st.lists(numbers, max_size=60))
    expected = "".join(plain_code(value, order, signed) for value in values)
    stream = golomb.encode(values, order, signed)
    assert text_of(stream) == expected + "0" * (-len(expected) % 8)
    assert golomb.bit_length(values, order, signed) == len(expected)
    assert golomb.decode(stream, len(values), order, signed).tolist() == values


@pytest.mark.parametrize("spread", [0.3, 5, 3000])
def test_the_best_order_is_the_shortest(spread):
    values = np.random.default_rng(0).normal(0, spread, 2000).round().astype(np.int32)
    lengths = [sum(len(plain_code(int(value), order, "h264")) for value in values) for order in range(16)]
    assert lengths[golomb.best_order(values, "h264")] == min(lengths)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: golomb.encode([-1]), "signed form"),
        (lambda: golomb.encode([2**31], signed="h264"), "does not fit"),
        (lambda: golomb.encode([0.5]), "integers"),
        (lambda: golomb.encode([1], order=32), "order"),
        (lambda: golomb.encode([1], signed="zigzag"), "signed form"),
        (lambda: golomb.decode(b"\0" * 20, 1), "damaged"),
        (lambda: golomb.decode(golomb.encode([900] * 3)[:-1], 3), "damaged"),
        (lambda: golomb.decode(b"\xff", 10**15), "cannot hold"),
    ],
)
def test_bad_input_is_named(call, cause):
    with pytest.raises(WeightsmithError, match=cause):
        call()
