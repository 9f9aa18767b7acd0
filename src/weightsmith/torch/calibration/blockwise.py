"""The statistics of a model that runs one block at a time: forwards, and then backwards."""

import math
from collections import Counter
from collections.abc import Callable, Iterator

import torch
from torch import nn

from weightsmith.quant.statistics import LayerStatistics
from weightsmith.torch.blocks import BlockRunner, StageCall
from weightsmith.torch.calibration.collector import StatisticsCollector
from weightsmith.torch.calibration.passes import differentiable, output_and_probe, predictions_in
from weightsmith.torch.live import named_tensors

Layers = dict[str, LayerStatistics]

_FEWEST_GRADIENTS, _MOST_GRADIENTS = 4096, 16384


def gradient_share(tokens: int) -> float:
    """Return the share of the tokens that is run backwards too. Hessians need more of them."""
    return min(1, max(_FEWEST_GRADIENTS, min(tokens / 2, _MOST_GRADIENTS)) / tokens)


class BackwardSweep:
    """Reruns the stages from last to first, collecting statistics and backpropagating through each."""

    def __init__(self, runner: BlockRunner, last: int, tokens: int) -> None:
        self._runner, self._last = runner, last
        count = math.ceil(gradient_share(tokens) * len(runner.batches))
        self._differentiated = {index * len(runner.batches) // count for index in range(count)}
        self.weights = named_tensors(runner.model)
        self._collector = StatisticsCollector(self.weights)
        self._predictions = 0

    def run(self, keep: Callable[[str, Layers], None], advance: Callable[[nn.Module | None], None]) -> None:
        """Give `keep` the statistics of each block as it ends, and lastly those of the other weights.

        `keep` must write them, since a resumed run skips the blocks that have ended.
        """
        workspace, collector = self._runner.workspace, self._collector
        modules = [self._runner.module_of(stage) for stage in range(self._last + 1)]
        uses = Counter(name for module in modules for name in self._names_in(module))
        for stage, module in reversed(list(enumerate(modules))):
            if not workspace.has(f"ended-{stage}"):
                # Shared weights are summed over all their stages, and an embedding may be the head too.
                names = [] if isinstance(module, nn.Embedding) else self._names_in(module)
                own = [name for name in names if uses[name] == 1]
                collector.used.clear()
                with self._runner.weight_cache.active(), differentiable(self._runner.model):
                    self._backpropagate(stage)
                    keep(f"block-{stage}", collector.take(own, self._predictions))
                # A stage that shares a weight is run again on resuming, to rebuild its sums.
                if module is not None and collector.used.issubset(own):
                    workspace.write(f"ended-{stage}", [])
                    workspace.discard(f"gradient-{stage}-*")
            advance(module)
        with self._runner.weight_cache.active():
            keep("rest", collector.take(self.weights, self._predictions))

    def _names_in(self, module: nn.Module | None) -> list[str]:
        return [] if module is None else [self._collector.names[id(each)] for each in module.parameters()]

    def _backpropagate(self, stage: int) -> None:
        runner, collector, generator = self._runner, self._collector, torch.Generator().manual_seed(0)

        def start() -> None:
            collector.is_paused = False

        for batch in range(len(runner.batches)):
            collector.is_paused = True
            with collector, torch.set_grad_enabled(batch in self._differentiated):
                call = runner.run(stage, batch, start)
            if batch not in self._differentiated:
                seeds = []
            elif stage == self._last:
                seeds = [output_and_probe(call.result, generator)]
                self._predictions += predictions_in(seeds[0][0])
            else:
                seeds = list(self._gradients(call, stage, batch))
            if seeds := [(output, seed) for output, seed in seeds if output.requires_grad]:
                outputs, given = zip(*seeds, strict=True)
                inputs = {slot: state for slot, state in call.inputs.items() if state.requires_grad}
                found = torch.autograd.grad(
                    outputs, [*inputs.values(), collector.anchor], given, allow_unused=True
                )
                for (source, place), gradient in zip(inputs, found, strict=False):
                    if gradient is not None:
                        runner.workspace.save(
                            f"gradient-{source}-{place}-{batch}-{stage}", gradient.cpu().numpy()
                        )
                del outputs, given
            del call, seeds  # logits are large, so those of two batches must not be held at once

    def _gradients(
        self, call: StageCall, stage: int, batch: int
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Yield each output that later stages read, with the sum of their gradients for it."""
        workspace = self._runner.workspace
        for place, output in enumerate(call.outputs):
            sent = (f"gradient-{stage}-{place}-{batch}-{later}" for later in range(stage + 1, self._last + 1))
            parts = [workspace.load(name) for name in sent if workspace.has(f"{name}.npy")]
            if output is not None and parts:
                yield output, torch.from_numpy(sum(parts[1:], parts[0])).to(output.device)
