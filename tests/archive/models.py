"""Small models on disk, written by the reference libraries."""

from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from tests.codecs.shapes import BF16, normal


def weights(seed=0, width=48):
    return {
        "embed.weight": normal((100, width), BF16, seed),
        "layers.0.fc.weight": normal((width, width), np.float32, seed + 1),
        "layers.0.fc.bias": normal(width, np.float32, seed + 2),
        "layers.0.norm.weight": 1 + normal(width, np.float32, seed + 3),
        "steps": np.array(seed, np.int64),
    }


def tuned(tensors, seed=9):
    """Each float moved by a thousandth of its spread."""
    return {
        name: (array + normal(array.shape, seed=seed) / 1000).astype(array.dtype) if array.ndim else array
        for name, array in tensors.items()
    }


def saved(tensors, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file(tensors, path)
    return path


def contents(path):
    """A file's bytes, or a folder's by path, with None for each folder in it."""
    path = Path(path)
    if path.is_file():
        return path.read_bytes()
    return {p.relative_to(path).as_posix(): p.read_bytes() if p.is_file() else None for p in path.rglob("*")}
