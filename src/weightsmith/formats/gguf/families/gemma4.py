"""Gemma 4: its layers differ in their heads, may share keys, and may have experts or an embedding each."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from gguf import MODEL_TENSOR as T
from gguf import GGUFWriter

from weightsmith.core.dtypes import Array
from weightsmith.formats.gguf.config import Config
from weightsmith.formats.gguf.experts import Experts
from weightsmith.formats.gguf.families.gemma2 import FIXED, SLIDING
from weightsmith.formats.gguf.families.llama import Llama
from weightsmith.formats.gguf.family import FULL, layer_types
from weightsmith.formats.gguf.parts import Part, layer
from weightsmith.formats.gguf.rope import complete_rope, proportional_divisors

_PER_LAYER = "hidden_size_per_layer_input"
_MARKS = ("channel", "tool_call", "tool_response")
_OF_KEYS = ("k_proj", "v_proj", "k_norm")


@dataclass(frozen=True)
class _Layer:
    slides: bool
    shares_keys: bool  # and values, with an earlier layer
    head_size: int
    key_value_heads: int
    inner: int


class Gemma4(Llama):
    architecture = "gemma4"
    defaults = Llama.defaults | {
        "vocab_size": 262144,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "global_head_dim": 512,
        "max_position_embeddings": 131072,
        "tie_word_embeddings": True,
        "sliding_window": 512,
        _PER_LAYER: 256,
        "rope_parameters": {
            SLIDING: {"rope_theta": 1e4},
            FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
        },
    }
    fixed = FIXED | {"use_bidirectional_attention": (None, "vision"), "rope_scaling": (None,)}
    shown_tokens = ('<|"|>', *(form.format(name) for name in _MARKS for form in ("<|{}>", "<{}|>")))

    def settle(self) -> None:
        config, kinds = self.config, self._kinds()
        self._per_layer = config.count_or_zero(_PER_LAYER)
        own = self.blocks - config.count_or_zero("num_kv_shared_layers")
        if own < 2 or (own < self.blocks and kinds[own - 2 : own] != [SLIDING, FULL]):
            raise config.refusal("num_kv_shared_layers", f"the layers after a {SLIDING} and a {FULL} one")
        self.layers = [
            _Layer(
                kind == SLIDING,
                number >= own,
                each.count("head_dim", self.head_size),
                each.count("num_key_value_heads", self.key_value_heads),
                self.inner * (2 if number >= own and config.get("use_double_wide_mlp") else 1),
            )
            for number, (kind, each) in enumerate(zip(kinds, self._overrides(kinds), strict=True))
        ]
        if len(sizes := {(each.slides, each.head_size) for each in self.layers}) != len(set(kinds)):
            raise config.refusal("per_layer_config", "such that the layers of a kind have one head_dim")
        self._sliding_head, self._full_head = (dict(sizes).get(x, self.head_size) for x in (True, False))
        self.buffers = tuple(f"{n}.self_attn.{x}.weight" for n in range(own, self.blocks) for x in _OF_KEYS)

    def _kinds(self) -> list[str]:
        kinds = self.config.get("layer_types") or layer_types(SLIDING, 6, self.blocks)
        if not isinstance(kinds, list) or [each in (SLIDING, FULL) for each in kinds] != [True] * self.blocks:
            raise self.config.refusal("layer_types", f"{SLIDING} or {FULL} for each layer")
        return [*kinds[:-1], FULL]  # transformers forces the last

    def _overrides(self, kinds: list[str]) -> Iterator[Config]:
        """Yield each layer's own settings, which older configs give for all the full layers at once."""
        config, given = self.config, self.config.section("per_layer_config")
        heads = config.get("num_global_key_value_heads") if config.get("attention_k_eq_v") else None
        older = {"head_dim": config.get("global_head_dim"), "num_key_value_heads": heads}
        own = {key.lstrip("0") or "0": given.section(key).fields for key in given.fields}
        if any(each.keys() - older.keys() for each in own.values()):
            raise config.refusal("per_layer_config", f"limited to {' and '.join(older)}")
        for number, kind in enumerate(kinds):
            is_older = kind == FULL and "per_layer_config" not in config.fields
            yield replace(config, fields=older if is_older else own.get(str(number), {}))

    @cached_property
    def experts(self) -> Experts | None:
        keys = "num_experts", "moe_intermediate_size", "top_k_experts"
        return Experts.of(self.config, *keys) if self.config.get("enable_moe_block") else None

    def block(self, number: int) -> Iterator[Part]:
        own, width = self.layers[number], self.width
        yield self.norm("input_layernorm", T.ATTN_NORM)
        yield from self._attention(own)
        yield self.norm("post_attention_layernorm", T.ATTN_POST_NORM)
        yield self.norm("pre_feedforward_layernorm", T.FFN_PRE_NORM)
        yield from layer("mlp.gate_proj", T.FFN_GATE, own.inner, width)
        yield from layer("mlp.up_proj", T.FFN_UP, own.inner, width)
        yield from layer("mlp.down_proj", T.FFN_DOWN, width, own.inner)
        if experts := self.experts:
            yield self.norm("post_feedforward_layernorm_1", T.FFN_POST_NORM_1)
            yield Part("router.scale", T.FFN_GATE_INP, (width,), suffix=".scale")
            yield experts.router("router.proj")
            yield self.norm("pre_feedforward_layernorm_2", T.FFN_PRE_NORM_2)
            yield from experts.stacked_in("experts")
            yield Part("router.per_expert_scale", T.FFN_DOWN_EXP, (experts.count,), suffix=".scale")
            yield self.norm("post_feedforward_layernorm_2", T.FFN_POST_NORM_2)
        yield self.norm("post_feedforward_layernorm", T.FFN_POST_NORM)
        if self._per_layer:
            yield from layer("per_layer_input_gate", T.PER_LAYER_INP_GATE, self._per_layer, width)
            yield from layer("per_layer_projection", T.PER_LAYER_PROJ, width, self._per_layer)
            yield self.norm("post_per_layer_input_norm", T.PER_LAYER_POST_NORM)
        yield Part("layer_scalar", T.LAYER_OUT_SCALE, (1,))

    def _attention(self, own: _Layer) -> Iterator[Part]:
        queries, keys = self.heads * own.head_size, own.key_value_heads * own.head_size
        query_norm, key_norm = self.head_norms(own.head_size)
        yield from layer("self_attn.q_proj", T.ATTN_Q, queries, self.width)
        yield query_norm
        if not own.shares_keys:
            yield from layer("self_attn.k_proj", T.ATTN_K, keys, self.width)
            yield key_norm
            if own.slides or not self.config.get("attention_k_eq_v"):
                yield from layer("self_attn.v_proj", T.ATTN_V, keys, self.width)
        yield from layer("self_attn.o_proj", T.ATTN_OUT, self.width, queries)

    def outside_blocks(self) -> Iterator[Part]:
        if joined := self._per_layer * self.blocks:
            yield from layer("embed_tokens_per_layer", T.PER_LAYER_TOKEN_EMBD, self.vocabulary, joined)
            yield from layer("per_layer_model_projection", T.PER_LAYER_MODEL_PROJ, joined, self.width)
            yield self.norm("per_layer_projection_norm", T.PER_LAYER_PROJ_NORM, self._per_layer)
        yield from super().outside_blocks()

    def add_sizes(self, writer: GGUFWriter) -> None:
        writer.add_feed_forward_length(_one_or_each([each.inner for each in self.layers]))
        writer.add_head_count_kv(_one_or_each([each.key_value_heads for each in self.layers]))
        for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
            writer.add_uint32(f"{self.architecture}.{key}", self._full_head)
            writer.add_uint32(f"{self.architecture}.{key}_swa", self._sliding_head)

    def add_metadata(self, writer: GGUFWriter) -> None:
        super().add_metadata(writer)
        cap = "final_logit_softcapping"  # which is 30 if the file has none
        writer.add_final_logit_softcapping(self.config.number(cap) if self.config.get(cap) else 0.0)
        writer.add_sliding_window(self.config.count("sliding_window"))
        writer.add_sliding_window_pattern([each.slides for each in self.layers])
        writer.add_shared_kv_layers(sum(each.shares_keys for each in self.layers))
        writer.add_embedding_length_per_layer_input(self._per_layer)

    def add_rope(self, writer: GGUFWriter) -> dict[T, Array]:
        ropes = self.rope_parameters()
        local = complete_rope(ropes.section(SLIDING), self.config, "rope_theta", ("default",))
        full = complete_rope(ropes.section(FULL), self.config, "rope_theta", ("default", "proportional"))
        writer.add_rope_freq_base_swa(local.number("rope_theta"))
        writer.add_rope_freq_base(full.number("rope_theta"))
        return {T.ROPE_FREQS: proportional_divisors(full, self._full_head)}


class Gemma4Unified(Gemma4):
    defaults = Gemma4.defaults | {"max_position_embeddings": 262144, "sliding_window": 1024, _PER_LAYER: 0}


def _one_or_each(values: list[int]) -> int | list[int]:
    return values if len(set(values)) > 1 else values[0]
