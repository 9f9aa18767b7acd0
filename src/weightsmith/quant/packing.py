"""Codes as a stream of bits, lowest first, which is how most containers store a row."""

import numpy as np

from weightsmith.core.dtypes import Array


def pack_codes(numbers: Array, bits: int) -> Array:
    """Return the bytes of each row of uint8 numbers, of up to 8 bits each. The last is filled with zeros."""
    stream = np.unpackbits(numbers[..., None], axis=-1, count=bits, bitorder="little")
    return np.packbits(stream.reshape(*numbers.shape[:-1], -1), axis=-1, bitorder="little")


def unpack_codes(words: Array, bits: int, count: int) -> Array:
    """Return the first `count` numbers of each row of little-endian words, as uint8."""
    data = np.ascontiguousarray(words, words.dtype.newbyteorder("<")).view(np.uint8)
    if 8 % bits == 0:
        numbers = np.stack([data >> shift for shift in range(0, 8, bits)], axis=2).reshape(len(data), -1)
        return numbers[:, :count] & np.uint8((1 << bits) - 1)
    starts = np.arange(count) * bits
    pairs = data[:, starts // 8] | data.take(starts // 8 + 1, axis=1, mode="clip").astype(np.uint16) << 8
    straddling: Array = pairs >> (starts % 8).astype(np.uint16) & (1 << bits) - 1
    return straddling.astype(np.uint8)


def words_for(count: int, bits: int) -> int:
    """Return how many words of 32 bits hold so many numbers."""
    return -(-count * bits // 32)
