"""What calibrating a model will take, estimated from its shapes."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from torch import nn

from weightsmith.quant.stacks import StackSums
from weightsmith.quant.statistics import Layout
from weightsmith.text.tokenizer import WINDOW
from weightsmith.text.windows import Mix
from weightsmith.torch.calibration.blockwise import gradient_share
from weightsmith.torch.calibration.sums import MOST_COUPLED_OUTPUTS
from weightsmith.torch.language import LanguageModel

_COPIES_OF_LOGITS = 5
_COPIES_OF_ACTIVATIONS = 4
_MOST_READERS = 3  # of one input, as queries, keys and values are
# The operations for each weight that a token meets: as it is written, run forwards twice, and run backwards.
_WRITING, _FORWARDS, _BACKWARDS = 6, 6.5, 6


@dataclass(frozen=True)
class Resources:
    operations: float
    memory: float  # on the model's device
    states: float  # bytes on disk: those between blocks, and a few gradients
    statistics: float

    @staticmethod
    def of(model: LanguageModel, mix: Mix) -> "Resources":
        tokens, (rows, width) = mix.tokens, model.module.get_input_embeddings().weight.shape
        used = getattr(model.config, "num_experts_per_tok", None) or getattr(model.config, "top_k_experts", 1)
        blocks, statistics, met = [], 0, rows * width
        for stage in model.blocks or [model.module]:
            memory = 4.0 * sum(weight.numel() for weight in stage.parameters())
            for layouts in _by_input(stage):
                first, is_stack = layouts[0], layouts[0].stacked
                held, stored = StackSums.sizes(first, tokens * (1 if first.inputs == width else used or 1))
                outputs = [
                    each.outputs * (min(used or 1, each.groups) if is_stack else 1) for each in layouts
                ]
                coupled = sum(each**2 for each in outputs if each <= MOST_COUPLED_OUTPUTS and not is_stack)
                memory += 1.25 * held + 5 * coupled + 4 * _COPIES_OF_ACTIVATIONS * WINDOW * sum(outputs)
                statistics, met = statistics + stored + coupled, met + first.inputs * sum(outputs)
            blocks.append(memory)
        head = rows * (6 * width + 4 * _COPIES_OF_LOGITS * WINDOW)
        return Resources(
            met * (_WRITING * mix.own_tokens + (_FORWARDS + _BACKWARDS * gradient_share(tokens)) * tokens),
            max(*blocks, head) if model.blocks else blocks[0] + head,
            4 * tokens * width * (len(model.blocks) + 4),
            statistics,
        )


def widest_input(model: LanguageModel) -> int:
    return max((layouts[0].inputs for layouts in _by_input(model.module)), default=0)


def _by_input(module: nn.Module) -> Iterator[list[Layout]]:
    """Yield the matrices in sets that seem to read one input, as siblings of one width mostly do."""
    alike = defaultdict(list)
    for name, owner in module.named_modules():
        for weight in owner.parameters(recurse=False):
            if weight.ndim in (2, 3) and weight.numel() and not isinstance(owner, nn.Embedding):
                groups = len(weight) if (is_stack := weight.ndim == 3) else 1
                layout = Layout(tuple(weight.shape), groups, type(owner).__name__ == "Conv1D", is_stack)
                alike[name.rpartition(".")[0], groups, layout.inputs].append(layout)
    for layouts in alike.values():
        yield from (layouts[at : at + _MOST_READERS] for at in range(0, len(layouts), _MOST_READERS))
