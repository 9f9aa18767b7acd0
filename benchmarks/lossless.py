"""Lossless size and speed, beside ZipNN, OpenZL, pcodec and zstd.

    python benchmarks/lossless.py size hf://openai/whisper-tiny/model.safetensors ...
    python benchmarks/lossless.py speed hf://timm/resnet50.a1_in1k/model.safetensors ...

Sizes are shares of the tensor bytes. Ours is the whole archive. A peer's is its coded tensors alone, as one
buffer or tensor by tensor, whichever is smaller, and zstd takes what is not a float if it does better.
Speeds are the best of several runs, in memory.
"""

import argparse
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
import openzl.ext as zl
import zstandard
from measuring import print_table
from pcodec import ChunkConfig, standalone
from zipnn import ZipNN

import weightsmith as ws
from weightsmith.codecs import _native

SLOW = ("pcodec", "portable")  # timed once
FLOATS = ("bfloat16", "float16", "float32")
BYTES = "float8_e4m3fn"  # ZipNN's only type of one byte


@dataclass(frozen=True)
class Codec:
    encode: Callable
    decode: Callable
    prepare: Callable = lambda array: array  # not timed


def raw(array):
    return array.reshape(-1).view(np.uint8)


def ours(threads=1):
    return Codec(
        lambda array: ws.encode(array, threads=threads), lambda data: ws.decode(data, threads=threads)
    )


def zipnn(dtype):
    coder = ZipNN(bytearray_dtype=dtype, threads=1)
    return Codec(
        coder.compress, coder.decompress, lambda array: bytearray(raw(array))
    )  # it changes its input


def openzl(dtype, entropy_coder):
    """Its float-splitting node, storing sign and mantissa and coding the exponent. Bytes are coded whole."""
    nodes = (zl.nodes.BFloat16Deconstruct, zl.nodes.Float16Deconstruct, zl.nodes.Float32Deconstruct)
    compressor = zl.Compressor()
    if dtype == BYTES:
        graph = entropy_coder()(compressor)
    else:
        graph = nodes[FLOATS.index(dtype)]()(compressor, zl.graphs.Store(), entropy_coder())
    compressor.select_starting_graph(graph)
    compressor.set_parameter(zl.CParam.FormatVersion, zl.MAX_FORMAT_VERSION)
    compressor.set_parameter(zl.CParam.PermissiveCompression, 1)
    encoder, decoder = zl.CCtx(), zl.DCtx()

    def encode(words):
        encoder.ref_compressor(compressor)
        return encoder.compress([zl.Input(zl.Type.Numeric, words)])

    return Codec(encode, decoder.decompress, lambda array: array.reshape(-1).view(f"u{array.itemsize}"))


def peers(dtype):
    return {
        "ZipNN": zipnn(dtype),
        "OpenZL Huffman": openzl(dtype, zl.graphs.Huffman),
        "OpenZL FSE": openzl(dtype, zl.graphs.Fse),
        "pcodec": Codec(
            lambda numbers: standalone.simple_compress(numbers, ChunkConfig(enable_8_bit=True)),
            standalone.simple_decompress,
            lambda array: array.reshape(-1).view(
                "u1" if dtype == BYTES else f"f{array.itemsize}"
            ),  # it has no bfloat16
        ),
        "zstd -3": Codec(zstandard.compress, zstandard.decompress, raw),
    }


def by_type(source):
    """The tensors of each float type. All others are bytes, as the file has them."""
    groups = defaultdict(list)
    is_gguf = source.endswith(".gguf")  # which `load` would dequantise
    for array in (t.data for t in gguf.GGUFReader(source).tensors) if is_gguf else ws.load(source).values():
        is_float = array.dtype.name in FLOATS
        groups[array.dtype.name if is_float else BYTES].append(array if is_float else raw(array).copy())
    return groups


def bytes_in(arrays):
    return sum(array.nbytes for array in arrays)


def smallest(codec, arrays):
    return min(sum(len(codec.encode(codec.prepare(a))) for a in way) for way in (arrays, joined(arrays)))


def joined(arrays):
    return [np.concatenate([array.reshape(-1) for array in arrays])]


def short(source):
    return source.removeprefix("hf://").removesuffix("/model.safetensors")


def report_sizes(sources, base):
    rows = []
    for source in sources:
        groups = by_type(source)
        total = sum(map(bytes_in, groups.values()))
        with tempfile.TemporaryDirectory() as folder:
            report = ws.pack(source, Path(folder, "a.wsz"), base=base)
            assert ws.verify(report.output, against=source).passed
        sizes = Counter(Weightsmith=report.output_bytes)
        for dtype, arrays in groups.items():
            each = {name: smallest(codec, arrays) for name, codec in peers(dtype).items()}
            sizes.update(
                {name: min(size, each["zstd -3"]) if dtype == BYTES else size for name, size in each.items()}
            )
        rows.append([short(source), *(f"{100 * size / total:.2f}" for size in sizes.values())])
    print_table(["model", *sizes], rows)


def timed(function, items):
    """The seconds that it takes, with each result dropped before the next is made, as when streaming."""
    start = time.perf_counter()
    for item in items:
        function(item)
    return time.perf_counter() - start


def report_speeds(source, repeats):
    dtype, arrays = max(by_type(source).items(), key=lambda group: bytes_in(group[1]))
    total = bytes_in(arrays)
    fastest, *slower = reversed(_native.usable_kernels())
    contenders = [("Weightsmith", ours(), fastest), ("Weightsmith, 2 threads", ours(2), fastest)]
    contenders += [(f"Weightsmith, {path}", ours(), path) for path in slower]
    contenders += [(name, codec, fastest) for name, codec in peers(dtype).items()]
    rows = {name: [name] for name, _, _ in contenders}
    for way in (joined(arrays), arrays):
        coded = {name: [codec.encode(codec.prepare(a)) for a in way] for name, codec, _ in contenders}
        times = defaultdict(list)
        for run in range(repeats):  # in turns, so that a busy moment does not fall on one codec alone
            for name, codec, path in contenders:
                if run and name.endswith(SLOW):
                    continue
                _native.choose_kernels(path)
                # Twice running: in a virtual machine, memory that has lain idle must come back from the host.
                for _ in range(1 if name.endswith(SLOW) else 2):
                    inputs = [codec.prepare(array) for array in way]
                    times[name].append((timed(codec.encode, inputs), timed(codec.decode, coded[name])))
        for name, runs in times.items():
            rows[name] += [f"{total / seconds / 1e9:.2f}" for seconds in np.min(runs, axis=0)]
    print(f"{short(source)}, {dtype}, GB/s:\n")
    print_table(["codec", "one buffer: encode", "decode", "by tensor: encode", "decode"], rows.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("measure", choices=["size", "speed"])
    parser.add_argument("sources", nargs="+", help="weight files")
    parser.add_argument("--base", help="for sizes: an earlier model that ours is packed against")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    if args.measure == "size":
        report_sizes(args.sources, args.base)
    else:
        for source in args.sources:
            report_speeds(source, args.repeats)


if __name__ == "__main__":
    main()
