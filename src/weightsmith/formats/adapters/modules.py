"""An adapter's tensors, sorted by the module that each changes."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from weightsmith.core.errors import InputError
from weightsmith.core.tensor import Tensor
from weightsmith.core.units import some_of
from weightsmith.core.wrappers import unwrapped
from weightsmith.formats.adapters.settings import AdapterConfig

TOKENS = "trainable_tokens_delta"  # despite its name, whole rows

_ROOT = "base_model.model."
_BASE_LAYER = ".base_layer."
_WRAPPERS = re.compile(r"\.(base_layer|token_adapter|modules_to_save(\.\w+)?)(?=\.)")
# A whole PeftModel has the adapter's name, such as "default", after the part's.
_PART = re.compile(
    r"(?P<module>.+)\.(?P<part>lora_(embedding_)?[AB]|lora_magnitude_vector|trainable_tokens_delta)"
    r"(\.(?!(weight|bias)$)(?P<adapter>[\w-]+))?(\.(?P<leaf>weight|bias))?"
)
_UNUSED = (".original_module.", ".trainable_tokens_original.")


@dataclass
class TensorChange:
    """What an adapter has for one tensor."""

    module: str  # as the adapter names it
    whole: Tensor | None = None  # which takes the place of the base's, before anything is added
    parts: dict[str, Tensor] = field(default_factory=dict)  # by PEFT's names, such as lora_A
    rows: list[int] = field(default_factory=list)  # that its trained tokens replace


def changes_in(tensors: Mapping[str, Tensor], settings: AdapterConfig) -> dict[tuple[str, int], TensorChange]:
    """Return the changes by a tensor's name and a depth. PEFT nests those to one module's parameters."""
    changes: dict[tuple[str, int], TensorChange] = {}
    adapters, label = set(), settings.label
    for stored, plain in _model_names(tensors, label).items():
        name = _WRAPPERS.sub("", plain)
        if found := _PART.fullmatch(name):
            depth = plain.split(".").count("base_layer") if found["part"] != TOKENS else 0
            key = f"{found['module']}.{found['leaf'] or 'weight'}", depth
            change = changes.setdefault(key, TensorChange(found["module"]))
            change.parts[found["part"]] = tensors[stored]
            if found["part"] == TOKENS:
                change.rows = settings.rows_trained(change.module)
            adapters.add(found["adapter"])
        elif "lora_" in name:
            raise InputError(f"{label} has {stored!r}, which is no part of LoRA or DoRA. Merge it with PEFT.")
        elif not any(each in name for each in _UNUSED):
            changes.setdefault((name, 0), TensorChange(name.rpartition(".")[0])).whole = tensors[stored]
    if len(adapters) > 1:
        names = some_of(sorted(map(str, adapters)))
        raise InputError(f"{label} holds several adapters: {names}. Save one with PEFT's save_pretrained.")
    return changes


def has_factors(names: Collection[str]) -> bool:
    return any(map(_PART.fullmatch, names))


def is_peft_model(names: Collection[str]) -> bool:
    """Return whether a checkpoint is a base and its adapter together, as a PeftModel's state_dict is."""
    wrapped = {name.partition(_BASE_LAYER)[0] for name in names if _BASE_LAYER in name}
    adapted = {found["module"] for name in names if (found := _PART.fullmatch(name))}
    return bool(adapted) and all(module.partition(_BASE_LAYER[:-1])[0] in wrapped for module in adapted)


def _model_names(names: Collection[str], label: str) -> dict[str, str]:
    """Return the names within the model. In a training checkpoint it is one key, beside the optimiser's."""
    plain = unwrapped(names)[0]
    keys = {name.partition(_ROOT)[0] for name in plain.values() if _ROOT in name and _PART.fullmatch(name)}
    keys = {key for key in keys if "optim" not in key} or keys
    if len(keys) > 1:
        raise InputError(
            f"{label} has adapters under several keys: {some_of(sorted(keys))}. Take one out with "
            "`convert --key`, into a file beside it."
        )
    root = f"{keys.pop()}{_ROOT}" if keys else ""
    nested = root not in ("", _ROOT)
    return {
        stored: name.removeprefix(root or _ROOT)
        for stored, name in plain.items()
        if name.startswith(root) or not nested
    }
