"""The linear modules of a transformers model. A tensor may hold several, which a runtime wants apart."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from weightsmith.core.errors import InputError
from weightsmith.core.joined import JoinedTensor, stack
from weightsmith.core.strided import contiguous_view
from weightsmith.core.tensor import Tensor
from weightsmith.formats.configs import text_setting
from weightsmith.quant.model import Matrix

TOWER = re.compile(
    r"(?:model\.)?(visual|(?:vision|audio)_(?:tower|model)|multi_modal_projector|embed_(?:vision|audio)"
    r"|vision_embedder)\."
)
EXPERT = re.compile(r"(.*)\.experts\.(\d+)\.(\w+)")


class Split(NamedTuple):
    """The end of a tensor's name, and of the modules that its outputs fall into. {} is an expert's number."""

    whole: str
    parts: tuple[str, ...]


_EXPERTS = (
    Split("experts.gate_up_proj", ("experts.{}.gate_proj", "experts.{}.up_proj")),
    Split("experts.down_proj", ("experts.{}.down_proj",)),
)


def _granite_experts(gate: str, up: str, down: str) -> tuple[Split, ...]:
    return (
        Split("moe.input_linear.weight", (f"moe.experts.{{}}.{gate}", f"moe.experts.{{}}.{up}")),
        Split("moe.output_linear.weight", (f"moe.experts.{{}}.{down}",)),
    )


# Each takes the names that vLLM's loader for the family maps.
_STACKS = {
    **dict.fromkeys(("qwen2_moe", "qwen3_moe", "qwen3_next", "qwen3_5_moe", "gemma4"), _EXPERTS),
    **dict.fromkeys(("granitemoe", "granitemoeshared"), _granite_experts("w1", "w3", "w2")),
    "granitemoehybrid": _granite_experts("gate_proj", "up_proj", "down_proj"),
}


def family_name(config: Mapping[str, Any]) -> str:
    """Return the type of the language model, whether or not that is a part of a larger one."""
    return str(text_setting(config, "model_type")).removesuffix("_text")


def stacks_in(config: Mapping[str, Any]) -> Sequence[Split]:
    """Return how the model's stacks of experts come apart, if that is known."""
    return _STACKS.get(family_name(config), ())


def loads_only_stacks(config: Mapping[str, Any]) -> bool:
    """Return whether transformers has no way to join this model's experts as it loads them."""
    return bool(stacks_in(config)) and not family_name(config).startswith("qwen")


def modules_in(name: str, tensor: Tensor, splits: Sequence[Split]) -> dict[str, Matrix]:
    """Return the matrices that a tensor holds, by the names of their modules."""
    split = next((each for each in splits if name.endswith(each.whole)), None)
    if split is None or tensor.ndim != 2 + ("{}" in split.parts[0]):
        is_plain = tensor.ndim == 2 and name.endswith(".weight")
        return {name.removesuffix(".weight"): Matrix(tensor, name)} if is_plain else {}
    (outputs, inputs), modules = (tensor.shape[-2] // len(split.parts), tensor.shape[-1]), {}
    rows = np.arange(outputs * len(split.parts)).reshape(-1, outputs)
    for expert in range(tensor.shape[0] if tensor.ndim > 2 else 1):
        for part, own in zip(split.parts, rows, strict=True):
            weights = contiguous_view(tensor, (outputs, inputs), (expert * rows.size + int(own[0])) * inputs)
            modules[name.removesuffix(split.whole) + part.format(expert)] = Matrix(weights, name, expert, own)
    return modules


def rejoined(tensors: Mapping[str, Tensor], splits: Sequence[Split]) -> dict[str, Tensor]:
    """Return the tensors with the modules of each split as one again."""
    patterns = {
        re.compile(rf"(.*){re.escape(part).replace(re.escape('{}'), '([0-9]+)')}\.weight()"): (split, place)
        for split in splits
        for place, part in enumerate(split.parts)
    }
    joined, groups = {}, defaultdict[tuple[str, Split], dict[tuple[int, int], Tensor]](dict)
    for name, tensor in tensors.items():
        if match := next(filter(None, (each.fullmatch(name) for each in patterns)), None):
            split, place = patterns[match.re]
            groups[match[1], split][int(match[2] or 0), place] = tensor
        else:
            joined[name] = tensor
    for (prefix, split), found in groups.items():
        places, parts = sorted(found), [found[key] for key in sorted(found)]
        is_whole = places == [divmod(n, len(split.parts)) for n in range(len(places))]
        if not is_whole or len(places) % len(split.parts) or len({(x.shape, x.dtype) for x in parts}) > 1:
            raise InputError(f"The parts of {prefix + split.whole!r} are incomplete, or differ in kind.")
        shape = -1, len(split.parts) * parts[0].shape[0], parts[0].shape[1]
        joined[prefix + split.whole] = (
            contiguous_view(stack(parts), (len(parts) // len(split.parts), *shape[1:]))
            if "{}" in split.parts[0]
            else JoinedTensor(parts, 0)
        )
    return joined
