"""Making checkpoints with torch, and comparing what is read from them with what torch holds."""

import zipfile

import numpy as np
import torch

import weightsmith as ws
from weightsmith.core.dtypes import DTYPES
from weightsmith.formats.pieces import chunks_of
from weightsmith.sources.source import open_source

# The pickle of a tensor that is all of the storage in `with_pickle`.
TENSOR = (
    b"ctorch._utils\n_rebuild_tensor\n((Vstorage\nctorch\nFloatStorage\nV0\nVcpu\nK\2tQK\0K\2\x85K\1\x85tR"
)


def save(value, path, layout="zip", **options):
    """`layout` is zip, legacy, or deflated: unzipped and zipped again."""
    torch.save(value, path, _use_new_zipfile_serialization=layout != "legacy", **options)
    return rezip(path) if layout == "deflated" else path


def rezip(path, change=lambda name, data: (name, data), method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path) as archive:
        members = [change(name, archive.read(name)) for name in archive.namelist()]
    with zipfile.ZipFile(path, "w", method) as archive:
        for name, data in filter(None, members):
            archive.writestr(zipfile.ZipInfo(name), data, method)
    return path


def with_pickle(path, data):
    """A checkpoint with this pickle, and a storage "0" that holds the floats 1 and 2."""
    save(torch.tensor([1.0, 2.0]), path)
    return rezip(
        path, lambda name, old: (name, data if name.endswith("data.pkl") else old), zipfile.ZIP_STORED
    )


def model_of(path):
    return open_source(path).model()


def joined(pieces):
    return b"".join(map(bytes, chunks_of(pieces)))


def as_array(value):
    if isinstance(value, np.ndarray):
        return value.astype(value.dtype.newbyteorder("="))
    value = value.detach()
    value = value.dequantize() if value.is_quantized else value.to_dense()
    flat = torch.empty(value.shape, dtype=value.dtype).copy_(value).reshape(-1)
    dtype = DTYPES[str(value.dtype).removeprefix("torch.")]
    return flat.view(torch.uint8).numpy().view(dtype).reshape(value.shape)


def assert_same(found, expected):
    """The same names in the same order, with the same types, shapes and bits."""
    assert list(found) == list(expected)
    for name in expected:
        got, want = as_array(found[name]), as_array(expected[name])
        assert (got.dtype, got.shape, got.tobytes()) == (want.dtype, want.shape, want.tobytes()), name


def assert_reads_as(path, expected):
    assert_same(ws.load(path), expected)
