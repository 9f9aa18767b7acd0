"""The families of models that can become GGUF."""

import re
from collections.abc import Container
from dataclasses import replace
from pkgutil import resolve_name

from weightsmith.core.errors import InputError
from weightsmith.formats.gguf.config import Config
from weightsmith.formats.gguf.family import THROUGH_LLAMA_CPP, Family

# The module and class of each, by the config's model_type.
FAMILIES = {
    "llama": "llama:Llama",
    **dict.fromkeys(("mistral3", "mistral"), "mistral:Mistral"),
    "ministral3": "ministral3:Ministral3",
    "mixtral": "mixtral:Mixtral",
    "qwen2": "qwen2:Qwen2",
    "qwen3": "qwen3:Qwen3",
    "qwen3_moe": "qwen3_moe:Qwen3Moe",
    **dict.fromkeys(("qwen3_5", "qwen3_5_text"), "qwen3_5:Qwen35"),
    **dict.fromkeys(("qwen3_5_moe", "qwen3_5_moe_text"), "qwen3_5_moe:Qwen35Moe"),
    "gemma2": "gemma2:Gemma2",
    **dict.fromkeys(("gemma3", "gemma3_text"), "gemma3:Gemma3"),
    **dict.fromkeys(("gemma4", "gemma4_text"), "gemma4:Gemma4"),
    **dict.fromkeys(("gemma4_unified", "gemma4_unified_text"), "gemma4:Gemma4Unified"),
    "granite": "granite:Granite",
    **dict.fromkeys(("granitemoeshared", "granitemoe"), "granite_moe:GraniteMoe"),
    "granitemoehybrid": "granite_moe:GraniteMoeHybrid",
    "phi3": "phi3:Phi3",
    "gpt2": "gpt2:Gpt2",
}
# A model that has joined transformers often keeps its old `auto_map`, with the classes' usual names.
_PLAIN_CLASS = re.compile(rf"(?i).*\.({'|'.join(FAMILIES).replace('_', '_?')})(Text|LMHead)?(Model|For\w+)")


def family_of(config: Config, names: Container[str]) -> Family:
    """Return the language model that a config describes. Raises if llama.cpp cannot run it."""
    family = _class_of(config)
    if config.get("quantization_config"):
        raise InputError(f"{config.label} has a quantization_config. Add --dequantize, or start from floats.")
    if config.get("text_config"):
        tie = {"tie_word_embeddings": True} if config.get("tie_word_embeddings") else {}
        inner = config.section("text_config").over({"model_type": config.get("model_type")})
        family, config = _class_of(inner), replace(inner, fields={**inner.fields, **tie})
    for auto, name in config.section("auto_map").fields.items():
        if auto.startswith("AutoModel") and not _PLAIN_CLASS.fullmatch(str(name)):
            raise InputError(
                f"{config.label}: the model is {name}, which is code of its own, and in {config.goal} it "
                f"would run as a plain {family.architecture}. If that computes the same, remove auto_map "
                "from the config."
            )
    return family(config, names)


def _class_of(config: Config) -> type[Family]:
    if (name := str(config.get("model_type"))) not in FAMILIES:
        known = ", ".join(each for each in FAMILIES if not each.endswith("_text"))
        raise InputError(f"{config.refusal('model_type', f'one of {known}')} {THROUGH_LLAMA_CPP}")
    family: type[Family] = resolve_name(f"{__name__}.{FAMILIES[name]}")
    return family
