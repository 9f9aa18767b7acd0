"""The families of models that can become GGUF."""

import re
from pkgutil import resolve_name

from weightsmith.core.errors import InputError
from weightsmith.formats.gguf.config import Config
from weightsmith.formats.gguf.family import Family

# The module and class of each, by the config's model_type.
FAMILIES = {
    "llama": "llama:Llama",
    "mistral": "mistral:Mistral",
    "mixtral": "mixtral:Mixtral",
    "qwen2": "qwen2:Qwen2",
    "qwen3": "qwen3:Qwen3",
    "gemma2": "gemma2:Gemma2",
    "gemma3": "gemma3:Gemma3",
    "gemma3_text": "gemma3:Gemma3",
    "gpt2": "gpt2:Gpt2",
}
# A model that has joined transformers often keeps its old `auto_map`, with the classes' usual names.
_PLAIN_CLASS = re.compile(rf"(?i).*\.({'|'.join(FAMILIES)})(Text|LMHead)?(Model|For\w+)")


def family_of(config: Config) -> Family:
    """Return the language model that a config describes. Raises if llama.cpp cannot run it."""
    config.require("model_type", FAMILIES)
    if config.get("quantization_config"):
        raise InputError(f"{config.label} has a quantization_config. Add --dequantize, or start from floats.")
    family: type[Family] = resolve_name(f"{__name__}.{FAMILIES[config.get('model_type')]}")
    if config.get("text_config"):
        tie = {key: value for key, value in config.fields.items() if key == "tie_word_embeddings"}
        config = config.section("text_config").over(tie)
    for auto, name in config.section("auto_map").fields.items():
        if auto.startswith("AutoModel") and not _PLAIN_CLASS.fullmatch(str(name)):
            raise InputError(
                f"{config.label}: the model is {name}, which is code of its own, and llama.cpp would run it "
                f"as a plain {family.architecture}. If that computes the same, remove auto_map from the "
                "config."
            )
    return family(config)
