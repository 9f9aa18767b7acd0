"""Tensors that torch and transformers take for real ones, but are read only when they are used."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from weightsmith.core.checkpoint import Checkpoint
from weightsmith.core.tensor import Tensor
from weightsmith.torch.tensors import to_torch

_active_cache: ContextVar["WeightCache | None"] = ContextVar("cache", default=None)
_NEEDS_NO_VALUES = frozenset({"__get__", "__len__", "__hash__", "dim", "is_floating_point", "numel", "size"})
_KEEPS_VALUES = frozenset({"_to_copy", "alias", "clone", "detach"})
_UPCAST_AT_ONCE = 1 << 20  # weights
_IN_PLACE = re.compile(r"[a-z]\w*_|__(iadd|isub|imul|itruediv|setitem)__")


class LazyTensor(torch.Tensor):
    """A tensor that is read on use. Outside an active `WeightCache`, operators give further lazy tensors.

    So transformers can rename and stack weights as it loads them, and each parameter knows how it is made.
    """

    read: Callable[[], torch.Tensor]
    sources: tuple[str, ...]  # the checkpoint's tensors that it is made of
    stored: "LazyTensor | None"  # the one that it is a mere cast of, if any
    is_read_as_is = False  # from its one source

    @staticmethod
    def like(
        template: torch.Tensor,
        read: Callable[[], torch.Tensor],
        sources: tuple[str, ...] = (),
        stored: "LazyTensor | None" = None,
    ) -> "LazyTensor":
        lazy: LazyTensor = torch.Tensor._make_wrapper_subclass(
            LazyTensor, template.shape, dtype=template.dtype, device=torch.device("cpu")
        )
        lazy.read, lazy.sources, lazy.stored = read, sources, stored
        return lazy

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        cache = _active_cache.get()
        if cache is not None and func == torch.Tensor.device.__get__:
            return cache.device
        if cache is not None and (name := getattr(func, "__name__", "")) not in _NEEDS_NO_VALUES:
            if _IN_PLACE.fullmatch(name) and isinstance(args[0], LazyTensor) and args[0].sources:
                args[0].hold(cache.value(args[0]))
            return cache.call(func, args, kwargs or {})
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        given = args, {key: value for key, value in (kwargs or {}).items() if key != "device"}
        if func._schema.is_mutable:
            raise NotImplementedError(f"its weights are changed in place, by {func}")

        def call(on: Callable[[Any], torch.Tensor], kind: type = LazyTensor) -> Any:
            args, kwargs = tree_map_only(kind, on, given)
            return func(*args, **kwargs)

        if (cache := _active_cache.get()) is not None:  # a view that is an attribute, such as `.T`
            return call(cache.value)
        if not any("Tensor" in str(each.type) for each in func._schema.returns):
            return call(lambda lazy: lazy.read())
        inputs = [each for each in tree_leaves(given) if isinstance(each, LazyTensor)]
        sources = tuple(dict.fromkeys(name for each in inputs for name in each.sources))
        stored = inputs[0].as_stored() if func._opname in _KEEPS_VALUES else None
        outputs, spec = tree_flatten(
            call(lambda each: torch.empty(each.shape, dtype=each.dtype, device="meta"), torch.Tensor)
        )

        def read(index: int) -> torch.Tensor:
            value: torch.Tensor = tree_leaves(call(lambda lazy: lazy.read()))[index]
            return value

        return tree_unflatten(
            [LazyTensor.like(each, partial(read, n), sources, stored) for n, each in enumerate(outputs)],
            spec,
        )

    def hold(self, value: torch.Tensor) -> None:
        """Keep `value` for good. RWKV, for one, rescales its weights in place on its first call."""
        self.read, self.stored, self.is_read_as_is = lambda: value, None, False

    def as_stored(self) -> "LazyTensor":
        return self if self.stored is None else self.stored

    def __repr__(self) -> str:  # type: ignore[override]
        return f"LazyTensor({', '.join(self.sources)})"


def lazy_state(checkpoint: Checkpoint) -> dict[str, LazyTensor]:
    def lazy(name: str, tensor: Tensor) -> LazyTensor:
        dtype = to_torch(name, tensor.read(0, 0)).dtype
        template = torch.empty(tensor.shape, dtype=dtype, device="meta")
        made = LazyTensor.like(template, lambda: to_torch(name, tensor.numpy()), (name,))
        made.is_read_as_is = True
        return made

    state = {name: lazy(name, tensor) for name, tensor in checkpoint.distinct().items()}
    return {name: state[checkpoint.aliases.get(name, name)] for name in checkpoint}


class WeightCache:
    """While it is `active`, lazy tensors are read onto its device when used, and kept until it ends."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._values: dict[int, tuple[LazyTensor, torch.Tensor]] = {}

    @contextmanager
    def active(self) -> Iterator[None]:
        token = _active_cache.set(self)
        try:
            yield
        finally:
            _active_cache.reset(token)
            self._values.clear()

    def call(self, func: Any, args: Any, kwargs: Any) -> Any:
        args, kwargs = tree_map_only(LazyTensor, self.value, (args, kwargs))
        return func(*args, **kwargs)

    def value(self, lazy: LazyTensor) -> torch.Tensor:
        if not lazy.sources:  # no weight, so whoever made it keeps it
            return lazy.read()
        if id(lazy) not in self._values:
            self._values[id(lazy)] = lazy, lazy.read().to(self.device)
        return self._values[id(lazy)][1]


class StoredDtypeCache(WeightCache):
    """A cache for many passes through a model, in which weights stay in their stored dtype.

    It keeps up to `budget` bytes of them, and reads the others again every time. Upcasting a weight costs
    more than using it on a few dozen tokens, so a device that can multiply in bfloat16 does.
    """

    def __init__(self, device: torch.device, budget: float) -> None:
        super().__init__(device)
        self._budget, self._buffer = budget, torch.empty(0, device=device)
        self._has_bfloat16 = device.type == "cuda" or bool(
            torch.ops.mkldnn._is_mkldnn_bf16_supported() and torch.cpu._is_avx512_bf16_supported()
        )

    def call(self, func: Any, args: Any, kwargs: Any) -> Any:
        if func is torch.nn.functional.embedding and isinstance(
            args[1], LazyTensor
        ):  # which needs only a few rows
            return func(args[0], self._stored(args[1]), *args[2:], **kwargs).to(args[1].dtype)
        if func is torch.nn.functional.linear and isinstance(args[1], LazyTensor):
            product = self._product(args[0], self._stored(args[1]))
            bias = args[2] if len(args) > 2 else kwargs.get("bias")
            return product if bias is None else product + self.call(torch.clone, [bias], {})
        return super().call(func, args, kwargs)

    def value(self, lazy: LazyTensor) -> torch.Tensor:
        return self._stored(lazy).to(lazy.dtype)

    def _product(self, inputs: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        inputs = self.value(inputs) if isinstance(inputs, LazyTensor) else inputs
        if weight.dtype == inputs.dtype or (weight.dtype == torch.bfloat16 and self._has_bfloat16):
            return torch.nn.functional.linear(inputs.to(weight.dtype), weight).to(inputs.dtype)
        # A few rows at a time, into one buffer: fresh pages would cost more than the product.
        slabs = weight.split(max(1, _UPCAST_AT_ONCE // weight.shape[1]))
        upcast = self._buffer.resize_(slabs[0].shape)
        products = [inputs @ upcast[: len(slab)].copy_(slab).T.to(inputs.dtype) for slab in slabs]
        return products[0] if len(products) == 1 else torch.cat(products, dim=-1)

    def _stored(self, lazy: LazyTensor) -> torch.Tensor:
        stored = lazy.as_stored()
        if id(stored) in self._values:
            return self._values[id(stored)][1]
        value = stored.read().to(self.device)
        if len(stored.sources) > 1 and (narrow := value.bfloat16()).to(value).equal(value):
            value = narrow  # experts are stacked after their cast
        if value.nbytes <= self._budget:
            self._budget -= value.nbytes
            self._values[id(stored)] = stored, value
        return value
