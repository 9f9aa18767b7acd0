"""What the steps after calibrating will take, when a GGUF file is written."""

import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from weightsmith.quant.quantizer import needs_of
from weightsmith.storage.locations import Place
from weightsmith.storage.needs import Needs
from weightsmith.text.windows import EVALUATED_TOKENS, REFITTED_TOKENS

if TYPE_CHECKING:
    from weightsmith.formats.gguf.choices import TypeChoices

# The operations for each weight that a token meets, over all the tokens.
_RUN, _REFIT = 3 * EVALUATED_TOKENS, 15 * REFITTED_TOKENS
_TRIES = 4  # that a budget usually takes
_CACHED = {"attn_k": 1, "attn_v": 1, "attn_qkv": 2 / 3}  # the share of each one's outputs, at most


def later_needs(
    choices: "TypeChoices",
    bits: float | None,
    output: Place,
    *,
    is_first: bool,
    runs: bool,
    refits: bool,
    copies: bool,
) -> Needs:
    """Return those of one file, beyond rounding the model once. Give no `bits` for a budget.

    It `copies` a source that llama.cpp cannot load as it is.
    """
    from weightsmith.formats.gguf.choices import weights_met

    tensors, tries = choices.conversion.tensors, 1 if bits else _TRIES
    size = (bits or choices.extent()[1]) * choices.weights / 8
    floats = sum(each.tensor.nbytes for each in tensors.values())
    met = sum(weights_met(choices.conversion, name) for name in choices.sets)
    vocabulary = max(
        (each.tensor.shape[0] for name, each in tensors.items() if "token_embd." in name), default=0
    )
    logits = 2 * EVALUATED_TOKENS * vocabulary
    scratch = (logits + max(size, floats * copies)) * runs + floats * copies * refits
    folder = Path(tempfile.gettempdir())
    return Needs(
        (tries - is_first) * needs_of(choices.sets).operations / 2
        + met * (runs * _RUN * (2 * is_first + tries) + refits * _REFIT * tries),
        _refit_bytes(choices) if refits else 0,
        (
            (folder, scratch if is_first else 2 * size),
            (output.parent if isinstance(output, Path) else folder, size),
        ),
        floats * (runs or refits),
    )


def _refit_bytes(choices: "TypeChoices") -> float:
    """Return the memory for running every text twice in one batch, and for the widest regression."""
    shapes = {name: choices.conversion.tensors[name].tensor.shape for name in choices.sets}
    cached = sum(
        shape[0] * _CACHED.get(name.removesuffix(".weight").rpartition(".")[2], 0)
        for name, shape in shapes.items()
    )
    widths = sorted(shape[-1] for shape in shapes.values())
    widest, usual = widths[-1], widths[len(widths) // 2]
    return 2 * REFITTED_TOKENS * (2 * cached + 16 * widest + 12 * usual) + 8 * widest**2
