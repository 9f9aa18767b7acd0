"""An adapter's tensors, sorted by the base's tensor that each changes."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from weightsmith.core.errors import InputError
from weightsmith.core.tensor import Tensor

TOKENS = "trainable_tokens_delta"  # despite its name, whole rows

_WRAPPERS = re.compile(r"^base_model\.model\.|\.(base_layer|token_adapter|modules_to_save(\.default)?)(?=\.)")
_PART = re.compile(
    r"(?P<module>.+)\.(?P<part>lora_(embedding_)?[AB]|lora_magnitude_vector|trainable_tokens_delta)"
    r"(\.default)?(\.(?P<leaf>weight|bias))?"
)


@dataclass
class TensorChange:
    """What an adapter has for one tensor."""

    module: str  # as the adapter names it
    whole: Tensor | None = None  # which takes the place of the base's, before anything is added
    parts: dict[str, Tensor] = field(default_factory=dict)  # by PEFT's names, such as lora_A


def changes_in(tensors: Mapping[str, Tensor], label: str) -> dict[str, TensorChange]:
    changes: dict[str, TensorChange] = {}
    for stored, tensor in tensors.items():
        name = _WRAPPERS.sub("", stored)
        if found := _PART.fullmatch(name):
            target = f"{found['module']}.{found['leaf'] or 'weight'}"
            changes.setdefault(target, TensorChange(found["module"])).parts[found["part"]] = tensor
        elif "lora_" in name:
            raise InputError(f"{label} has {stored!r}, which is no part of LoRA or DoRA. Merge it with PEFT.")
        elif ".original_module." not in name:
            changes.setdefault(name, TensorChange(name.rpartition(".")[0])).whole = tensor
    return changes


class Names:
    """Finds a tensor in a base that was saved by another class than the adapter was trained in."""

    def __init__(self, names: Collection[str]) -> None:
        self._names = set(names)
        self._by_tail = defaultdict(list)
        for name in self._names:
            self._by_tail[name.partition(".")[2]].append(name)

    def find(self, name: str) -> str | None:
        """Return the base's name for a tensor, allowing for a prefix or for the first two parts swapped."""
        first, _, tail = name.partition(".")
        second, _, rest = tail.partition(".")
        longer = self._by_tail[name] if len(self._by_tail[name]) == 1 else []
        spellings = (name, tail, *longer, f"{second}.{first}.{rest}")
        return next(
            (each for each in spellings if each in self._names and ("." in each or each == name)), None
        )
