"""Rotary position embeddings and their scaling, from the config of transformers 4 or 5."""

import math

import numpy as np
from gguf import MODEL_TENSOR, GGUFWriter, RopeScalingType

from weightsmith.core.dtypes import Array
from weightsmith.core.notes import note
from weightsmith.formats.gguf.config import Config
from weightsmith.formats.gguf.family import Family

_TRAINED_LENGTH, _SHARE = "original_max_position_embeddings", "partial_rotary_factor"


def rope_of(config: Config, new: Config, types: tuple[str, ...], rotates_part: bool) -> Config:
    """Return the rope that the `new` section gives, or else the old."""
    old = config.section("rope_scaling")
    if any(isinstance(value, dict) for value in new.fields.values()):
        raise config.refusal("rope_parameters", "the same for all layers")
    if old.fields and new.fields and old != new:  # versions of transformers disagree on which counts
        raise config.refusal("rope_scaling", "moved into rope_parameters, which the config has too")
    return complete_rope(new if new.fields else old, config, "rope_theta", types, rotates_part)


def trained_length_of(family: Family, rope: Config) -> int:
    return family.config.count(_TRAINED_LENGTH, rope.count(_TRAINED_LENGTH, family.context))


def add_rope(writer: GGUFWriter, family: Family, rope: Config) -> dict[MODEL_TENSOR, Array]:
    """Write the rope, and return any tensor of its scaling."""
    rotated = int(family.head_size * rope.number(_SHARE, 1))
    if rotated % 2 or not 0 < rotated <= family.head_size:
        raise family.config.refusal("head_dim", "such that an even part of it is rotated")

    writer.add_rope_dimension_count(rotated)
    writer.add_rope_freq_base(rope.number("rope_theta"))
    trained_length = trained_length_of(family, rope)
    match rope.get("rope_type"):
        case "dynamic":
            note(
                f"llama.cpp has no dynamic rope scaling, which starts past {family.context:,} tokens. "
                "Up to there the outputs are the same."
            )
        case "linear":
            writer.add_rope_scaling_type(RopeScalingType.LINEAR)
            writer.add_rope_scaling_factor(rope.number("factor"))
        case "yarn":
            _add_yarn(writer, rope, rope.number("factor", family.context / trained_length), trained_length)
        case "longrope" | "su":
            return _add_longrope(writer, rope, family.context / trained_length, trained_length, rotated)
        case "llama3":
            return {MODEL_TENSOR.ROPE_FREQS: _llama3_divisors(rope, family.head_size, trained_length)}
    return {}


def complete_rope(
    rope: Config, config: Config, base_key: str, types: tuple[str, ...], rotates_part: bool = False
) -> Config:
    """Return a rope's section, checked, with what older configs keep outside it or under another name."""
    rope = rope.over(
        {
            "rope_type": rope.get("type") or "default",
            "rope_theta": config.get(base_key),
            _SHARE: config.get(_SHARE),
        }
    )
    rope.require("rope_type", types)
    if not rotates_part and rope.get("rope_type") != "proportional":
        rope.require(_SHARE, [1, None])
    return rope


def proportional_divisors(rope: Config, head_size: int) -> Array:
    """Return a divisor for each frequency, so large for those past a share of them that they stand still."""
    turning = np.arange(head_size // 2) < rope.number(_SHARE, 1) * head_size // 2
    factor = rope.number("factor", 1) if rope.get("rope_type") == "proportional" else 1
    return np.where(turning, factor, 1e30).astype(np.float32)


def _add_longrope(
    writer: GGUFWriter, rope: Config, stretch: float, trained_length: int, rotated: int
) -> dict[MODEL_TENSOR, Array]:
    gain = math.sqrt(1 + math.log(max(rope.number("factor", stretch), 1), max(trained_length, 2)))
    writer.add_rope_scaling_orig_ctx_len(trained_length)
    writer.add_rope_scaling_attn_factors(rope.number("attention_factor", gain))
    note(
        f"With a context over {trained_length:,} tokens, llama.cpp takes the rope of long texts even for a "
        f"short one. For the model's own outputs on those, run it with -c {trained_length}."
    )
    targets = {MODEL_TENSOR.ROPE_FACTORS_LONG: "long_factor", MODEL_TENSOR.ROPE_FACTORS_SHORT: "short_factor"}
    return {target: np.array(rope.numbers(key, rotated // 2), np.float32) for target, key in targets.items()}


def _add_yarn(writer: GGUFWriter, rope: Config, factor: float, trained_length: int) -> None:
    # llama.cpp takes these from its command line, and never from the file.
    rope.require("beta_fast", [32, None])
    rope.require("beta_slow", [1, None])
    rope.over({"truncate": True}).require("truncate", [True])
    if factor < 1:
        raise rope.refusal("factor", "at least 1")
    writer.add_rope_scaling_type(RopeScalingType.YARN)
    writer.add_rope_scaling_factor(factor)
    writer.add_rope_scaling_orig_ctx_len(trained_length)

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(factor)

    wanted = gain(1)
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        wanted = gain(rope.number("mscale")) / gain(rope.number("mscale_all_dim"))
    further = rope.number("attention_factor", wanted) / gain(1)  # llama.cpp applies gain(1) itself
    if further != 1:
        writer.add_rope_scaling_attn_factors(further)


def _llama3_divisors(rope: Config, head_size: int, trained_length: int) -> Array:
    """Return a divisor for each frequency: 1 for high ones, the factor for low ones, and a blend between."""
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    if high < low:
        raise rope.refusal("high_freq_factor", "at least low_freq_factor")
    frequencies = rope.number("rope_theta") ** -(np.arange(0, head_size, 2) / head_size)
    kept = np.interp(trained_length * frequencies / (2 * math.pi), [low, high], [0, 1])
    divisors: Array = 1 / (kept + (1 - kept) / rope.number("factor"))
    return divisors.astype(np.float32)
