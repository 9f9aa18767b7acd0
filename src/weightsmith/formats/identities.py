"""Knowing tensors by their values, since loading a model may change their names."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
import xxhash

from weightsmith.core.checkpoint import Checkpoint
from weightsmith.core.dtypes import as_bytes, is_float
from weightsmith.core.strided import transpose
from weightsmith.core.tensor import Tensor


def digest_of(tensor: Tensor) -> str:
    """Return a hash of a float tensor's values whatever its dtype, so that upcasting changes nothing."""
    digest = xxhash.xxh3_64()
    for chunk in tensor.chunks():
        with np.errstate(over="ignore", invalid="ignore"):
            digest.update(as_bytes(chunk.astype("<f4", copy=False)).data)
    return digest.hexdigest()


def identities_of(weights: Mapping[str, Tensor]) -> dict[str, Any]:
    """Return what ties statistics to the weights that they were made from."""
    floats = {name: tensor for name, tensor in weights.items() if is_float(tensor.dtype)}
    return {name: {"shape": tensor.shape, "digest": digest_of(tensor)} for name, tensor in floats.items()}


class TensorFinder:
    """Finds a checkpoint's tensors by their shapes and digests. It reads each at most once each way round."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._unread = defaultdict[tuple[tuple[int, ...], bool], dict[str, None]](dict)
        self._found = defaultdict[tuple[tuple[int, ...], bool, str], dict[str, None]](dict)
        for name, tensor in checkpoint.items():
            for transposed in (False, True)[: 1 + (tensor.ndim == 2)] if is_float(tensor.dtype) else ():
                self._unread[tensor.shape[:: -1 if transposed else 1], transposed][name] = None

    def find(self, name: str, shape: tuple[int, ...], digest: str, *, transposed: bool = False) -> str | None:
        """Return the name of a tensor with these values: of several, the one most like `name`."""
        unread, found = self._unread[shape, transposed], self._found[shape, transposed, digest]

        def read(other: str) -> None:
            tensor = transpose(self._checkpoint[other], (1, 0)) if transposed else self._checkpoint[other]
            self._found[shape, transposed, digest_of(tensor)][other] = unread.pop(other)

        if name in unread:
            read(name)
        if name in found:
            return name
        for other in list(unread):
            read(other)
        return min(found, key=lambda other: not (name.endswith(other) or other.endswith(name)), default=None)
