"""A model's config as GGUF metadata. What llama.cpp would compute otherwise than transformers is refused."""

import re
from dataclasses import dataclass

from gguf import GGUFWriter

from weightsmith.core.errors import InputError
from weightsmith.core.limits import MAX_TENSORS, check_limit
from weightsmith.formats.gguf.config import Config
from weightsmith.formats.gguf.families import FAMILIES, Family

_WINDOWED, _FULL = "sliding_attention", "full_attention"
_PLAIN_CLASS = re.compile(rf"(?i).*\.({'|'.join(FAMILIES)})(Text|LMHead)?(Model|For\w+)")


@dataclass(frozen=True)
class Sizes:
    vocabulary: int
    context: int
    blocks: int
    width: int
    inner: int  # of the feed-forward layers
    heads: int
    key_value_heads: int
    head_size: int
    experts: int

    @property
    def queries(self) -> int:
        return self.heads * self.head_size

    @property
    def keys(self) -> int:
        return self.key_value_heads * self.head_size

    @property
    def queries_keys_values(self) -> int:
        return self.queries + 2 * self.keys


def sizes_of(family: Family, config: Config) -> Sizes:
    def count(key: str, default: int | None = None) -> int:
        return config.count(family.setting_names.get(key, key), default)

    width, heads = count("hidden_size"), count("num_attention_heads")
    sizes = Sizes(
        vocabulary=count("vocab_size"),
        context=count("max_position_embeddings"),
        blocks=count("num_hidden_layers"),
        width=width,
        inner=count("intermediate_size", 4 * width),
        heads=heads,
        key_value_heads=count("num_key_value_heads", heads),
        head_size=count("head_dim", width // heads),
        experts=count("num_local_experts") if "num_local_experts" in family.defaults else 0,
    )
    check_limit(sizes.blocks * max(1, sizes.experts), MAX_TENSORS, "count of layers", config.label)
    if family.architecture == "qwen2" and sizes.queries != width:
        raise config.refusal("head_dim", "hidden_size over num_attention_heads")
    if family.rope_types and sizes.head_size % 2:
        raise config.refusal("head_dim", "even")
    return sizes


def add_settings(writer: GGUFWriter, family: Family, config: Config, sizes: Sizes, notes: list[str]) -> None:
    writer.add_vocab_size(sizes.vocabulary)
    writer.add_context_length(_context_length(family, config, sizes, notes))
    writer.add_block_count(sizes.blocks)
    writer.add_embedding_length(sizes.width)
    writer.add_feed_forward_length(sizes.inner)
    writer.add_head_count(sizes.heads)
    writer.add_head_count_kv(sizes.key_value_heads)
    writer.add_key_length(sizes.head_size)
    writer.add_value_length(sizes.head_size)
    if "rms_norm_eps" in family.defaults:
        writer.add_layer_norm_rms_eps(config.number("rms_norm_eps"))
    else:
        writer.add_layer_norm_eps(config.number("layer_norm_epsilon"))
    if sizes.experts:
        config.require("num_experts_per_tok", range(1, sizes.experts + 1))
        writer.add_expert_count(sizes.experts)
        writer.add_expert_used_count(config.count("num_experts_per_tok"))
    if family.window_period:
        _add_windows(writer, family, config, sizes.blocks, notes)
        _add_gemma_scales(writer, family, config, sizes)
    _require_plain_class(family, config)


def _require_plain_class(family: Family, config: Config) -> None:
    """A model that has joined transformers often keeps its old `auto_map`, with the classes' usual names."""
    brought = [
        name for auto, name in config.section("auto_map").fields.items() if auto.startswith("AutoModel")
    ]
    if own := [str(name) for name in brought if not _PLAIN_CLASS.fullmatch(str(name))]:
        raise InputError(
            f"{config.label}: the model is {own[0]}, which is code of its own, and llama.cpp would run it "
            f"as a plain {family.architecture}. If that computes the same, remove auto_map from the config."
        )


def _context_length(family: Family, config: Config, sizes: Sizes, notes: list[str]) -> int:
    """llama.cpp has no sliding window for Mistral and Qwen. Within one window, that makes no difference."""
    is_off = "use_sliding_window" in family.defaults and not config.get("use_sliding_window")
    if is_off or family.window_period or "sliding_window" not in family.defaults:
        return sizes.context
    window = config.count("sliding_window", sizes.context)
    if window < sizes.context:
        notes.append(
            f"llama.cpp ignores this model's sliding_window, so the file's context is {window:,} tokens "
            f"and not {sizes.context:,}. Up to there the outputs are the same."
        )
    return min(window, sizes.context)


def _add_windows(writer: GGUFWriter, family: Family, config: Config, blocks: int, notes: list[str]) -> None:
    """llama.cpp takes the layers as equal runs, each of which ends with one that attends to everything."""
    period = config.count("sliding_window_pattern", family.window_period)
    if (kinds := config.get("layer_types")) is not None:
        period = next((n for n in range(1, blocks + 2) if kinds == _layer_types(n, blocks)), 0)
        if not period:
            raise config.refusal("layer_types", f"equal runs of {_WINDOWED}, each followed by one {_FULL}")
    if not 1 < period <= blocks:
        raise InputError(
            f"{config.label}: llama.cpp needs both {_WINDOWED} and {_FULL} layers in a Gemma model."
        )
    writer.add_sliding_window(config.count("sliding_window"))
    if period != family.window_period:
        writer.add_sliding_window_pattern(period)
        notes.append(
            f"One layer in {period} has full attention. Older builds of llama.cpp do not read that, "
            f"and take it to be one in {family.window_period}."
        )


def _layer_types(period: int, blocks: int) -> list[str]:
    return [_WINDOWED if (block + 1) % period else _FULL for block in range(blocks)]


def _add_gemma_scales(writer: GGUFWriter, family: Family, config: Config, sizes: Sizes) -> None:
    is_27b = sizes.blocks == family.depth_of_27b
    config.require("query_pre_attn_scalar", [sizes.width // sizes.heads if is_27b else sizes.head_size])
    # Where the family has a cap by default, llama.cpp always applies one.
    for key, add in (
        ("attn_logit_softcapping", writer.add_attn_logit_softcapping),
        ("final_logit_softcapping", writer.add_final_logit_softcapping),
    ):
        if family.defaults[key] or config.get(key):
            add(config.number(key))
