"""What the containers share that are transformers folders, with each rounded module packed in tensors."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, ClassVar

import numpy as np

from weightsmith.core.casts import cast
from weightsmith.core.checkpoint import Checkpoint
from weightsmith.core.dtypes import Array, DType, bits_of
from weightsmith.core.errors import InputError, UsageError
from weightsmith.core.roles import WEIGHT_ROLES, role_of
from weightsmith.core.tensor import ComputedTensor, Tensor
from weightsmith.quant.choices import Choices
from weightsmith.quant.model import Matrix, QuantizedModel
from weightsmith.quant.schemes.scheme import Quantized, Scheme
from weightsmith.shrink.data_free_grid import relative_steps

LEAST_GROUP = 32
GROUP_SIZES = (LEAST_GROUP, 64, 128)


@dataclass(frozen=True)
class Request:
    checkpoint: Checkpoint
    config: dict[str, Any]
    label: str
    dtype: DType  # that the model runs in, which its scales take
    precision: str | None  # None to choose among widths
    group_size: int | None
    excluded: Collection[str]  # tensors


@dataclass(frozen=True, kw_only=True)
class FolderChoices(Choices, ABC):
    library: ClassVar[str] = "pt"  # that the files' metadata names
    request: Request
    modules: dict[str, Matrix]  # every matrix, rounded or not, by its module's name
    kept: dict[str, Tensor]
    # A tensor is read in chunks, so the last few that were encoded are held.
    _recall: Callable[[Callable[[], Array]], Array] = field(
        default_factory=lambda: lru_cache(2)(lambda make: make())
    )

    @abstractmethod
    def tensors(self, model: QuantizedModel) -> dict[str, Tensor]: ...

    @abstractmethod
    def config(self, schemes: Mapping[str, Scheme]) -> dict[str, Any]: ...

    @abstractmethod
    def name_of(self, scheme: Scheme) -> str: ...

    def by_module(self, schemes: Mapping[str, Scheme]) -> dict[str, Scheme]:
        """Return the scheme of each module that is rounded, from those of the sets."""
        chosen = {matrix: scheme for name, scheme in schemes.items() for matrix in self.sets[name].matrices}
        return {name: chosen[matrix] for name, matrix in self.modules.items() if matrix in chosen}

    def _encoded(
        self,
        codes: Callable[[], Quantized],
        dtype: DType,
        shape: tuple[int, int],
        encode: Callable[[Quantized], Array],
    ) -> Tensor:
        """Return a lazy tensor, of which `encode` gives the rows for any band of outputs."""

        def whole() -> Array:
            return np.concatenate([encode(band) for _, band in codes().in_bands()], axis=None).view(dtype)

        return ComputedTensor(dtype, shape, lambda start, stop: self._recall(whole)[start:stop])


def group_size_for(modules: Mapping[str, Matrix], asked: int | None, usual: int) -> int:
    """Return the size that was asked for, or else the largest up to the `usual` that divides every row."""
    widths = {each.weights.shape[1]: name for name, each in modules.items()}
    fitting = [size for size in GROUP_SIZES if not any(width % size for width in widths)]
    if asked is None:
        return max(size for size in fitting if size <= usual)
    if asked not in fitting:
        width = next(width for width in widths if width % asked)
        raise InputError(
            f"{widths[width]} has {width:,} inputs, which groups of {asked} do not divide. For this model, "
            f"--group-size is {' or '.join(map(str, fitting))}."
        )
    return asked


def require_group_size(asked: int | None) -> None:
    if asked not in (None, *GROUP_SIZES):
        raise UsageError(f"--group-size is one of {', '.join(map(str, GROUP_SIZES))}, not {asked}.")


def weighted(modules: Mapping[str, Matrix]) -> dict[str, Matrix]:
    """Return the matrices, each with what its error counts for if there are no statistics."""
    steps = relative_steps([(name, each.weights) for name, each in modules.items()])
    pairs = zip(modules.items(), steps, strict=True)
    return {name: replace(each, importance=step**-2) for (name, each), step in pairs}


def unrounded(tensors: Mapping[str, Tensor], dtype: DType) -> dict[str, Tensor]:
    """Return the tensors, with any weights that were merged or rebuilt back in the model's own dtype."""

    def narrowed(name: str, tensor: Tensor) -> Tensor:
        is_wide = bits_of(tensor.dtype) > bits_of(dtype) and role_of(name, tensor) in WEIGHT_ROLES
        return cast(name, tensor, dtype) if is_wide else tensor

    return {name: narrowed(name, tensor) for name, tensor in tensors.items()}
