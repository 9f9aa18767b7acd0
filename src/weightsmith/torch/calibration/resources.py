"""The memory and disk that calibrating a model will take, estimated from its shapes."""

from dataclasses import dataclass

import torch
from torch import nn

from weightsmith.core.errors import InputError
from weightsmith.core.units import format_bytes
from weightsmith.text.tokenizer import WINDOW
from weightsmith.torch.calibration.sums import MOST_COUPLED_OUTPUTS
from weightsmith.torch.language import LanguageModel, free_memory

_LIBRARIES = 600e6  # torch and transformers, loaded
_COPIES_OF_LOGITS = 5
_COPIES_OF_ACTIVATIONS = 4


@dataclass(frozen=True)
class Resources:
    memory: float
    disk: float

    @staticmethod
    def of(model: LanguageModel, tokens: int) -> "Resources":
        stages = model.blocks or [model.module]
        shapes = [_matrices(stage) for stage in stages]
        # Layers that read the same input share a Hessian, so these are upper bounds.
        squares = [
            sum(
                n * (inputs**2 + outputs**2 * (outputs <= MOST_COUPLED_OUTPUTS))
                for n, outputs, inputs in each
            )
            for each in shapes
        ]
        widths = [sum(outputs for _, outputs, _ in each) for each in shapes]
        blocks = [
            4 * sum(weight.numel() for weight in stage.parameters())
            + 5 * square
            + 4 * _COPIES_OF_ACTIVATIONS * WINDOW * width
            for stage, square, width in zip(stages, squares, widths, strict=True)
        ]
        rows, width = model.module.get_input_embeddings().weight.shape
        head = rows * (6 * width + 4 * _COPIES_OF_LOGITS * WINDOW)
        memory = max(*blocks, head) if model.blocks else blocks[0] + head
        # The states between blocks, a few gradients, and the statistics both in parts and whole.
        return Resources(_LIBRARIES + memory, 4 * tokens * width * (len(model.blocks) + 4) + 2 * sum(squares))

    def __str__(self) -> str:
        memory, disk = format_bytes(self.memory), format_bytes(self.disk)
        return f"Calibrating takes about {memory} of memory and {disk} of disk."

    def require_memory(self, device: torch.device) -> None:
        if self.memory - _LIBRARIES > (free := free_memory(device)):
            where = "memory" if device.type == "cpu" else f"memory on {device}"
            raise InputError(
                f"Calibrating needs about {format_bytes(self.memory)} of {where} for the widest block, "
                f"and {format_bytes(free)} is free. Close other programs, or use a larger machine."
            )


def widest_input(model: LanguageModel) -> int:
    return max((inputs for _, _, inputs in _matrices(model.module)), default=0)


def _matrices(module: nn.Module) -> list[tuple[int, int, int]]:
    """Return the count, outputs and inputs of the matrices in each weight that is not an embedding."""
    found = []
    for owner in module.modules():
        for weight in owner.parameters(recurse=False):
            if weight.ndim in (2, 3) and not isinstance(owner, nn.Embedding):
                outputs, inputs = weight.shape[-2:][:: -1 if type(owner).__name__ == "Conv1D" else 1]
                found.append((weight.numel() // (outputs * inputs or 1), outputs, inputs))
    return found
