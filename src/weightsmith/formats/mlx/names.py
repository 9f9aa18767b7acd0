"""mlx-lm's names for the families that are checked there, and the way back to transformers'."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from weightsmith.formats.configs import DTYPE_KEYS, text_parts
from weightsmith.formats.modules import EXPERT, Split, family_name

# The start of each one's class in transformers.
FAMILIES = {
    "llama": "Llama",
    "mistral": "Mistral",
    "ministral3": "Ministral3",
    "mixtral": "Mixtral",
    "qwen2": "Qwen2",
    "qwen3": "Qwen3",
    "qwen3_moe": "Qwen3Moe",
    "qwen3_5": "Qwen3_5",
    "qwen3_5_moe": "Qwen3_5Moe",
    "gemma3": "Gemma3",
    "gemma4": "Gemma4",
    "granite": "Granite",
    "granitemoe": "GraniteMoe",
    "granitemoehybrid": "GraniteMoeHybrid",
    "phi3": "Phi3",
}
_WITH_TEXT_TYPE = ("qwen3_5", "qwen3_5_moe", "gemma3", "gemma4")
_WRAPPER = re.compile(r"^(?:language_model\.|(model\.)language_model\.)")
_PROJECTIONS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
_STACK = re.compile(r"(.*)\.(?:switch_mlp|experts\.switch_glu)\.(\w+)")
_GRANITE_MLP = (
    Split("shared_mlp.input_linear.weight", ("mlp.gate_proj", "mlp.up_proj")),
    Split("shared_mlp.output_linear.weight", ("mlp.down_proj",)),
)


def text_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return transformers' config for the language model alone, which is all that mlx-lm runs."""
    family, own = family_name(config), text_parts(config)[0]
    if own is config and (family not in _WITH_TEXT_TYPE or str(config["model_type"]).endswith("_text")):
        return dict(config)
    shared = (*DTYPE_KEYS, "tie_word_embeddings", "bos_token_id", "eos_token_id", "pad_token_id")
    tied = {"tie_word_embeddings": True} if config.get("tie_word_embeddings") else {}
    names = {
        "model_type": family + "_text" * (family in _WITH_TEXT_TYPE),
        "architectures": [f"{FAMILIES[family]}ForCausalLM"],
    }
    return {**{key: config[key] for key in shared if key in config}, **own, **tied, **names}


def text_name(name: str) -> str:
    """Return a tensor's name in the language model alone."""
    return _WRAPPER.sub(r"\1", name)


def mlp_splits(config: Mapping[str, Any]) -> Sequence[Split]:
    return _GRANITE_MLP if family_name(config) == "granitemoehybrid" else ()


def mlx_name(module: str, family: str) -> str:
    """Return the name of a module or a tensor, or of the stack that an expert goes into."""
    name = "language_model." * family.startswith("qwen3_5") + text_name(module)
    if not (found := EXPERT.fullmatch(name)):
        return name
    stack = "experts.switch_glu" if family == "gemma4" else "switch_mlp"
    return f"{found[1]}.{stack}.{_PROJECTIONS.get(found[3], found[3])}"


def expert_name(stack: str, expert: int, family: str) -> str | None:
    """Return transformers' name for one expert of a stack, or None if the module is no such stack."""
    if not (found := _STACK.fullmatch(stack)):
        return None
    short = (
        {long: short for short, long in _PROJECTIONS.items()} if family in ("mixtral", "granitemoe") else {}
    )
    return f"{found[1]}.experts.{expert}.{short.get(found[2], found[2])}"
