"""Damaged copies of a file, for the parsers of binary headers."""

import random
from contextlib import suppress

import pytest

from weightsmith.core.errors import WeightsmithError
from weightsmith.formats.pieces import chunks_of
from weightsmith.formats.registry import read_model
from weightsmith.storage.local import LocalTree


def model_at(path):
    return read_model(LocalTree(path.parent), path.name)


def save_pieces(pieces, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(b"".join(bytes(chunk) for chunk in chunks_of(pieces)))
    return path


def check_every_cut_says_truncated(path, start, stop=None):
    data = path.read_bytes()
    for size in range(start, stop or len(data)):
        _replace(path, data[:size])
        with pytest.raises(WeightsmithError, match="is truncated"):
            model_at(path)


def check_mutants_raise_only_our_errors(path, count=600):
    """Reads and rewrites each mutant. Some must survive and some must not, or nothing was tested."""
    data, rng = path.read_bytes(), random.Random(0)
    survivors = 0
    for _ in range(count):
        mutant = bytearray(data)
        for _ in range(rng.choice((1, 1, 2, 5))):
            at = rng.randrange(len(mutant))
            fresh = rng.choice(
                (rng.randbytes(1), bytes([mutant[at] ^ 1 << rng.randrange(8)]), b"\0", b"\xff" * 9, b"\x7f")
            )
            mutant[at : at + (len(fresh) if rng.random() < 0.9 else rng.randrange(3))] = fresh
        _replace(path, mutant)
        with suppress(WeightsmithError):
            model = model_at(path)
            tensors = model.checkpoint.distinct()
            for tensor in tensors.values():
                next(tensor.chunks(), None)
            changes = {name: tensor for name, tensor in tensors.items() if name not in model.fixed}
            for pieces in model.rewrite(changes, "new").values():
                list(chunks_of(pieces))
            survivors += 1
    assert 0 < survivors < count


def _replace(path, data):
    path.unlink()  # overwriting makes some file systems flush, which is far slower
    path.write_bytes(data)
