"""The authors' name for each weight of GroundingDINO, and the name that transformers saves it under."""

from typing import Any, TypeAlias

# One of the authors' weights is one of transformers', or three stacked: the query, key and value.
Names: TypeAlias = dict[str, tuple[str, ...]]

_PROJECTIONS = ("query", "key", "value")
_DEFORMABLE = ("sampling_offsets", "attention_weights", "value_proj", "output_proj")


def weight_names(config: Any) -> Names:
    names: Names = {
        "transformer.level_embed": ("model.level_embed",),
        "transformer.tgt_embed.weight": ("model.query_position_embeddings.weight",),
    }
    parts = {
        "feat_map": "model.text_projection",
        "transformer.enc_output": "model.enc_output",
        "transformer.enc_output_norm": "model.enc_output_norm",
        "transformer.decoder.norm": "model.decoder.layer_norm",
    }
    for level in range(config.num_feature_levels):
        parts |= {f"input_proj.{level}.{n}": f"model.input_proj_vision.{level}.{n}" for n in range(2)}
    names |= _layers(parts)
    names |= _perceptron("transformer.decoder.ref_point_head", "model.decoder.reference_points_head", 2)
    names |= _perceptron("transformer.enc_out_bbox_embed", "model.encoder_output_bbox_embed", 3)
    names |= _within("backbone.0", "model.backbone.conv_encoder.model", _swin(config.backbone_config))
    names |= _within("bert", "model.text_backbone", _bert(config.text_config))
    for index in range(config.encoder_layers):
        for theirs, ours, layer in (
            ("layers", "deformable_layer", _image_layer()),
            ("text_layers", "text_enhancer_layer", _text_layer()),
            ("fusion_layers", "fusion_layer", _fusion_layer()),
        ):
            names |= _within(
                f"transformer.encoder.{theirs}.{index}", f"model.encoder.layers.{index}.{ours}", layer
            )
    for index in range(config.decoder_layers):
        names |= _within(f"transformer.decoder.layers.{index}", f"model.decoder.layers.{index}", _decoder())
        names |= _perceptron(f"bbox_embed.{index}", f"bbox_embed.{index}", 3)
    return names


def _within(theirs: str, ours: str, names: Names) -> Names:
    return {f"{theirs}.{old}": tuple(f"{ours}.{name}" for name in new) for old, new in names.items()}


def _layers(parts: dict[str, str]) -> Names:
    """Expand the names of layers into those of their weights and biases."""
    return {f"{old}.{leaf}": (f"{new}.{leaf}",) for old, new in parts.items() for leaf in ("weight", "bias")}


def _stacked(theirs: str, ours: str) -> Names:
    return {theirs + leaf: tuple(f"{ours}.{p}.{leaf}" for p in _PROJECTIONS) for leaf in ("weight", "bias")}


def _perceptron(theirs: str, ours: str, depth: int) -> Names:
    return _layers({f"{theirs}.layers.{index}": f"{ours}.layers.{index}" for index in range(depth)})


def _attention(theirs: str, ours: str) -> Names:
    return _stacked(f"{theirs}.in_proj_", ours) | _layers({f"{theirs}.out_proj": f"{ours}.out_proj"})


def _deformable(theirs: str, ours: str) -> Names:
    return _layers({f"{theirs}.{part}": f"{ours}.{part}" for part in _DEFORMABLE})


def _feed_forward(**norms: str) -> Names:
    return _layers({"linear1": "fc1", "linear2": "fc2", **norms})


def _image_layer() -> Names:
    rest = _feed_forward(norm1="self_attn_layer_norm", norm2="final_layer_norm")
    return _deformable("self_attn", "self_attn") | rest


def _text_layer() -> Names:
    rest = _feed_forward(norm1="layer_norm_before", norm2="layer_norm_after")
    return _attention("self_attn", "self_attn") | rest


def _fusion_layer() -> Names:
    names: Names = {}
    for letter, word in (("v", "vision"), ("l", "text")):
        parts = ("layer_norm_{}", "attn.{}_proj", "attn.values_{}_proj", "attn.out_{}_proj")
        names |= _layers({part.format(letter): part.format(word) for part in parts})
        names[f"gamma_{letter}"] = (f"{word}_param",)
    return names


def _decoder() -> Names:
    return (
        _attention("self_attn", "self_attn")
        | _attention("ca_text", "encoder_attn_text")
        | _deformable("cross_attn", "encoder_attn")
        | _feed_forward(
            norm1="encoder_attn_layer_norm",
            catext_norm="encoder_attn_text_layer_norm",
            norm2="self_attn_layer_norm",
            norm3="final_layer_norm",
        )
    )


def _swin(config: Any) -> Names:
    block = _stacked("attn.qkv.", "attention.self") | _layers(
        {
            "norm1": "layernorm_before",
            "attn.proj": "attention.output.dense",
            "norm2": "layernorm_after",
            "mlp.fc1": "intermediate.dense",
            "mlp.fc2": "output.dense",
        }
    )
    block["attn.relative_position_bias_table"] = ("attention.self.relative_position_bias_table",)
    names = _layers(
        {"patch_embed.proj": "embeddings.patch_embeddings.projection", "patch_embed.norm": "embeddings.norm"}
    )
    for stage, depth in enumerate(config.depths):
        for index in range(depth):
            place = f"layers.{stage}.blocks.{index}"
            names |= _within(place, f"encoder.{place}", block)
        if stage + 1 < len(config.depths):
            for leaf in ("reduction.weight", "norm.weight", "norm.bias"):
                names[f"layers.{stage}.downsample.{leaf}"] = (f"encoder.layers.{stage}.downsample.{leaf}",)
    return names | _layers({f"norm{n - 1}": f"hidden_states_norms.stage{n}" for n in config.out_indices})


def _bert(config: Any) -> Names:
    """Map BERT's names to themselves, since the authors use transformers' BERT."""
    parts = [f"attention.self.{projection}" for projection in _PROJECTIONS] + ["intermediate.dense"]
    parts += [
        f"{place}.{leaf}" for place in ("attention.output", "output") for leaf in ("dense", "LayerNorm")
    ]
    layers = [f"encoder.layer.{index}.{part}" for index in range(config.num_hidden_layers) for part in parts]
    tables = [f"embeddings.{kind}_embeddings.weight" for kind in ("word", "position", "token_type")]
    return _layers({name: name for name in ["embeddings.LayerNorm", *layers]}) | {n: (n,) for n in tables}
