"""Feeds damaged blocks and archives to the decoders, with the checksums that would stop them switched off.

Only Weightsmith's own errors may come out, and every instruction set must do the same with the same bytes.
"""

import argparse
import importlib.util
import itertools
import json
import random
import struct
import sys
import tempfile
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
import zstandard

from tests.codecs.shapes import nudged, quantised, structured, write_quantised

ODD_FIELDS = [
    None,
    True,
    -1,
    0,
    1,
    7,
    2**31,
    2**59,
    2**70,
    0.5,
    "",
    "..",
    "a/../..",
    "grid",
    "guided",
    "lossless+cast",
    "lossless+ext",
    16,
    "float16",
    "int4",
    [],
    [0],
    {},
]


def use_module(path):
    spec = importlib.util.spec_from_file_location("weightsmith.codecs._native", path)
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def mutated(data, rng, keep_size=False):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 6])):
        if not data:
            break
        # Headers steer the decoder, so most changes go there.
        at = rng.randrange(min(len(data), rng.choice([4, 24, 200, len(data)])))
        if rng.random() < 0.2:  # states and escapes lie at the end
            at = len(data) - 1 - rng.randrange(min(len(data), 1000))
        match rng.randrange(2 if keep_size else 5):
            case 0:
                data[at] ^= 1 << rng.randrange(8)
            case 1:
                data[at] = rng.choice([0, 255, rng.randrange(10), rng.randrange(256)])
            case 2:
                del data[rng.randrange(len(data)) :]
            case 3:
                del data[at : at + rng.choice([1, 2, 64, 30_000])]
            case 4:
                data[at:at] = rng.randbytes(rng.choice([1, 2, 64]))
    return bytes(data)


def seed_blocks():
    """Each a decoder, a block, and the other arguments that it decodes with."""
    from weightsmith.codecs.blocks import decode_block, encode_block
    from weightsmith.codecs.grid import GRID_TYPES, Grid, decode_snapped, encode_snapped, snap

    for rows, columns in [(5, 7), (45, 47), (97, 89), (191, 173)]:
        for array in structured(rows, columns).values():
            values = array.ravel()
            for base in (None, nudged(values)) if values.dtype.kind != "c" else ():
                arguments = values.dtype, values.size, columns, base
                block = encode_block(values, columns, base)
                yield from [(decode_block, block, arguments)] * (5 if block[0] == 12 else 1)
                if values.dtype in GRID_TYPES and rows < 50:
                    grid = Grid(columns, 0.01, rows=np.arange(rows) % 5, columns=np.arange(columns) % 3)
                    block = encode_snapped(snap(values, grid), base, use_golomb=rows == 5)
                    yield decode_snapped, block, arguments
    yield from seed_records()


def seed_records():
    from weightsmith.codecs.lossless import decode_any, encode_smallest
    from weightsmith.formats.gguf.records import RECORDS

    def decode(record, data, dtype, count, row_length, base):
        return decode_any(np.empty(count, dtype), data, row_length, base, record)

    for name, rows in itertools.product(["Q4_0", "Q5_1", "Q8_0", "MXFP4", "TQ2_0"], [9, 70, 300]):
        data = quantised(name, rows, 256)
        block = encode_smallest(data.ravel(), data.shape[1], None, RECORDS[name])
        yield partial(decode, RECORDS[name]), block, (data.dtype, data.size, data.shape[1], None)


def fuzz_blocks(native, rng, cases):
    seeds = list(seed_blocks())
    for _ in range(cases):
        decode, block, (dtype, count, row_length, base) = rng.choice(seeds)
        data = np.frombuffer(mutated(block, rng), np.uint8).copy()  # an allocation of exactly its size
        if rng.random() < 0.1:
            count, row_length = rng.randint(1, count), rng.randint(1, 2 * row_length)
            base = None if base is None or rng.random() < 0.3 else base[:count].copy()
        results = set()
        for path in native.usable_kernels():
            native.choose_kernels(path)
            try:
                with np.errstate(all="ignore"):
                    results.add(decode(data, dtype, count, row_length, base).tobytes())
            except native.CorruptError:
                results.add(None)
        assert len(results) == 1, "the instruction sets disagree"
        yield "refused" if None in results else "decoded"


def mutated_field(value, rng):
    if isinstance(value, dict | list) and value and rng.random() < 0.93:
        key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        value[key] = mutated_field(value[key], rng)
        return value
    if type(value) is int and rng.random() < 0.6:
        return value + rng.choice([-1, 1, 2, value])
    return rng.choice(ODD_FIELDS)


def mutated_archive(data, rng):
    count, stored_size = struct.unpack_from("<QQ", data, len(data) - 36)
    front, text = data[: -36 - stored_size], zstandard.decompress(data[-36 - stored_size : -36])
    match rng.randrange(5):
        case 0:
            return data[:-44] + mutated(data[-44:], rng)
        case 1:
            start = rng.randrange(16, len(front))
            front = front[:start] + mutated(front[start:], rng, keep_size=True)
        case _:
            text = json.dumps(mutated_field(json.loads(text), rng)).encode()
    stored = zstandard.compress(text)
    return front + stored + struct.pack("<QQQII4s", count, len(stored), len(text), 0, 0, b"WSZ.")


def fuzz_archives(folder, rng, cases):
    import weightsmith as ws
    from weightsmith.archive import container, reader, writer

    for module in (container, reader, writer):
        module.crc32c = lambda data: 0
    tensors = {name: array for name, array in structured(9, 33).items() if array.dtype.kind in "fiV"}
    ws.save(tensors, folder / "model" / "model.safetensors")
    ws.save({name: nudged(array) for name, array in tensors.items()}, folder / "base.safetensors")
    moments = np.random.default_rng(0).normal(size=(2, 9, 33)).astype(np.float32)
    state = {"state.0.exp_avg": moments[0], "state.0.exp_avg_sq": moments[1] ** 2 + 1}
    ws.save(state, folder / "model" / "optimizer.pt")
    ws.save({name: array.astype(np.float16) for name, array in state.items()}, folder / "narrow.safetensors")
    write_quantised(folder / "model.gguf", 9)
    ws.pack(folder / "model.gguf", folder / "seed.wsz")
    seeds = [(folder / "seed.wsz").read_bytes()]
    for options in (
        {},
        {"base": folder / "base.safetensors"},
        {"scale": 100, "exclude": ["wild", "wide"]},
        {"optimizer_bits": 8, "base": folder / "narrow.safetensors"},
    ):
        ws.pack(folder / "model", folder / "seed.wsz", force=True, **options)
        seeds.append((folder / "seed.wsz").read_bytes())
    for _ in range(cases):
        (folder / "case.wsz").write_bytes(mutated_archive(rng.choice(seeds), rng))
        try:
            rng.choice([ws.verify, ws.load])(folder / "case.wsz", threads=1)
        except ws.WeightsmithError:
            yield "refused"
        else:
            yield "decoded"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--module", required=True, help="the native module, built with sanitizers")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--cases", type=int, default=20_000, help="blocks; there are a tenth as many archives"
    )
    args = parser.parse_args()
    native, rng = use_module(args.module), random.Random(args.seed)
    print("blocks:", dict(Counter(fuzz_blocks(native, rng, args.cases))), "on", *native.usable_kernels())
    with tempfile.TemporaryDirectory() as folder:
        print("archives:", dict(Counter(fuzz_archives(Path(folder), rng, args.cases // 10))))


if __name__ == "__main__":
    main()
