"""llama-imatrix's files, as GGUF or in its older layout: the mean square of each input of each matrix."""

from collections.abc import Iterator

import numpy as np

from weightsmith.core.blob import Blob
from weightsmith.core.dtypes import Array
from weightsmith.core.errors import InputError
from weightsmith.formats.gguf import reader
from weightsmith.formats.gguf.conversion import Conversion
from weightsmith.formats.gguf.parts import block_of
from weightsmith.formats.header_reader import HeaderReader
from weightsmith.storage.locations import Location, locate, locate_file

_SUMS = ".in_sum2"
_REMEDY = "Give a file that llama-imatrix wrote."


def read_imatrix(location: Location, conversion: Conversion, label: str) -> dict[str, Array]:
    """Return the powers by tensor, as [matrices, inputs] on any scale. Raises if they are another model's."""
    blob, tensors, powers = locate_file(location, _REMEDY), conversion.tensors, {}

    def foreign(cause: str) -> InputError:
        return InputError(f"{blob.label} was made for another model than {label}: {cause}.")

    is_gguf = reader.recognises(blob.head(4), blob)
    for name, sums in _in_gguf(location) if is_gguf else _in_older_layout(blob):
        if name not in tensors:
            raise foreign(f"it has {name!r}, which the model lacks")
        *matrices, _, inputs = (1, *tensors[name].tensor.shape)
        if matrices == [1] and sums.shape[1:] == (inputs,):  # llama.cpp may load a matrix as a stack
            sums = sums.sum(axis=0)
        if sums.size not in (inputs, expected := int(np.prod(matrices)) * inputs):
            raise foreign(f"it has {sums.size:,} inputs for {name!r}, and the model has {expected:,}")
        if not (np.isfinite(sums) & (sums >= 0)).all():
            raise InputError(
                f"{blob.label} has a negative or infinite sum, or NaN, for {name!r}. Make it again."
            )
        powers[name] = np.broadcast_to(sums.reshape(-1, inputs), (expected // inputs, inputs))
    if not powers:
        raise InputError(f"{blob.label} is no importance matrix. {_REMEDY}")
    # llama-imatrix passes over the embedding, the head, and the blocks that predict further tokens.
    blocks = conversion.setting("block_count") - conversion.setting("nextn_predict_layers")
    seen = set(map(block_of, powers))
    for name, each in tensors.items():
        if each.is_matrix and 0 <= block_of(name) < blocks and block_of(name) not in seen:
            raise foreign(f"it has nothing for {name!r}, or for the rest of that block")
    return powers


def _in_gguf(location: Location) -> Iterator[tuple[str, Array]]:
    tree, path = locate(location)
    for name, tensor in reader.read(tree, path or "").checkpoint.items():
        if name.endswith(_SUMS):
            yield name.removesuffix(_SUMS), tensor.numpy()


def _in_older_layout(blob: Blob) -> Iterator[tuple[str, Array]]:
    stream = HeaderReader(blob)
    try:
        for _ in range(stream.integer("I")):
            name = stream.take(stream.integer("B3x")).decode()
            yield name, np.frombuffer(stream.take(4 * stream.integer("4xI")), "<f4")
    except (InputError, UnicodeDecodeError):
        raise InputError(f"{blob.label} is no importance matrix, or is cut short. {_REMEDY}") from None
