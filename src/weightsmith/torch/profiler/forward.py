"""Profiling a module by one instrumented forward pass."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import cache
from os.path import commonprefix
from typing import Any

import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.autograd.graph import saved_tensors_hooks
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from weightsmith.core.errors import InputError, UsageError
from weightsmith.core.notes import note
from weightsmith.core.report import reporting
from weightsmith.torch.live import identity_of, moved_to, named_tensors, storage_of
from weightsmith.torch.profiler.costs import ModuleCost, Profile
from weightsmith.torch.profiler.macs import macs_of
from weightsmith.torch.profiler.sandbox import sandboxed

# How many tensors like itself each trainable parameter gets.
_OPTIMIZER_STATES = {"sgd": 0, "momentum": 1, "adam": 2, "adamw": 2}


@reporting
def profile(model: nn.Module, inputs: Any, *, optimizer: str = "adamw") -> Profile:
    """Return the cost of `model` on `inputs`: a tensor, a tuple of arguments or a mapping of keywords.

    The model runs once, in the mode that it is in, and is left as it was. It may be on the meta device.
    """
    if optimizer not in _OPTIMIZER_STATES:
        raise UsageError(f"optimizer must be one of {', '.join(_OPTIMIZER_STATES)}, not {optimizer!r}.")
    tensors = named_tensors(model)
    meter = _Meter(model)
    _count_tensors(tensors, _OPTIMIZER_STATES[optimizer], meter)
    with _as_for_training(), sandboxed(model):
        meter.run(inputs)
    if meter.uncounted:
        note(f"No multiply-accumulates are counted for {', '.join(sorted(meter.uncounted))}.")
    modules = {
        name: ModuleCost(
            name=name,
            type=type(module).__name__,
            calls=meter.calls[name],
            output_shape=meter.shapes.get(name),
            **meter.costs[name],
        )
        for name, module in model.named_modules(remove_duplicate=False)
    }
    return Profile(optimizer=optimizer, modules=modules, notes=[], **meter.costs[""])


class _Meter(TorchDispatchMode):
    """Charges each operator, and each tensor saved for the backward pass, to the module that is running."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.costs: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self.calls: Counter[str] = Counter()
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.uncounted: set[str] = set()
        self._model = model
        self._running = [""]
        self._charged: set[Hashable] = set()
        self._unpadded: dict[Hashable, torch.Size] = {}
        self._names: defaultdict[nn.Module, list[str]] = defaultdict(list)
        for name, module in model.named_modules(remove_duplicate=False):
            self._names[module].append(name)

    def charge(self, module: str, **amounts: int) -> None:
        """Add to the costs of a module and of all above it."""
        self.costs[module].update(amounts)
        if module:
            self.charge(module.rpartition(".")[0], **amounts)

    def run(self, inputs: Any) -> None:
        """Run the model, which must be sandboxed, as this leaves hooks on it."""
        weights = list(named_tensors(self._model).values())
        # Models skip their checks on values, such as "is any token padding?", for fake tensors but not meta.
        fake = FakeTensorMode(allow_non_fake_inputs=True) if any(t.is_meta for t in weights) else None
        if fake:
            weights += [fake.from_tensor(tensor) for tensor in weights]
        self._charged.update(map(storage_of, weights), [None])
        args, kwargs = _arguments(inputs, fake)
        if not fake:
            args, kwargs = moved_to(self._model, (args, kwargs))
        for module in self._names:
            if not isinstance(module, torch.jit.ScriptModule):  # these take no hooks
                module.register_forward_pre_hook(self._enter, prepend=True)
                module.register_forward_hook(self._leave)
        try:
            with fake or nullcontext(), self, saved_tensors_hooks(self._save, lambda tensor: tensor):
                self._model(*args, **kwargs)
        except Exception as error:
            where = f" in {self._running[-1]!r}" if self._running[-1] else ""
            raise InputError(
                f"{type(self._model).__name__} failed{where} on these inputs: {error}"
            ) from error

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        macs = macs_of(func._schema.name, self._without_padding(func._schema.name, args, result), result)
        if macs is None:
            self.uncounted.add(func._schema.name)
        elif macs:
            self.charge(self._running[-1], macs=macs)
        return result

    def _without_padding(self, operator: str, args: Any, result: Any) -> Any:
        """Return the arguments without the padding of heads that torch adds for flash attention on a GPU."""
        if operator == "aten::constant_pad_nd" and len(args[1]) == 2:
            self._unpadded[storage_of(result), result.shape] = args[0].shape
        elif operator == "aten::_scaled_dot_product_flash_attention":
            keys = [(storage_of(tensor), tensor.shape) for tensor in args[:3]]
            if all(key in self._unpadded for key in keys):
                return [torch.empty(self._unpadded[key], device="meta") for key in keys]
        return args

    def _enter(self, module: nn.Module, args: Any) -> None:
        # A module that is shared goes by the name nearest to its caller's.
        caller = self._running[-1].split(".")
        name = max(self._names[module], key=lambda name: len(commonprefix([name.split("."), caller])))  # noqa: RUF071
        self._running.append(name)
        self.calls[name] += 1

    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        name = self._running.pop()
        for leaf in tree_leaves(output):
            if isinstance(leaf, torch.Tensor) and not leaf.is_nested:
                self.shapes.setdefault(name, tuple(leaf.shape))

    def _save(self, tensor: torch.Tensor) -> torch.Tensor:
        if (storage := storage_of(tensor)) not in self._charged:
            self._charged.add(storage)
            self.charge(self._running[-1], activation_bytes=tensor.untyped_storage().nbytes())
        return tensor.detach()  # an output that held its own graph would never be freed


def _count_tensors(tensors: Mapping[str, torch.Tensor], states: int, meter: _Meter) -> None:
    """Charge each parameter and buffer to its first owner, and note any that are tied."""
    first_names: dict[Hashable, str] = {}
    ties = []
    for name, tensor in tensors.items():
        owner, count = name.rpartition(".")[0], tensor.numel()
        size = count * tensor.element_size()
        if (first := first_names.setdefault(identity_of(tensor), name)) != name:
            ties.append(f"{name} is tied to {first}")
        elif not isinstance(tensor, nn.Parameter):
            meter.charge(owner, buffer_bytes=size)
        else:
            meter.charge(owner, parameters=count, weight_bytes=size)
            if tensor.requires_grad:
                meter.charge(
                    owner, trainable_parameters=count, gradient_bytes=size, optimizer_bytes=states * size
                )
    if ties:
        note(f"{ties[0]} and counts once" + (f", as do {len(ties) - 1:,} more." if len(ties) > 1 else "."))


def _arguments(inputs: Any, fake: FakeTensorMode | None) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Copy the inputs, since the model may write to them, and a slice would count as its whole storage."""

    @cache  # attention takes a cheaper path when its query is its key
    def copy(tensor: torch.Tensor) -> torch.Tensor:
        return fake.from_tensor(tensor.to("meta").clone()) if fake else tensor.clone()

    if isinstance(inputs, Mapping):
        return (), tree_map_only(torch.Tensor, copy, dict(inputs))
    args = tuple(inputs) if type(inputs) in (tuple, list) else (inputs,)
    return tree_map_only(torch.Tensor, copy, args), {}


@contextmanager
def _as_for_training() -> Iterator[None]:
    """Turn autograd on, and turn off the fused inference path, which hides a transformer layer's parts."""
    was_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with torch.inference_mode(False), torch.enable_grad():
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_enabled)
