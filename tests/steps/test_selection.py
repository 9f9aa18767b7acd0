from pathlib import Path

import numpy as np
import pytest

from weightsmith.core.checkpoint import Checkpoint
from weightsmith.core.errors import InputError
from weightsmith.core.patterns import Filter
from weightsmith.core.roles import role_of
from weightsmith.core.tensor import ComputedTensor, Role, Usage
from weightsmith.formats.model import FlatModel
from weightsmith.formats.table import SAFETENSORS
from weightsmith.shrink.axes import input_axes
from weightsmith.steps.selection.select import SHRINK, select_tensors
from weightsmith.storage.local import LocalTree


def tensor(*shape, dtype="float32"):
    return ComputedTensor(np.dtype(dtype), shape, lambda start, stop: np.ones(stop - start, dtype))


ROLES = {
    Role.WEIGHT: {
        "layers.0.self_attn.q_proj.weight": (64, 64),
        "blocks.0.norm1.linear.weight": (64, 64),
        "mask_decoder.mlp.weight": (64, 64),
        "opt.decoder.fc1.weight": (64, 64),
        "patch_embed.proj.weight": (8, 3, 4, 4),
        "embedder.convolution.weight": (8, 3, 7, 7),
        "score.weight": (1, 64),
        "lstm.weight_ih_l0": (64, 16),
        "dense/kernel:0": (16, 64),
        "tensor": (5000,),
        "round.3.grad": (5000,),
        "clients.7": (100_000,),
    },
    Role.EMBEDDING: {
        "model.embed_tokens.weight": (99, 8),
        "transformer.wte.weight": (99, 8),
        "token_embd.weight": (99, 8),
        "pos_embed": (1, 99, 8),
    },
    Role.BIAS: {
        "lm_head.bias": (250_000,),
        "lstm.bias_hh_l0": (64,),
        "h.0.attn.bias": (1, 1, 64, 64),
        "relative_attention_bias.weight": (32, 8),
    },
    Role.NORMALIZATION: {
        "input_layernorm.weight": (16_384,),
        "features.1.weight": (2048,),
        "features.1.running_var": (64,),
        "norm.weight": (8, 16, 16),
        "conv.weight_g": (64, 1, 1),
    },
    Role.MASK: {"fc.weight_mask": (64, 64), "causal_mask": (64, 64)},
    Role.CONSTANT: {
        "rotary_emb.inv_freq": (32,),
        "rotary_emb.cos_cached": (99, 32),
        "freqs_cis": (99, 32),
        "cls_token": (1, 1, 768),
        "mixer.A_log": (64, 16),
        "mixer.D": (5120,),
        "loss": (),
    },
    Role.OPTIMIZER: {
        "state.0.exp_avg_sq": (64, 64),
        "state.3.sum": (64, 64),
        "opt.fc.momentum_buffer": (64, 64),
        "optimizer_state_dict.flat": (100_000,),
    },
    Role.QUANTIZED: {"q_proj.weight_scale_inv": (8, 8), "q_proj.scales": (8, 64)},
}


@pytest.mark.parametrize(
    ("name", "shape", "role"), [(*item, role) for role, shapes in ROLES.items() for item in shapes.items()]
)
def test_common_names_have_their_roles(name, shape, role):
    assert role_of(name, tensor(*shape)) is role


def test_the_formats_word_outranks_the_name():
    weight = tensor(4, 4).with_usage(Usage(Role.WEIGHT, 0))
    assert (role_of("bias", weight), input_axes({"bias": weight})["bias"]) == (Role.WEIGHT, 0)


@pytest.mark.parametrize(
    ("shapes", "axes"),
    [
        ({"conv.weight": (8, 4, 3, 3), "conv/kernel": (3, 3, 4, 8), "up_exps.weight": (2, 8, 4)}, [1, 2, 2]),
        ({"attn.c_attn.weight": (4, 12), "attn.c_proj.weight": (4, 4), "lm_head.weight": (9, 4)}, [0, 0, 1]),
        ({"attn.c_attn.weight": (12, 4), "attn.c_proj.weight": (4, 4)}, [1, 1]),
    ],
)
def test_the_input_axis_follows_the_frameworks_layout(shapes, axes):
    assert list(input_axes({name: tensor(*shape) for name, shape in shapes.items()}).values()) == axes


@pytest.fixture
def checkpoint():
    tensors = {
        "embed.weight": tensor(9, 4),
        "fc.weight": tensor(4, 4),
        "fc.bias": tensor(4),
        "view.weight": tensor(4, 4),
        "int8.weight": tensor(4, 4, dtype="int8"),
        "steps": tensor(dtype="int64"),
        "head.weight": tensor(9, 4),
    }
    return Checkpoint(tensors, aliases={"head.weight": "embed.weight"})


def select_weights(checkpoint, fixed, include=None, exclude=None, also=None):
    model = FlatModel(
        format=SAFETENSORS,
        tree=LocalTree(Path(__file__).parent),
        path="",
        checkpoint=checkpoint,
        storages={},
        places={},
        fixed=fixed,
    )
    return select_tensors(model, Filter.of(include, exclude, also), SHRINK)


def test_each_distinct_tensor_is_chosen_or_has_a_reason(checkpoint):
    selection = select_weights(checkpoint, {"view.weight": "overlaps"})
    assert selection.chosen == ["embed.weight", "fc.weight"]
    assert selection.left == {
        "fc.bias": "bias",
        "view.weight": "overlaps",
        "int8.weight": "already quantised",
        "steps": "not floating point",
    }


@pytest.mark.parametrize(
    ("patterns", "chosen"),
    [
        ({"include": "fc"}, ["fc.weight"]),
        ({"include": "head"}, ["embed.weight"]),
        ({"exclude": "head"}, ["fc.weight"]),
        ({"also": ["bias", "steps", "view"]}, ["embed.weight", "fc.weight", "fc.bias"]),
        ({"include": "embed", "also": "bias"}, ["embed.weight", "fc.bias"]),
        ({"also": "bias", "exclude": "fc"}, ["embed.weight"]),
    ],
)
def test_patterns_narrow_and_widen_the_choice(checkpoint, patterns, chosen):
    assert select_weights(checkpoint, {"view.weight": "overlaps"}, **patterns).chosen == chosen


def test_a_pattern_that_matches_nothing_is_an_error(checkpoint):
    with pytest.raises(InputError, match="Did you mean 'bias'"):
        select_weights(checkpoint, {}, also="bais")
