"""The one model of a weight file that every format reads into and writes from."""

import operator
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from weightsmith.core import flat
from weightsmith.core.dtypes import Array, dtype_named
from weightsmith.core.errors import InputError
from weightsmith.core.parallel import ordered_map
from weightsmith.core.patterns import suggest
from weightsmith.core.tensor import StoredTensor, Tensor


class UnknownTensorError(InputError, KeyError):
    __str__ = Exception.__str__  # KeyError would quote the message


class Checkpoint(Mapping[str, Tensor]):
    """An ordered, lazy mapping from dotted name to tensor.

    Tied weights appear under each of their names, and `aliases` maps the later names to the first.
    """

    def __init__(
        self,
        tensors: Mapping[str, Tensor],
        metadata: Mapping[str, str] | None = None,
        aliases: Mapping[str, str] | None = None,
    ) -> None:
        self._tensors = dict(tensors)
        self.metadata = dict(metadata or {})
        self.aliases = dict(aliases or {})

    def distinct(self) -> dict[str, Tensor]:
        """Return the tensors with ties counted once, under their first names."""
        return {name: tensor for name, tensor in self._tensors.items() if name not in self.aliases}

    def flatten(self, dtype: DTypeLike | None = None) -> Array:
        """Return all the values as one vector in file order, ties once.

        Mixed dtypes are promoted. A value that the vector cannot hold exactly is an error.
        """
        wanted = (
            None if dtype is None else dtype_named(dtype if isinstance(dtype, str) else np.dtype(dtype).name)
        )
        return flat.flatten(self.distinct(), wanted)

    def unflatten(self, vector: Array) -> dict[str, Array]:
        """Invert `flatten`, giving arrays with this checkpoint's names, shapes, dtypes and ties."""
        arrays = flat.unflatten(self.distinct(), np.asarray(vector))
        return {name: arrays[self.aliases.get(name, name)] for name in self}

    def __getitem__(self, name: str) -> Tensor:
        try:
            return self._tensors[name]
        except KeyError:
            raise UnknownTensorError(f"No tensor is named {name!r}.{suggest(str(name), self)}") from None

    def __contains__(self, name: object) -> bool:
        return name in self._tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        """Release nothing, since a file is open only while a range of it is being read."""

    def __repr__(self) -> str:
        return f"Checkpoint({len(self)} tensors)"


def load_all(
    checkpoint: Checkpoint, threads: int | None, convert: Callable[[str, Array], Any] | None = None
) -> dict[str, Any]:
    """Return every tensor in memory, perhaps converted. Tied names share one value."""
    tensors = checkpoint.distinct()
    arrays: dict[str, Array] = {}

    def whole(name: str) -> None:
        arrays[name] = tensors[name].numpy()

    def tasks() -> Iterator[Callable[[], None]]:
        for name, tensor in tensors.items():
            if isinstance(tensor, StoredTensor) and tensor.is_plain:
                arrays[name] = np.empty(tensor.shape, tensor.dtype)
                yield from tensor.fillers(arrays[name])
            else:
                yield partial(whole, name)

    for _ in ordered_map(operator.call, tasks(), threads):
        pass
    values = {name: convert(name, arrays.pop(name)) if convert else arrays[name] for name in tensors}
    return {name: values[checkpoint.aliases.get(name, name)] for name in checkpoint}
