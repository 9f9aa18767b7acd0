"""Qwen3.5 and later: most layers are gated delta nets, and one more block may predict a further token."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
from gguf import MODEL_TENSOR as T
from gguf import GGUFWriter

from weightsmith.core.dtypes import Array
from weightsmith.formats.gguf.families.llama import Llama
from weightsmith.formats.gguf.parts import (
    Converted,
    Part,
    layer,
    mapped,
    permute_columns,
    permute_rows,
    plus_one,
    squeezed,
)

_LINEAR = "linear_attention"


class Qwen35(Llama):
    architecture = "qwen35"
    defaults = Llama.defaults | {
        "max_position_embeddings": 32768,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "partial_rotary_factor": 0.25,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
    }
    fixed = Llama.fixed | {"attention_bias": (False,)}
    rope_types = ("default", "linear", "yarn")
    rotates_part = True
    norm_change = staticmethod(plus_one)

    @cached_property
    def attention_period(self) -> int:
        return self.period(_LINEAR, "full_attention_interval", 4)

    def block(self, number: int) -> Iterator[Part]:
        if (number + 1) % self.attention_period:
            return self._block(part.within("linear_attn.") for part in self._delta_net())
        return self._block(self._gated_attention())

    def predictor(self) -> Iterator[Part]:
        """transformers drops this block as it saves, and keeps its settings, so only the tensors tell."""
        for prefix in (each for each in ("mtp.", "model.mtp.") if f"{each}fc.weight" in self.names):
            for part in self._block(self._gated_attention()):
                yield part.within(f"{prefix}layers.0.")
            yield from layer(f"{prefix}fc", T.NEXTN_EH_PROJ, self.width, 2 * self.width)
            yield self.norm(f"{prefix}pre_fc_norm_embedding", T.NEXTN_ENORM)
            yield self.norm(f"{prefix}pre_fc_norm_hidden", T.NEXTN_HNORM)
            yield self.norm(f"{prefix}norm", T.NEXTN_SHARED_HEAD_NORM)

    def _block(self, mixer: Iterator[Part]) -> Iterator[Part]:
        yield self.norm("input_layernorm", T.ATTN_NORM)
        yield from mixer
        yield self.norm("post_attention_layernorm", T.ATTN_POST_NORM)
        yield from self.mlp()

    def _gated_attention(self) -> Iterator[Part]:
        queries, *others = self.attention()
        yield replace(queries, shape=(2 * queries.shape[0], self.width))  # it makes the output's gate too
        yield from others
        yield from self.head_norms(self.head_size)

    def _delta_net(self) -> Iterator[Part]:
        """transformers has the value heads of one key head side by side, and llama.cpp has them in turns."""
        keys, values, size, kernel = self._delta_sizes
        heads = np.arange(values).reshape(keys, -1).T.reshape(-1)
        channels = np.arange(values * size).reshape(values, size)[heads].reshape(-1)
        mixed = np.concatenate([np.arange(2 * keys * size), 2 * keys * size + channels])

        def part(source: str, target: T, order: Array, *shape: int) -> Part:
            return Part(source, target, (len(order), *shape), partial(permute_rows, rows=order))

        def decay(logs: Converted) -> Converted:
            return mapped(permute_rows(logs, heads), lambda each: -np.exp(each))

        yield part("in_proj_qkv.weight", T.ATTN_QKV, mixed, self.width)
        yield part("in_proj_z.weight", T.ATTN_GATE, channels, self.width)
        yield part("in_proj_b.weight", T.SSM_BETA, heads, self.width)
        yield part("in_proj_a.weight", T.SSM_ALPHA, heads, self.width)
        yield replace(part("dt_bias", T.SSM_DT, heads), suffix=".bias")
        yield Part("A_log", T.SSM_A, (values,), decay, suffix="")
        shape = len(mixed), 1, kernel
        yield Part("conv1d.weight", T.SSM_CONV1D, shape, lambda x: permute_rows(squeezed(x), mixed))
        yield from layer("norm", T.SSM_NORM, size)
        reorder = partial(permute_columns, columns=channels)
        yield from layer("out_proj", T.SSM_OUT, self.width, len(channels), transform=reorder)

    @cached_property
    def _delta_sizes(self) -> tuple[int, int, int, int]:
        """The key heads, the value heads, the size of each, and the convolution's length."""
        names = "num_key_heads", "num_value_heads", "key_head_dim", "conv_kernel_dim"
        keys, values, size, kernel = (self.config.count(f"linear_{name}") for name in names)
        self.config.require("linear_value_head_dim", [size])
        if values % keys or values * size > 1 << 24:
            raise self.config.refusal("linear_num_value_heads", "a small multiple of linear_num_key_heads")
        return keys, values, size, kernel

    def add_metadata(self, writer: GGUFWriter) -> None:
        super().add_metadata(writer)
        keys, values, size, kernel = self._delta_sizes
        writer.add_ssm_conv_kernel(kernel)
        writer.add_ssm_state_size(size)
        writer.add_ssm_group_count(keys)
        writer.add_ssm_time_step_rank(values)
        writer.add_ssm_inner_size(values * size)
        writer.add_full_attention_interval(self.attention_period)
        writer.add_rope_dimension_sections([*self._rope_sections(), 0])

    def _rope_sections(self) -> list[int]:
        """Time, height and width take the frequencies in turns. llama.cpp would not turn any left over."""
        rope = self.rope_parameters().over(self.config.section("rope_scaling").fields)
        match sections := rope.get("mrope_section") or [11, 11, 10]:
            case [int(time), int(height), int(width)] if 0 < width <= height <= time <= width + 1 < 1 << 16:
                return list(sections)
        raise rope.refusal("mrope_section", "three counts that fall by one at most, such as [11, 11, 10]")
