"""A release's `quantization_config`, and which of its settings can be honoured."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from copy import deepcopy
from itertools import product
from typing import Any, TypeAlias

from weightsmith.core.errors import UnfamiliarError
from weightsmith.formats.configs import QUANTIZATION_KEYS, text_parts

Settings: TypeAlias = Mapping[str, Any]

SIDECAR = "quantize_config.json"  # where GPTQ's tools keep their settings
SIDECARS = (SIDECAR, "quantization_config.json", "quant_config.json")  # with AutoRound's and AutoAWQ's
_UNSET = ""
_OF_AUTO_ROUND = dict.fromkeys(
    ("rotation_config", "spinquant_config", "hadamard_config", "transform_config"), _UNSET
) | {"data_type": r"(opt_)?(rtn_)?(int\w*|fp|fp8\w*|(fp|bf|b?float)(16|32)?|(mx|nv)_fp\w*)"}
_AUTO_ROUND_LAYOUT = (
    r"auto|(auto_round|(auto_)?gptq)"
    r"(:((auto_)?(gptq|awq)|gptqmodel|exllamav2|triton(v2)?|marlin|llm_compressor|fp8(_static)?))*"
)
# For each method, the settings that change what the codes mean, with a pattern of the values that are read.
METHODS: dict[str, dict[str, str]] = {
    "fp8": {},
    "fbgemm_fp8": {},
    "compressed-tensors": {
        "format": "(float|int|naive|pack|nvfp4-pack|mxfp4-pack|mxfp8)-quantized|mixed-precision",
        "transform_config": _UNSET,
    },
    "bitsandbytes": {},
    "mlx": {"mode": "affine"},
    "gptq": {
        **dict.fromkeys(("checkpoint_format", "format"), "gptq|gptq_v2"),
        **dict.fromkeys(("is_marlin_format", "rotation", "adapter"), _UNSET),
        "pack_dtype": r"(torch\.)?int(8|16|32)",
        **_OF_AUTO_ROUND,
    },
    "awq": {
        **dict.fromkeys(("version", "checkpoint_format", "format"), "gemm|GEMM"),
        **dict.fromkeys(("rotation", "adapter"), _UNSET),
        "backend": "auto|autoawq",
        **_OF_AUTO_ROUND,
    },
    "auto-round": {"packing_format": _AUTO_ROUND_LAYOUT, **_OF_AUTO_ROUND},
}


def settings_in(config: Mapping[str, Any]) -> Settings:
    """Return a model's `quantization_config`, which is empty if it has none."""
    found = (part.get(key) for part in text_parts(config) for key in QUANTIZATION_KEYS)
    return next((each for each in found if each and isinstance(each, dict)), {})


def without_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    floats = deepcopy(dict(config))
    for part, key in product(text_parts(floats), QUANTIZATION_KEYS):
        part.pop(key, None)
    return floats


def checked(settings: Settings, config: Mapping[str, Any]) -> Settings:
    """Return the settings under today's names, or raise `UnfamiliarError` for one that cannot be honoured."""
    if not settings:
        return {}
    is_bnb = settings.get("load_in_8bit") or settings.get("load_in_4bit")
    unnamed = "bitsandbytes" if is_bnb else "mlx" if config.get("quantization") else "an unnamed method"
    method = str(settings.get("quant_method", unnamed)).lower()
    if method == "intel/auto-round":  # before AutoRound 0.5
        method, settings = "auto-round", {"packing_format": settings.get("backend"), **settings}
    if method not in METHODS:
        raise UnfamiliarError(
            f"It is quantised by {method}, and Weightsmith rebuilds only {', '.join(METHODS)}."
        )
    beside = {"spinquant_config": config.get("spinquant_config")}  # where AutoRound may also put it
    for part in (settings, beside, *overrides_in(settings).values()):
        for key, known in METHODS[method].items():
            if part.get(key) and not re.fullmatch(known, str(part[key])):
                raise UnfamiliarError(
                    f"Weightsmith does not rebuild {method} with {key} {str(part[key])[:60]}."
                )
    match settings:
        case {"sparsity_config": {"format": str(format)}} if format != "dense":
            raise UnfamiliarError(f"Weightsmith does not rebuild {method} with the sparse format {format}.")
    return {**settings, "quant_method": method}


def overrides_in(settings: Settings) -> dict[str, Settings]:
    """Return the settings of single layers, each under a name or a regular expression for its start."""
    found: dict[str, Settings] = {}
    for key, lead in (("extra_config", ".*"), ("dynamic", "")):  # AutoRound searches, and GPTQModel matches
        if isinstance(table := settings.get(key), dict):
            found |= {lead + at.removeprefix("+:"): own for at, own in table.items() if isinstance(own, dict)}
    return found


def group_sizes_in(settings: Settings) -> set[int]:
    sizes = (part.get("group_size") for part in (settings, *overrides_in(settings).values()))
    return {size for size in sizes if isinstance(size, int) and size > 0}


def setting_for(layer: str, key: str, settings: Settings) -> Any:
    """Return the layer's own setting, or else the model's. Its name outranks a pattern that matches it."""
    overrides = overrides_in(settings)
    with suppress(re.error):
        matching = (own for pattern, own in overrides.items() if re.match(pattern, layer))
        own = overrides.get(f".*{layer}") or next(matching, {})
        return own.get(key, settings.get(key))
    return None


def groups_in(settings: Settings) -> Iterator[Settings]:
    """Yield compressed-tensors' settings for each set of layers."""
    groups = settings.get("config_groups")
    return (each for each in (groups.values() if isinstance(groups, dict) else ()) if isinstance(each, dict))


def packing_of(settings: Settings) -> str:
    """Return the layout that AutoRound's own format names, or else the method, which is then the layout."""
    if (method := settings.get("quant_method", "")) != "auto-round":
        return str(method)
    named = settings.get("packing_format") or "auto"
    return "auto_round:auto_gptq" if named == "auto" else str(named)


def is_from_auto_round(settings: Settings) -> bool:
    return "autoround_version" in settings or "auto-round" in map(settings.get, ("quant_method", "provider"))


def rounds_tokens_to_fp8(settings: Settings) -> bool:
    wanted = {"type": "float", "num_bits": 8, "strategy": "token", "dynamic": True}
    found = [group.get("input_activations") for group in groups_in(settings)]
    return bool(found) and all(isinstance(each, dict) and wanted.items() <= each.items() for each in found)


def rounds_activations(settings: Settings) -> bool:
    return bool(
        settings.get("activation_scheme")
        or settings.get("load_in_8bit")
        or settings.get("act_bits") in range(1, 16)
        or any(group.get("input_activations") for group in groups_in(settings))
    )
