"""The speed of lossy packing beside NNCodec's, and of Exp-Golomb beside the rANS coder's.

    pip install --no-deps nncodec==2.1.3
    python benchmarks/lossy.py hf://HuggingFaceTB/SmolLM2-135M-Instruct/model.safetensors

Ours goes from file to file, finding the steps for the size. NNCodec works in memory at a given step. It is
slow, so it gets every tenth tensor; its time grows with the number of values.
"""

import argparse
import contextlib
import sys
import tempfile
import time
from pathlib import Path
from unittest.mock import MagicMock

import numpy as np
from measuring import print_table

import weightsmith as ws
from weightsmith import golomb


def timed(function, repeats=1):
    """The result, and the least seconds."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = function()
        times.append(time.perf_counter() - start)
    return result, min(times)


def row(name, count, size, encoding, decoding):
    return [name, f"{8 * size / count:.2f}", f"{count / encoding / 1e6:.1f}", f"{count / decoding / 1e6:.1f}"]


def ours(source, bits, folder, threads):
    archive, out = folder / "a.wsz", folder / "out"
    report, packing = timed(lambda: ws.pack(source, archive, bits=bits, force=True, threads=threads), 3)
    _, unpacking = timed(lambda: (out.unlink(missing_ok=True), ws.unpack(archive, out, threads=threads)), 3)
    return row(
        f"Weightsmith, threads={threads}", report.rounding.values, report.output_bytes, packing, unpacking
    )


def nncodec(source, qp, folder):
    sys.modules["nncodec.framework"] = MagicMock()  # its model loaders need torchvision, and are not used
    from nncodec import nnc

    matrices = [(name, tensor) for name, tensor in ws.open(source).items() if tensor.ndim > 1]
    arrays = {name: tensor.numpy().astype(np.float32) for name, tensor in matrices[5::10]}
    with contextlib.chdir(folder), contextlib.redirect_stdout(sys.stderr):
        data, encoding = timed(lambda: nnc.compress(arrays, qp=qp, return_bitstream=True))
        _, decoding = timed(lambda: nnc.decompress(data))
    return row("NNCodec", sum(array.size for array in arrays.values()), len(data), encoding, decoding)


def integer_coders():
    values = np.random.default_rng(0).normal(0, 5, 1 << 24).round().astype(np.int32)
    coders = {
        f"Exp-Golomb, {signed}": (
            lambda signed=signed: golomb.encode(values, 2, signed),
            lambda data, signed=signed: golomb.decode(data, values.size, 2, signed),
        )
        for signed in ("h264", "sign-bit")
    }
    coders["rANS"] = lambda: ws.encode(values, threads=1), lambda data: ws.decode(data, threads=1)
    for name, (encode, decode) in coders.items():
        data, encoding = timed(encode, 5)
        decoded, decoding = timed(lambda decode=decode, data=data: decode(data), 5)
        assert np.array_equal(decoded, values)
        yield row(name, values.size, len(data), encoding, decoding)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("source", help="a weight file")
    parser.add_argument("--bits", type=float, default=4.03)
    parser.add_argument("--qp", type=int, default=-22, help="NNCodec's step")
    args = parser.parse_args()
    columns = ["bits a value", "encode, million values/s", "decode"]
    with tempfile.TemporaryDirectory() as folder:
        rows = [ours(args.source, args.bits, Path(folder), threads) for threads in (1, 2)]
        rows.append(nncodec(args.source, args.qp, Path(folder)))
    print_table(["codec", *columns], rows)
    print_table(["normal integers, spread 5", *columns], integer_coders())


if __name__ == "__main__":
    main()
