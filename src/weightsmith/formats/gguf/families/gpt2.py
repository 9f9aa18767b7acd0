"""GPT-2, with learnt positions, biases throughout, and weights that are stored as [inputs, outputs]."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, ClassVar

from gguf import MODEL_TENSOR as T
from gguf import GGUFWriter

from weightsmith.core.strided import transpose
from weightsmith.formats.gguf.family import TANH_GELU, Family
from weightsmith.formats.gguf.parts import Converted, Part, layer


class Gpt2(Family):
    architecture = "gpt2"
    defaults: ClassVar[dict[str, Any]] = {
        "n_positions": 1024,
        "layer_norm_epsilon": 1e-5,
        "tie_word_embeddings": True,
    }
    fixed: ClassVar[dict[str, Any]] = {
        "activation_function": TANH_GELU,
        "scale_attn_weights": (True,),
        "scale_attn_by_inverse_layer_idx": (False,),
        "add_cross_attention": (False,),
    }
    setting_names: ClassVar[dict[str, str]] = {
        "hidden_size": "n_embd",
        "intermediate_size": "n_inner",
        "num_hidden_layers": "n_layer",
        "num_attention_heads": "n_head",
        "max_position_embeddings": "n_positions",
    }
    embedding_name = "wte"
    blocks_name = "h"
    buffers = ("attn.bias", "attn.masked_bias")

    def block(self, number: int) -> Iterator[Part]:
        width, fused = self.width, (self.heads + 2 * self.key_value_heads) * self.head_size
        yield from layer("ln_1", T.ATTN_NORM, width, bias=True)
        yield from _conv1d("attn.c_attn", T.ATTN_QKV, width, fused)
        yield from _conv1d("attn.c_proj", T.ATTN_OUT, width, width)
        yield from layer("ln_2", T.FFN_NORM, width, bias=True)
        yield from _conv1d("mlp.c_fc", T.FFN_UP, width, self.inner)
        yield from _conv1d("mlp.c_proj", T.FFN_DOWN, self.inner, width)

    def outside_blocks(self) -> Iterator[Part]:
        yield from layer("wpe", T.POS_EMBD, self.context, self.width)
        yield from layer("ln_f", T.OUTPUT_NORM, self.width, bias=True)

    def add_metadata(self, writer: GGUFWriter) -> None:
        super().add_metadata(writer)
        writer.add_layer_norm_eps(self.config.number("layer_norm_epsilon"))


def _conv1d(module: str, target: T, inputs: int, outputs: int) -> Iterator[Part]:
    yield Part(f"{module}.weight", target, (inputs, outputs), _transposed)
    yield Part(f"{module}.bias", target, (outputs,), suffix=".bias")


def _transposed(weight: Converted) -> Converted:
    return replace(weight, tensor=transpose(weight.tensor, (1, 0)), is_transposed=True)
