"""A config as mlx-lm reads it. It has defaults of its own, and passes over most of transformers 5's keys."""

from typing import Any

from weightsmith.core.notes import note
from weightsmith.formats.gguf.families.gemma2 import SLIDING
from weightsmith.formats.gguf.families.gemma3 import Gemma3
from weightsmith.formats.gguf.families.gemma4 import Gemma4
from weightsmith.formats.gguf.families.llama import Llama
from weightsmith.formats.gguf.families.mistral import Mistral
from weightsmith.formats.gguf.families.qwen3_5 import Qwen35
from weightsmith.formats.gguf.family import FULL
from weightsmith.formats.gguf.rope import trained_length_of

_UNSCALED = ("mixtral", "qwen3_moe", "qwen3_5", "qwen3_5_moe", "granitemoehybrid")  # their rope
_SQUARE = ("mixtral", "granite", "granitemoe", "granitemoehybrid")  # their attention


def mlx_config(family: Llama, name: str, is_tied: bool) -> dict[str, Any]:
    """Return every setting that mlx-lm reads. Raises if it would run the model wrongly."""
    if name in _SQUARE:
        family.require_square_attention()
    config = {
        **{
            key: value
            for key, value in family.config.fields.items()
            if key not in ("rope_scaling", "rope_traditional")
        },
        "max_position_embeddings": _context(family),
        "num_key_value_heads": family.key_value_heads,
        "head_dim": family.head_size,
        "attention_bias": bool(family.config.get("attention_bias")),
        "tie_word_embeddings": is_tied,
    }
    if family.experts and name.startswith("qwen"):  # transformers saves it under another name
        config["num_experts"] = config["num_local_experts"] = family.experts.count
    if isinstance(family, Gemma4):
        return config | _of_gemma4(family)
    rope = _rope(family, name)
    config.pop("rope_parameters", None)
    if isinstance(family, Qwen35):
        own = {"model_type": name, "full_attention_interval": family.attention_period}
        return config | own | {"rope_parameters": rope}
    if name == "ministral3":
        return config | {"rope_parameters": {"llama_4_scaling_beta": 0} | rope}
    config |= {key: rope.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    config |= {} if rope["rope_type"] == "default" else {"rope_scaling": rope | {"type": rope["rope_type"]}}
    if isinstance(family, Gemma3):
        period = family.period(SLIDING, "sliding_window_pattern", family.window_period)
        family.config.require("final_logit_softcapping", [None])
        return config | {"sliding_window_pattern": period, "rope_local_base_freq": family.local_rope_base()}
    return config | (_of_granite(family, name) if name.startswith("granite") else {})


def _context(family: Llama) -> int:
    """Return at most one window, since mlx-lm slides only Gemma's."""
    window = family.window() if isinstance(family, Mistral) else family.context
    if window < family.context:
        note(
            f"mlx-lm ignores this model's sliding_window, so its outputs are the same only up to {window:,}."
        )
    return min(window, family.context)


def _rope(family: Llama, name: str) -> dict[str, Any]:
    rope = family.rope()
    if name in _UNSCALED:
        rope.require("rope_type", ["default"])
    rope.require("attention_factor", [None])
    rope.require("truncate", [None, True])
    fields = {key: value for key, value in rope.fields.items() if value is not None}
    if rope.get("rope_type") in ("yarn", "llama3"):
        trained = trained_length_of(family, rope)
        fields = {"factor": family.context / trained} | fields | {"original_max_position_embeddings": trained}
    elif rope.get("rope_type") in ("longrope", "su"):
        note("mlx-lm takes the rope of long texts even for a short one, where transformers takes another.")
    return fields


def _of_granite(family: Llama, name: str) -> dict[str, Any]:
    factors = "attention_multiplier", "embedding_multiplier", "residual_multiplier", "logits_scaling"
    own: dict[str, Any] = {key: family.config.number(key, 1) for key in factors}
    own["mlp_bias"] = bool(family.config.get("mlp_bias"))
    if name == "granitemoehybrid":
        family.config.require("num_local_experts", [0])
        family.config.require("layer_types", [[kind] * family.blocks for kind in ("attention", FULL)])
        rotates = family.config.get("position_embedding_type") == "rope"
        own |= {"intermediate_size": family.inner, "layer_types": ["attention"] * family.blocks}
        own["position_embedding_type"] = "rope" if rotates else "nope"
    return own


def _of_gemma4(family: Gemma4) -> dict[str, Any]:
    last, config = family.layers[-1], family.config
    for layer in family.layers:
        heads = last.key_value_heads if config.get("attention_k_eq_v") else family.key_value_heads
        usual = (family.head_size, family.key_value_heads) if layer.slides else (last.head_size, heads)
        if (layer.head_size, layer.key_value_heads) != usual:
            raise config.refusal("per_layer_config", "the same for all the layers of a kind")
    return {
        "layer_types": [SLIDING if each.slides else FULL for each in family.layers],
        "global_head_dim": last.head_size,
        "num_global_key_value_heads": last.key_value_heads,
        "num_kv_shared_layers": sum(each.shares_keys for each in family.layers),
        "use_double_wide_mlp": bool(config.get("use_double_wide_mlp")),
        "final_logit_softcapping": config.get("final_logit_softcapping"),
    }
