"""The tensors of one quantised layer, which its decoder takes one by one."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from weightsmith.core.dtypes import name_of
from weightsmith.core.errors import InputError
from weightsmith.core.tensor import Tensor
from weightsmith.formats.quantized.settings import Settings

T = TypeVar("T")


@dataclass(frozen=True)
class QuantizedLayer:
    prefix: str  # of its tensors' names
    tensors: Mapping[str, Tensor]  # of the whole model
    settings: Settings
    group_sizes: Collection[int]  # all that the settings give, for any layer
    recall: Callable[[Callable[[], Any]], Any]  # calls a function, unless it is among the last few
    taken: set[str] = field(default_factory=set)

    @property
    def name(self) -> str:
        return self.prefix.removesuffix(".")

    def has(self, *leaves: str) -> bool:
        return any(self.prefix + leaf in self.tensors for leaf in leaves)

    def find(self, *leaves: str) -> Tensor | None:
        """Return the first of these tensors that the layer has."""
        name = next((self.prefix + leaf for leaf in leaves if self.prefix + leaf in self.tensors), None)
        if name is None:
            return None
        self.taken.add(name)
        return self.tensors[name]

    def take(
        self, *leaves: str, shape: Iterable[int | None] | None = None, dtype: str | None = None
    ) -> Tensor:
        """Return the first of these tensors, which must exist and fit. A length of None is any but zero."""
        if (tensor := self.find(*leaves)) is None:
            raise self.unfit(f"lacks {self.prefix + leaves[0]!r}")
        wanted = list(tensor.shape if shape is None else shape)
        fits = len(wanted) == tensor.ndim and all(
            w in (None, n) for w, n in zip(wanted, tensor.shape, strict=True)
        )
        if not fits or not tensor.size or dtype not in (None, name_of(tensor.dtype)):
            raise self.unfit(f"has a {leaves[0]!r} of {name_of(tensor.dtype)} {list(tensor.shape)}")
        return tensor

    def cached(self, make: Callable[[], T]) -> Callable[[], T]:
        """Return `make`, cached while this layer is being read, and not for the whole model."""
        return partial(self.recall, make)

    def unfit(self, what: str) -> InputError:
        return InputError(
            f"The quantised layer {self.name!r} {what}, which fits no layout that "
            "Weightsmith knows. Check that the weights and config.json are from one release."
        )
