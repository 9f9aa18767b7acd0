"""adapter_config.json. A setting that is not known here could change the result, so it is refused."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from weightsmith.core.errors import InputError

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")

_APPLIED = (
    "r lora_alpha rank_pattern alpha_pattern use_rslora use_dora fan_in_fan_out lora_bias bias "
    "modules_to_save trainable_token_indices target_parameters peft_type init_lora_weights task_type"
)
# These say only where the adapter came from, how it was trained, or what its tensors show as well.
_IDLE = (
    "auto_mapping peft_version base_model_name_or_path revision inference_mode runtime_config "
    "lora_dropout target_modules exclude_modules layers_to_transform layers_pattern megatron_core "
    "qalora_group_size eva_config velora_config merge_weights "
    "ensure_weight_tying modules_to_tie target_modules_to_tie"
)
# The others, such as PiSSA, OLoRA and LoftQ, change the base as training starts.
_PLAIN_STARTS = (True, False, None, "gaussian", "eva", "orthogonal", "nora")


@dataclass(frozen=True, kw_only=True)
class AdapterFacts:
    """What a report says of an adapter."""

    kind: str  # such as LoRA, rsLoRA, DoRA, or PEFT's name for another
    rank: int | None  # but for layers that `patterned` gives their own
    alpha: float | None
    patterned: bool
    base: str | None  # the model that it was trained on
    targets: list[str]


@dataclass(frozen=True)
class AdapterConfig:
    label: str
    fields: Mapping[str, Any]

    @property
    def facts(self) -> AdapterFacts:
        fields, kind = self.fields, str(self.fields.get("peft_type") or "unknown")
        variants = [name for key, name in (("use_rslora", "rsLoRA"), ("use_dora", "DoRA")) if fields.get(key)]
        rank, alpha, base = map(fields.get, ("r", "lora_alpha", "base_model_name_or_path"))
        return AdapterFacts(
            kind=" and ".join(variants or ["LoRA"]) if kind == "LORA" else kind,
            rank=rank if isinstance(rank, int) else None,
            alpha=alpha if isinstance(alpha, int | float) else None,
            patterned=bool(fields.get("rank_pattern") or fields.get("alpha_pattern")),
            base=base if isinstance(base, str) and base else None,
            targets=sorted({*self.names("target_modules"), *self.names("target_parameters")}),
        )

    @property
    def trained_class(self) -> str | None:
        """Return the model's class, which PEFT records if it is given no task."""
        mapping = self.fields.get("auto_mapping")
        return mapping.get("base_model_class") if isinstance(mapping, dict) else None

    def require_plain(self) -> None:
        """Raise unless the adapter only adds a product to the base, perhaps rescaled as in DoRA."""
        if (kind := self.fields.get("peft_type")) != "LORA":
            raise self._refused(f"peft_type {kind!r}")
        if (start := self.fields.get("init_lora_weights")) not in _PLAIN_STARTS:
            raise InputError(
                f"{self.label} has init_lora_weights {start!r}, which may have changed the base as training "
                "began. Save it again with PEFT's path_initial_model_for_weight_conversion, or merge it "
                "with PEFT."
            )
        known = f"{_APPLIED} {_IDLE}".split()
        if unknown := [key for key, value in self.fields.items() if key not in known and value]:
            raise self._refused(f"the setting {unknown[0]!r}")

    def names(self, key: str) -> list[str]:
        value = self.fields.get(key)
        return list(map(str, value if isinstance(value, list) else [value] if value else []))

    def is_saved_whole(self, name: str) -> bool:
        """Return whether the tensor belongs to a module of which the adapter has its own copy."""
        return any(f"{module}." in name for module in self.names("modules_to_save"))

    def targets_parameter(self, name: str) -> bool:
        return any(f".{name}".endswith(f".{target}") for target in self.names("target_parameters"))

    def scale_of(self, module: str, rank: int | None = None) -> float:
        """Return the factor of a module's update. Raises if its tensors' `rank` is not the declared one."""
        declared, alpha = (
            self._setting(module, *keys) for keys in (("r", "rank_pattern"), ("lora_alpha", "alpha_pattern"))
        )
        if declared < 1 or rank not in (None, declared):
            raise InputError(
                f"{self.label} gives {module!r} rank {declared:g}, and its tensors have rank {rank}."
            )
        return alpha / (math.sqrt(declared) if self.fields.get("use_rslora") else declared)

    def rows_trained(self, module: str) -> list[int]:
        rows = self.fields.get("trainable_token_indices")
        if isinstance(rows, dict):
            own = (each for key, each in rows.items() if module.endswith(key))
            rows = next(own, next(iter(rows.values()), None))  # a tied head has the embedding's
        if not isinstance(rows, list) or not all(type(row) is int for row in rows):
            raise self._malformed("trainable_token_indices")
        return rows

    def misfit(self, what: str) -> InputError:
        trained_on = self.facts.base or "the model that it was trained on"
        return InputError(
            f"The adapter of {self.label} {what}. Check that the base is {trained_on}. If it is, merge with "
            "PEFT."
        )

    def undescribed(self, module: str) -> InputError:
        return InputError(
            f"The tensors for {module!r} are not those that {self.label} describes. Save the adapter again."
        )

    def _setting(self, module: str, key: str, pattern: str) -> float:
        own = (value for regex, value in self._patterns[pattern] if regex.match(module))
        value: Any = next(own, self.fields.get(key))
        if type(value) not in (int, float) or not math.isfinite(value):
            raise self._malformed(key)
        return float(value)

    @cached_property
    def _patterns(self) -> dict[str, list[tuple[re.Pattern[str], Any]]]:
        """Compile the keys, each of which matches the end of a module's name, from a dot or the start."""
        patterns = {}
        for key in ("rank_pattern", "alpha_pattern"):
            try:
                entries = (self.fields.get(key) or {}).items()
                patterns[key] = [(re.compile(rf"(.*\.)?({regex})$"), value) for regex, value in entries]
            except (re.error, AttributeError):
                raise self._malformed(key) from None
        return patterns

    def _refused(self, what: str) -> InputError:
        return InputError(
            f"{self.label} has {what}, which Weightsmith does not merge. It merges LoRA, rsLoRA and DoRA. "
            "Use PEFT's merge_and_unload."
        )

    def _malformed(self, key: str) -> InputError:
        return InputError(f"{self.label} has no usable {key!r}. Save the adapter again with PEFT.")
