"""The statistics of a model that runs one block at a time: forwards, and then backwards."""

from collections import Counter
from collections.abc import Callable, Iterator

import torch
from torch import nn

from weightsmith.quant.statistics import LayerStatistics
from weightsmith.torch.blocks import BlockRunner, Call
from weightsmith.torch.calibration.passes import differentiable, predictions_in, pushed_output
from weightsmith.torch.calibration.watcher import Watcher
from weightsmith.torch.live import named_tensors

Layers = dict[str, LayerStatistics]


class BackwardSweep:
    """Runs each stage again, watched, and sends the gradients of its outputs on to the stages before it."""

    def __init__(self, runner: BlockRunner, last: int) -> None:
        self._runner, self._last = runner, last
        self.weights = named_tensors(runner.model)
        self._watcher = Watcher(self.weights)
        self._predictions = 0

    def run(self, keep: Callable[[str, Layers], None], advance: Callable[[nn.Module | None], None]) -> None:
        """`keep` gets the statistics of each block as it ends, and lastly those of the other weights.

        It must write them, since a block that has ended is passed over when the run is resumed.
        """
        workspace, watcher = self._runner.workspace, self._watcher
        modules = [self._runner.module_of(stage) for stage in range(self._last + 1)]
        uses = Counter(name for module in modules for name in self._names_in(module))
        for stage, module in reversed(list(enumerate(modules))):
            if not workspace.has(f"ended-{stage}"):
                # An embedding may be the head too, and a weight that several stages use is summed over them
                # all.
                own = (
                    []
                    if isinstance(module, nn.Embedding)
                    else [n for n in self._names_in(module) if uses[n] == 1]
                )
                watcher.used.clear()
                with self._runner.pager.active(), differentiable(self._runner.model):
                    self._send_back(stage)
                    keep(f"block-{stage}", watcher.take(own, self._predictions))
                if module is not None and watcher.used.issubset(own):  # or a resumed run needs its sums again
                    workspace.write(f"ended-{stage}", [])
                    workspace.discard(f"gradient-{stage}-*")
            advance(module)
        with self._runner.pager.active():
            keep("rest", watcher.take(self.weights, self._predictions))

    def _names_in(self, module: nn.Module | None) -> list[str]:
        return [] if module is None else [self._watcher.names[id(each)] for each in module.parameters()]

    def _send_back(self, stage: int) -> None:
        runner, watcher, generator = self._runner, self._watcher, torch.Generator().manual_seed(0)

        def start() -> None:
            watcher.is_paused = False

        for batch in range(len(runner.batches)):
            watcher.is_paused = True
            with watcher:
                call = runner.run(stage, batch, start)
            if stage == self._last:
                pushes = [pushed_output(call.result, generator)]
                self._predictions += predictions_in(pushes[0][0])
            else:
                pushes = list(self._gradients(call, stage, batch))
            if pushes := [(output, push) for output, push in pushes if output.requires_grad]:
                outputs, given = zip(*pushes, strict=True)
                inputs = {slot: state for slot, state in call.inputs.items() if state.requires_grad}
                found = torch.autograd.grad(
                    outputs, [*inputs.values(), watcher.anchor], given, allow_unused=True
                )
                for (source, place), gradient in zip(inputs, found, strict=False):
                    if gradient is not None:
                        runner.workspace.save(
                            f"gradient-{source}-{place}-{batch}-{stage}", gradient.cpu().numpy()
                        )
                del outputs, given
            del call, pushes  # logits are large, so those of two batches must not meet

    def _gradients(self, call: Call, stage: int, batch: int) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Each output that matters, with the sum of what the later stages sent back to it."""
        workspace = self._runner.workspace
        for place, output in enumerate(call.outputs):
            sent = (f"gradient-{stage}-{place}-{batch}-{later}" for later in range(stage + 1, self._last + 1))
            parts = [workspace.load(name) for name in sent if workspace.has(f"{name}.npy")]
            if output is not None and parts:
                yield output, torch.from_numpy(sum(parts[1:], parts[0])).to(output.device)
