"""Running a transformers model one block at a time, with only that block's weights in memory.

Nothing here knows a model's code. To run one block, the whole model is called: each earlier block replays
its recorded outputs from disk, and the call is abandoned once the block is done. So masks, positions and
whatever else passes between blocks are the model's own.
"""

import json
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import islice
from typing import Any, TypeAlias

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from weightsmith.core.notes import note
from weightsmith.storage.workspace import Workspace
from weightsmith.torch.lazy import LazyTensor, WeightCache

Batch: TypeAlias = Mapping[str, Any]
# Each tensor that a stage gave, by the stage and its place among the stage's outputs.
Slot: TypeAlias = tuple[int, int]


class UnsupportedBlockError(Exception):
    """A block gives something that cannot be kept on disk, or the model calls its blocks irregularly."""


class _StageDone(BaseException):
    """This stops the forward pass after a stage. It is no Exception, so that no model catches it."""


def find_blocks(model: nn.Module) -> list[nn.Module]:
    """Return the members of the outermost ModuleLists, which is where models keep repeated layers."""
    if isinstance(model, nn.ModuleList):
        return [block for block in model if next(block.parameters(), None) is not None]
    return [block for child in model.children() for block in find_blocks(child)]


@dataclass
class StageCall:
    """One stage's work on one batch."""

    module: nn.Module | None = None  # None for the last stage, which is all that follows the last block
    result: Any = None
    inputs: dict[Slot, torch.Tensor] = field(default_factory=dict)  # the earlier outputs that it read
    # What it left for later blocks in a mapping, by the keyword and the key, as Gemma 4 does its keys.
    shared: dict[tuple[str, Any], Any] = field(default_factory=dict)

    @property
    def outputs(self) -> list[torch.Tensor | None]:
        outputs = [each for value in (self.result, *self.shared.values()) for each in _listed(value)]
        if not all(each is None or isinstance(each, torch.Tensor) for each in outputs):
            raise UnsupportedBlockError(f"a {type(self.module).__name__} gives more than tensors")
        return outputs


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, tuple | list) else [value]


def _entries(kwargs: Mapping[str, Any]) -> dict[tuple[str, Any], Any]:
    mappings = {keyword: each for keyword, each in kwargs.items() if isinstance(each, MutableMapping)}
    return {(keyword, key): value for keyword, each in mappings.items() for key, value in each.items()}


class BlockRunner:
    """Runs a model stage by stage, and keeps each stage's outputs on disk.

    A stage is one call of a block or of an embedding, with the code since the stage before.
    """

    def __init__(
        self,
        model: nn.Module,
        blocks: Sequence[nn.Module],
        batches: Sequence[Batch],
        workspace: Workspace,
        device: torch.device,
    ) -> None:
        self.model, self.batches, self.workspace = model, batches, workspace
        self.weight_cache = WeightCache(device)
        inner = {id(module) for block in blocks for module in block.modules()}
        tables = [
            each for each in model.modules() if isinstance(each, nn.Embedding) and id(each) not in inner
        ]
        self._units = [*blocks, *tables]
        self._stages: list[dict[str, Any]] = []  # for each, its module's number and what each batch gave
        if not blocks:
            self._run_whole("no blocks were found in it")

    def _run_whole(self, reason: str) -> None:
        self._units, self._stages = [], []
        note(f"{type(self.model).__name__} ran whole, and all in memory, since {reason}.")

    def forward(self, advance: Callable[[nn.Module], None] = lambda module: None) -> int:
        """Run and record every stage but the last, unless it is recorded already. Return the last's number.

        If the blocks turn out to be unsupported, the whole model is the last stage.
        """
        while True:
            name = f"stage-{len(self._stages)}.json"
            if not self.workspace.has(name):
                try:
                    self.workspace.write(name, [json.dumps(self._record(len(self._stages))).encode()])
                except UnsupportedBlockError as error:
                    self._run_whole(str(error))
                    return 0
            if (stage := json.loads(self.workspace.read(name))) is None:
                return len(self._stages)
            self._stages.append(stage)
            advance(self._units[stage["unit"]])

    def module_of(self, stage: int) -> nn.Module | None:
        return self._units[self._stages[stage]["unit"]] if stage < len(self._stages) else None

    def run(self, stage: int, batch: int, on_start: Callable[[], None] = lambda: None) -> StageCall:
        """Run one stage on one batch, calling `on_start` once the earlier stages have been replayed.

        The weight cache must be active. If gradients are enabled, the result's `inputs` require them.
        """
        call, count = StageCall(), 0

        def forward(number: int, own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            nonlocal count
            if (count := count + 1) <= stage:
                if self._stages[count - 1]["unit"] != number:
                    raise UnsupportedBlockError("it calls its blocks in another order for each text")
                if count == stage:
                    on_start()
                return self._replay(count - 1, batch, call, kwargs)
            args, kwargs = tree_map_only(LazyTensor, self.weight_cache.value, (args, kwargs))
            before = _entries(kwargs)
            call.module, call.result = self._units[number], own(*args, **kwargs)
            call.shared = {at: each for at, each in _entries(kwargs).items() if before.get(at) is not each}
            raise _StageDone

        inputs = tree_map_only(
            torch.Tensor, lambda each: each.to(self.weight_cache.device), dict(self.batches[batch])
        )
        if not stage:
            on_start()
        try:
            with self._replacing(forward):
                call.result = tree_map_only(LazyTensor, self.weight_cache.value, self.model(**inputs))
        except _StageDone:
            pass
        return call

    def _record(self, stage: int) -> dict[str, Any] | None:
        """Run a stage on every batch, save its outputs and describe them. Return None for the last stage."""
        shapes = []
        with self.weight_cache.active(), torch.no_grad():
            for batch in range(len(self.batches)):
                if (call := self.run(stage, batch)).module is None:
                    return None
                shapes.append(
                    [None if each is None else [*each.shape, str(each.dtype)] for each in call.outputs]
                )
                for place, tensor in enumerate(call.outputs):
                    if tensor is not None:
                        self.workspace.save(f"state-{stage}-{place}-{batch}", tensor.cpu().numpy())
        number = next(n for n, unit in enumerate(self._units) if unit is call.module)
        lengths = [
            len(x) if isinstance(x, tuple | list) else None for x in (call.result, *call.shared.values())
        ]
        return {"unit": number, "lengths": lengths, "shared": list(call.shared), "shapes": shapes}

    def _replay(self, stage: int, batch: int, call: StageCall, kwargs: Mapping[str, Any]) -> Any:
        """Return a stage's recorded outputs as lazy tensors, since most are never read."""

        def read(place: int) -> torch.Tensor:
            if (stage, place) not in call.inputs:
                state = torch.from_numpy(self.workspace.load(f"state-{stage}-{place}-{batch}"))
                wants_gradient = torch.is_grad_enabled() and state.is_floating_point()
                call.inputs[stage, place] = state.to(self.weight_cache.device).requires_grad_(wants_gradient)
            return call.inputs[stage, place].clone()  # a model may change it in place

        def lazy(place: int, shape: list[Any]) -> LazyTensor:
            dtype = getattr(torch, shape[-1].removeprefix("torch."))
            return LazyTensor.like(
                torch.empty(shape[:-1], dtype=dtype, device="meta"), cache(partial(read, place))
            )

        kept = self._stages[stage]
        outputs = (shape and lazy(place, shape) for place, shape in enumerate(kept["shapes"][batch]))
        result, *shared = (next(outputs) if n is None else tuple(islice(outputs, n)) for n in kept["lengths"])
        for (keyword, key), value in zip(kept["shared"], shared, strict=True):
            kwargs[keyword][key] = value
        return result

    @contextmanager
    def _replacing(self, forward: Callable[..., Any]) -> Iterator[None]:
        with ExitStack() as undo:
            for number, unit in enumerate(self._units):
                unit.forward = partial(forward, number, unit.forward)
                undo.callback(delattr, unit, "forward")
            yield
