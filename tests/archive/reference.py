"""A slow decoder that follows docs/format.md line by line, and shares no code with the package."""

import json
import math
import struct
from fractions import Fraction
from itertools import accumulate

import ml_dtypes
import numpy as np
import xxhash
import zstandard

MODES_SEEN = set()


def _crc_of_byte(byte):
    for _ in range(8):
        byte = byte >> 1 ^ (0x82F63B78 if byte & 1 else 0)
    return byte


_CRC_TABLE = [_crc_of_byte(byte) for byte in range(256)]


def crc(data):
    total = 0xFFFFFFFF
    for byte in data:
        total = total >> 8 ^ _CRC_TABLE[(total ^ byte) & 0xFF]
    return total ^ 0xFFFFFFFF


def ceil_div(a, b):
    return -(-a // b)


def dtype_of(name):
    return np.dtype(getattr(ml_dtypes, name, name))


def to_words(data, width):
    return [int.from_bytes(data[i : i + width], "little") for i in range(0, len(data), width)]


def to_bytes(words, width):
    return b"".join(word.to_bytes(width, "little") for word in words)


def signed(word, bits):
    return word - (word >> (bits - 1) << bits)


class Bits:
    def __init__(self, data):
        self.text = "".join(f"{byte:08b}" for byte in data)
        self.position = 0

    def take(self, count):
        self.position += count
        return int(self.text[self.position - count : self.position], 2)

    def u(self, order=0):
        zeros = self.text.index("1", self.position) - self.position
        return self.take(2 * zeros + order + 1) - (1 << order)

    def s(self, order=0):
        number = self.u(order)
        return (number + 1) // 2 if number % 2 else -number // 2

    def sequence(self, count):
        order = self.take(2)
        return [self.s(order) for _ in range(count)]

    def optional(self, count):
        return self.sequence(count) if self.take(1) else [0] * count


def read_table(bits):
    """For each slot: its symbol, the symbol's frequency and its start."""
    roots = list(accumulate(bits.sequence(bits.u() + 1)))
    spare, total = 4096 - sum(root > 0 for root in roots), sum(root * root for root in roots)
    frequencies = [1 + spare * root * root // total if root else 0 for root in roots]
    frequencies[roots.index(max(roots))] += 4096 - sum(frequencies)
    slots = []
    for symbol, frequency in enumerate(frequencies):
        slots += [(symbol, frequency, len(slots))] * frequency
    return slots


class Plan:
    def __init__(self, bits, mode, width, count, row_length, base):
        self.mode, self.top, self.row_length, self.base = mode, 8 * width - 1, row_length, base
        is_delta = mode in (7, 8)
        self.lanes = 1 << bits.u()
        self.bins = bits.u()
        self.origin = bits.s()
        self.sign_bits = bits.take(1) if mode == 5 else 0
        self.precision = bits.u() if is_delta else 0
        self.context_shift = bits.u() if is_delta else 0
        contexts = bits.u() + 1 if is_delta else 1
        self.uses_base = bits.take(1) if mode == 8 else mode == 7
        self.shift = bits.u() if mode != 8 else 0
        self.centre = bits.u() if mode == 8 and not self.uses_base else 0
        rows, dead = ceil_div(count, row_length), bits.u()
        self.row_dead = [dead + more for more in bits.optional(rows)]
        self.row_levels = bits.optional(rows)
        self.column_levels = bits.optional(row_length)
        self.tables = [read_table(bits) for _ in range(contexts)]

    def level(self, i):
        return self.row_levels[i // self.row_length] + self.column_levels[i % self.row_length]

    def table(self, i):
        level = self.level(i)
        if self.mode == 7:
            level -= 4 * (self.base[i] % (1 << self.top) >> self.shift)
        return self.tables[min(max((level - self.origin) >> self.context_shift, 0), len(self.tables) - 1)]

    def meaning(self, i, symbol):
        """The width of the raw bits, and the value as a function of them."""
        if symbol < 3:
            return [(self.top + 1, lambda raw: raw), (0, lambda raw: 0), (0, lambda raw: 1 << self.top)][
                symbol
            ]
        flag, bin = divmod(symbol - 3, self.bins)
        dead = self.row_dead[i // self.row_length]
        if self.mode in (5, 6):
            high = (bin + self.level(i) + self.origin) << self.shift
            width = self.shift + self.sign_bits - dead
            return (
                width,
                lambda raw: high | raw >> self.sign_bits << dead | (raw & self.sign_bits | flag) << self.top,
            )
        place = max(0, (bin >> self.precision) - 1)

        def value(raw):
            size = (bin - (place << self.precision)) << place | raw >> 1
            difference = -size if raw & 1 else size
            if self.mode == 8:
                return difference + (self.base[i] if self.uses_base else self.centre)
            sign, magnitude = divmod(self.base[i], 1 << self.top)
            return ((magnitude >> dead) + difference) << dead | (sign ^ flag) << self.top

        return place + min(bin, 1), value


def decode_rounds(data, mode, width, count, row_length, base):
    bits = Bits(data)
    plan = Plan(bits, mode, width, count, row_length, base)
    words = to_words(data[ceil_div(bits.position, 8) : -4 * plan.lanes], 2)
    x = to_words(data[-4 * plan.lanes :], 4)

    def refill():
        for lane in reversed(range(plan.lanes)):
            if x[lane] < 1 << 16:
                x[lane] = x[lane] << 16 | words.pop()

    def take(widths):
        taken = []
        for lane, n in enumerate(widths):
            x[lane], raw = divmod(x[lane], 1 << n)
            taken.append(raw)
        refill()
        return taken

    values = []
    for first in range(0, count, plan.lanes):
        meanings = []
        for lane in range(min(plan.lanes, count - first)):
            slot = x[lane] & 4095
            symbol, frequency, start = plan.table(first + lane)[slot]
            x[lane] = frequency * (x[lane] >> 12) + slot - start
            meanings.append(plan.meaning(first + lane, symbol))
        refill()
        low = take([min(n, 16) for n, _ in meanings])
        high = take([max(n - 16, 0) for n, _ in meanings])
        values += [
            value(a | b << 16) % (1 << 8 * width)
            for (_, value), a, b in zip(meanings, low, high, strict=True)
        ]
    assert not words
    assert set(x) == {1 << 16}
    return values


def decode_lossless(data, width, count, row_length, base=None):
    """Bit patterns, as a list of integers. So is `base`."""
    mode, data = data[0], data[1:]
    MODES_SEEN.add(mode)
    if mode == 0:
        return to_words(data, width)
    if mode == 1:
        return to_words(data, width) * count
    if mode == 2:
        return base
    if mode == 3:
        end = 4 + int.from_bytes(data[:4], "little")
        low = decode_lossless(data[4:end], 4, count, row_length, base and [word % 2**32 for word in base])
        high = decode_lossless(data[end:], 4, count, row_length, base and [word >> 32 for word in base])
        return [a | b << 32 for a, b in zip(low, high, strict=True)]
    if mode == 4:
        colours = int.from_bytes(data[:2], "little")
        palette, rest = to_words(data[2 : 2 + colours * width], width), data[2 + colours * width :]
        return [palette[i] for i in decode_lossless(rest, 1 if colours <= 256 else 2, count, row_length)]
    if mode == 12:
        return decode_apart(data, 8 * width, count, row_length)
    return decode_rounds(data, mode, width, count, row_length, base)


def decode_apart(data, bits, count, row_length):
    escape_count, size = to_words(data[:8], 4)
    escapes = iter(decode_lossless(data[-size:], 2, escape_count, 4096) if size else [])
    header = Bits(data := data[8 : len(data) - size])
    lanes, origin, shift, dead = 1 << header.u(), header.s(), header.u(), header.u()
    rows, columns = header.optional(ceil_div(count, row_length)), header.optional(row_length)
    frequencies = list(accumulate(header.sequence(header.u() + 1)))
    data, width, fields = data[ceil_div(header.position, 8) :], shift - dead + 1, []
    for start in range(0, count, 4096):
        across = ceil_div(min(4096, count - start), bits)
        end = across * width * bits // 8
        words, data = to_words(data[:end], bits // 8), data[end:]
        texts = ["".join(f"{word:0{bits}b}" for word in words[column::across]) for column in range(across)]
        fields += [int(text[row * width :][:width], 2) for row in range(bits) for text in texts]
    values = []
    for i, symbol in enumerate(decode_symbols(data, frequencies, lanes, count)):
        bin = (symbol or next(escapes) - 16384) + origin + rows[i // row_length] + columns[i % row_length]
        sign, mantissa = divmod(fields[i], 1 << width - 1)
        values.append((bin << shift ^ mantissa << dead ^ sign << bits - 1) % (1 << bits))
    assert next(escapes, None) is None
    return values


def decode_symbols(data, frequencies, lanes, count):
    slots = [(symbol, each, offset) for symbol, each in enumerate(frequencies) for offset in range(each)]
    stack, lows, highs = list(data[: -2 * lanes]), data[-2 * lanes : -lanes], data[-lanes:]
    x, symbols = [256 * high + low for low, high in zip(lows, highs, strict=True)], []
    while len(symbols) < count:
        for lane in range(lanes):
            symbol, frequency, offset = slots[x[lane] & 255]
            x[lane] = frequency * (x[lane] >> 8) + offset
            symbols.append(symbol)
        for lane in reversed(range(lanes)):
            if x[lane] < 256:
                x[lane] = x[lane] << 8 | stack.pop()
    assert not stack
    assert set(x) == {256}
    return symbols[:count]


def mantissas_of_127ths():
    reached = sorted({4, *(round(Fraction(1024 * step, 127)) for step in range(127))})
    others = iter(sorted(set(range(1024)) - set(reached)))
    return [next(others) if code % 8 else reached[code // 8] for code in range(1024)]


def decode_records(data, record, size, row_bytes):
    length = sum(plane[1] for field in record for plane in field)
    count, per_row, has_classes, data = size // length, row_bytes // length, data[0], data[1:]
    content, mantissas, fields = bytearray(size), mantissas_of_127ths(), []
    for field in record:
        _, first_size, first_bits, _, mapped = field[0]
        each = 8 * first_size // first_bits
        groups, row_length = [range(count)], min(per_row * each, 65536)
        if has_classes and len(fields) == len(record) - 1:
            logs = [scale & 0x7FFF for scale in fields[0]]
            means = [sum(logs[i : i + per_row]) // per_row for i in range(0, count, per_row)]
            classes = [min(max((log - means[i // per_row]) // 256 + 2, 0), 3) for i, log in enumerate(logs)]
            groups, row_length = [[i for i in range(count) if classes[i] == c] for c in range(4)], 65536
        numbers, most = [], 2**20 // row_length * row_length
        for total in (len(group) * each for group in groups):
            for start in range(0, total, most):
                end = 4 + int.from_bytes(data[:4], "little")
                numbers += decode_lossless(
                    data[4:end], 1 + first_bits // 16, min(most, total - start), row_length
                )
                data = data[end:]
        fields.append(numbers)
        order = [i for group in groups for i in group]
        for index, number in enumerate(numbers):
            if mapped and first_bits == 16:
                number = number & 0xFC00 | mantissas[number & 0x3FF]
            elif mapped and number > 128:
                number = 256 - (number - 128)
            start, j = order[index // each] * length, index % each
            for offset, _, bits, stride, _ in field:
                if bits == 16:
                    content[start + offset : start + offset + 2] = number.to_bytes(2, "little")
                    continue
                number, part = divmod(number, 1 << bits)
                run, within = divmod(j, stride * 8 // bits)
                content[start + offset + run * stride + within % stride] |= part << bits * (within // stride)
    assert not data
    return bytes(content)


def round_once(value, dtype):
    """The bit pattern of the nearest finite value of `dtype`, by exact arithmetic."""
    info = ml_dtypes.finfo(dtype)
    value = min(max(value, -float(info.max)), float(info.max))
    unit = Fraction(2) ** (max(math.frexp(value)[1] - 1, info.minexp) - info.nmant)
    rounded = math.copysign(round(Fraction(value) / unit) * unit, value)
    return int.from_bytes(np.array(rounded).astype(dtype).tobytes(), "little")


def decode_grid(data, dtype, count, row_length, base=None):
    flags, step, divisor = struct.unpack_from("<Bdd", data)
    data = data[17:]
    parts = []
    for flag, width, length in (
        (1, 2, ceil_div(count, row_length)),
        (2, 2, row_length),
        (4, dtype.itemsize, count),
    ):
        if flags & flag:
            end = 4 + int.from_bytes(data[:4], "little")
            parts.append(decode_lossless(data[4:end], width, length, 4096))
            data = data[end:]
        else:
            parts.append([0] * length)
    rows, columns = (
        [(1 + (n & 3) / 4) * 2.0 ** (signed(n, 16) >> 2) for n in notches] for notches in parts[:2]
    )
    units = [(step * rows[i // row_length]) * columns[i % row_length] for i in range(count)]

    predicted = None
    if flags & 8:
        floats = np.frombuffer(to_bytes(base, dtype.itemsize), dtype)
        places = [(float(value) * divisor) / unit for value, unit in zip(floats, units, strict=True)]
        predicted = [
            round(p) % 2**32 if math.isfinite(p) and -(2**31) <= round(p) < 2**31 else 0 for p in places
        ]
    if flags & 16:
        bits = Bits(data[1:])
        integers = [(bits.s(data[0]) + guess) % 2**32 for guess in predicted or [0] * count]
    else:
        integers = decode_lossless(data, 4, count, row_length, predicted)
    return [
        exception or round_once((signed(integer, 32) * unit) / divisor, dtype)
        for integer, unit, exception in zip(integers, units, parts[2], strict=True)
    ]


def layout(shape):
    shape = [n for n in shape if n != 1]
    size = math.prod(shape)
    fitting = [math.prod(shape[axis:]) for axis in range(1, len(shape)) if math.prod(shape[axis:]) <= 65536]
    row_length = fitting[0] if fitting else min(size, 1024)
    rows = ceil_div(size, row_length)
    return ceil_div(rows, ceil_div(rows, 2**20 // row_length)) * row_length, row_length


def decode_block(data, is_grid, dtype, count, row_length, base=None):
    """From and to bytes."""
    base = base and to_words(base, dtype.itemsize)
    if is_grid:
        return to_bytes(decode_grid(data, dtype, count, row_length, base), dtype.itemsize)
    return to_bytes(decode_lossless(data, dtype.itemsize, count, row_length, base), dtype.itemsize)


def decode_array(data):
    magic, version, is_grid, name_size, ndim, block_values, row_length = struct.unpack_from("<3sBBBBII", data)
    assert (magic, version) == (b"WSA", 1 if is_grid else 2)
    dtype = dtype_of(data[15 : 15 + name_size].decode())
    position = 15 + name_size + 8 * ndim
    shape = to_words(data[15 + name_size : position], 8)
    assert data[position : position + 4] == crc(data[:position]).to_bytes(4, "little")
    position += 4
    real = np.dtype(f"f{dtype.itemsize // 2}") if dtype.kind == "c" else dtype
    count, content = math.prod(shape) * dtype.itemsize // real.itemsize, b""
    for start in range(0, count, block_values):
        size, checksum = struct.unpack_from("<II", data, position)
        block = data[position + 8 : position + 8 + size]
        assert crc(block) == checksum
        content += decode_block(block, is_grid, real, min(block_values, count - start), row_length)
        position += 8 + size
    assert position == len(data)
    return np.frombuffer(content, dtype).reshape(shape)


def split_archive(data):
    """The index, and each block with the CRC of its content."""
    assert data[:12] == b"\x89WSZ\r\n\x1a\n\1\0\0\0"
    assert data[12:16] == crc(data[:12]).to_bytes(4, "little")
    count, stored_size, text_size, checksum, own_checksum, end = struct.unpack("<QQQII4s", data[-36:])
    assert (own_checksum, end) == (crc(data[-36:-8]), b"WSZ.")
    directory = data[-36 - stored_size - 12 * count : -36]
    assert crc(directory) == checksum
    text = zstandard.decompress(directory[12 * count :])
    assert len(text) == text_size
    blocks, position = [], 16
    for size, stored_crc, content_crc in struct.iter_unpack("<III", directory[: 12 * count]):
        blocks.append((data[position : position + size], content_crc))
        assert crc(blocks[-1][0]) == stored_crc
        position += size
    assert position + len(directory) + 36 == len(data)
    return json.loads(text), blocks


def floats_in(data, dtype):
    return [float(value) for value in np.frombuffer(data, dtype)]


def cast(data, source, dtype):
    """A base's values as another type of float."""
    info, words = ml_dtypes.finfo(dtype), []
    limit = Fraction(2) ** int(info.maxexp) * (1 - Fraction(1, 2 ** (int(info.nmant) + 2)))
    for value in floats_in(data, source):
        if math.isnan(value):
            words.append(0)
        elif abs(value) >= limit:
            words += to_words(
                np.array(math.copysign(math.inf, value)).astype(dtype).tobytes(), dtype.itemsize
            )
        else:
            words.append(round_once(value, dtype))
    return to_bytes(words, dtype.itemsize)


def decode_guided(data, dtype, row_length, guide, base):
    wide = np.dtype(np.float64)
    roots = [math.sqrt(value) if 0 < value < math.inf else 0.0 for value in floats_in(guide, dtype)]
    if base:
        pairs = zip(floats_in(base, dtype), roots, strict=True)
        base = np.array([value / root if root else 0.0 for value, root in pairs]).tobytes()
    ratios = floats_in(decode_block(data, True, wide, len(roots), row_length, base), wide)
    products = (ratio * root for ratio, root in zip(ratios, roots, strict=True))
    return to_bytes([0 if math.isnan(each) else round_once(each, dtype) for each in products], dtype.itemsize)


def decode_tensor(tensor, blocks, base, guide):
    dtype, count = dtype_of(tensor["dtype"]), math.prod(tensor["shape"])
    codec, is_cast, _ = tensor["codec"].removesuffix("+ext").partition("+cast")
    base = cast(base, dtype_of(tensor["base"]["dtype"]), dtype) if is_cast else base
    block_values, row_length = layout(tensor["shape"])
    content = b""
    for number, start in enumerate(range(0, count, block_values), tensor["first_block"]):
        stop = min(start + block_values, count)
        span = slice(start * dtype.itemsize, stop * dtype.itemsize)
        own_base = base[span] if span.stop <= len(base) else None
        block, content_crc = blocks[number]
        if codec == "guided":
            values = decode_guided(block, dtype, row_length, guide[span], own_base)
        elif codec == "lossless" and block[0] == 9:
            values = zstandard.decompress(block[1:])
        elif codec == "lossless" and block[0] == 10:
            values = decode_records(
                block[1:], tensor["record"], span.stop - span.start, row_length * dtype.itemsize
            )
        else:
            values = decode_block(block, codec == "grid", dtype, stop - start, row_length, own_base)
        assert crc(values) == content_crc
        content += values
    return content


def decode_archive(data, base_files=()):
    """The files by path. `base_files` are the contents of the base's files, in any order."""
    index, blocks = split_archive(data)
    by_hash = {xxhash.xxh3_128_hexdigest(content): content for content in base_files}

    def values_of(tensor):
        base, guide = b"", None
        if span := tensor["base"]:
            base = by_hash[index["base"]["files"][span["file"]]["hash"]][span["offset"] :][: span["size"]]
        if place := tensor.get("guide"):
            (guide,) = (
                values_of(t)
                for t in index["files"][place["file"]]["tensors"]
                if t["offset"] == place["offset"]
            )
        return decode_tensor(tensor, blocks, base, guide)

    files = {}
    for file in index["files"]:
        content = b"".join(zstandard.decompress(blocks[number][0]) for number in file["skeleton"])
        for tensor in file["tensors"]:
            content = content[: tensor["offset"]] + values_of(tensor) + content[tensor["offset"] :]
        assert (len(content), xxhash.xxh3_128_hexdigest(content)) == (file["size"], file["hash"])
        files[file["path"]] = content
    return files
