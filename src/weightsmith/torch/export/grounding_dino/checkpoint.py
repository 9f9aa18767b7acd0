"""The authors' `.pth` checkpoints, read without running them and loaded into transformers' model."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import transformers
from torch.overrides import TorchFunctionMode

from weightsmith.core.errors import InputError
from weightsmith.core.notes import note
from weightsmith.core.units import some_of
from weightsmith.sources.source import Source
from weightsmith.torch.errors import explained
from weightsmith.torch.export.grounding_dino.names import weight_names
from weightsmith.torch.export.recipe import Tensors
from weightsmith.torch.export.weights import Loaded, load_weights
from weightsmith.torch.tensors import to_torch

# Index tables that the model rebuilds, and parts that only training uses.
_UNUSED = re.compile(
    r".*\.relative_position_index|bert\.embeddings\.position_ids|bert\.pooler\..*|label_enc\..*"
)
_BOX_HEAD_COPY = "transformer.decoder.bbox_embed."  # the decoder holds the box heads under a second name
# No shape tells these two, and every published model has the same.
_POINTS = 4
_BERT_HEAD_WIDTH = 64
_LOGIT_CLAMP = 1e-3


def load_authors_checkpoint(source: Source) -> Loaded:
    label = source.label
    weights, outside = _read(source)
    with explained(f"The weights of {label} do not make a GroundingDINO", "Check where the file came from."):
        config = _config(_Layout(label, weights))
    names = weight_names(config)
    copies = {name for name in weights if name.startswith(_BOX_HEAD_COPY) and _original(name) in names}
    unused = sorted(filter(_UNUSED.fullmatch, weights), key=lambda name: name.endswith("_index"))
    faults = {
        "lacks": [name for name in names if name not in weights],
        "has left over": sorted(weights.keys() - names.keys() - copies - set(unused)),
    }
    if found := [f"{fault} {some_of(keys)}" for fault, keys in faults.items() if keys]:
        raise InputError(f"{label} does not fit GroundingDINO's layout: it {', and '.join(found)}.")

    state = {
        new: part
        for old, several in names.items()
        for new, part in zip(several, weights[old].chunk(len(several)), strict=False)
    }
    kind = transformers.GroundingDinoForObjectDetection
    loaded = load_weights(label, kind, config, state_dict=state)
    loaded.model.forward = partial(_with_authors_logit, loaded.model.forward)
    remarks = {
        "Detection does not use these weights": unused,
        "These lie outside 'model', and were not read": outside,
        "These differ from the box heads that they should repeat, and were not used": sorted(
            name for name in copies if not torch.equal(weights[name], weights[_original(name)])
        ),
    }
    note(*(f"{remark}: {some_of(keys)}." for remark, keys in remarks.items() if keys))
    return loaded


class _AuthorsLogit(TorchFunctionMode):
    """Takes the logit of a box's coordinates as the authors do. transformers clamps them at 1e-5."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func not in (torch.special.logit, torch.logit):
            return func(*args, **(kwargs or {}))
        return torch.log(args[0].clamp(_LOGIT_CLAMP, 1) / (1 - args[0]).clamp(_LOGIT_CLAMP, 1))


def _with_authors_logit(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with _AuthorsLogit():
        return forward(*args, **kwargs)


def _original(copy: str) -> str:
    return copy.removeprefix("transformer.decoder.")


def _read(source: Source) -> tuple[Tensors, list[str]]:
    """Return the weights under their bare names, and the names of the tensors that lie outside the model."""
    checkpoint = source.model().checkpoint
    inside = {name for name in checkpoint if name.startswith("model.")} or set(checkpoint)
    bare = {
        name: name.removeprefix("model.").removeprefix("module.") for name in checkpoint if name in inside
    }
    # Any detector may have a backbone, and a Sequential numbers it.
    if not any(
        name.startswith(("transformer.encoder.fusion_layers.", "feat_map.")) for name in bare.values()
    ):
        raise InputError(
            f"{source.label} holds weights but not the model that they belong to, and is not a GroundingDINO "
            "checkpoint. Give a transformers folder, or build the model in Python and call export_onnx."
        )
    weights = {new: to_torch(old, checkpoint[old].numpy().copy()) for old, new in bare.items()}
    return weights, [name for name in checkpoint if name not in inside]


@dataclass(frozen=True)
class _Layout:
    """The sizes that a checkpoint's names and shapes tell."""

    label: str
    weights: Tensors

    def shape(self, name: str) -> torch.Size:
        if name not in self.weights:
            raise InputError(f"{self.label} does not fit GroundingDINO's layout: it lacks {name}.")
        return self.weights[name].shape

    def numbers(self, prefix: str) -> list[int]:
        """Return the numbers that follow `prefix` in any name."""
        pattern = re.compile(re.escape(prefix) + r"(\d+)\.")
        return sorted({int(match[1]) for name in self.weights if (match := pattern.match(name))})

    def count(self, prefix: str) -> int:
        return len(self.numbers(f"{prefix}."))


def _config(layout: _Layout) -> Any:
    levels, width = layout.shape("transformer.level_embed")
    encoder, decoder = "transformer.encoder.layers", "transformer.decoder.layers"
    encoder_points = layout.shape(f"{encoder}.0.self_attn.attention_weights.weight")[0]
    decoder_points = layout.shape(f"{decoder}.0.cross_attn.attention_weights.weight")[0]
    return transformers.GroundingDinoConfig(
        backbone_config=_swin_config(layout),
        text_config=_bert_config(layout),
        d_model=width,
        num_feature_levels=levels,
        num_queries=layout.shape("transformer.tgt_embed.weight")[0],
        encoder_layers=layout.count(encoder),
        decoder_layers=layout.count(decoder),
        encoder_ffn_dim=layout.shape(f"{encoder}.0.linear1.weight")[0],
        decoder_ffn_dim=layout.shape(f"{decoder}.0.linear1.weight")[0],
        encoder_attention_heads=encoder_points // (levels * _POINTS),
        decoder_attention_heads=decoder_points // (levels * _POINTS),
        decoder_bbox_embed_share=_shares_box_heads(layout),
    )


def _shares_box_heads(layout: _Layout) -> bool:
    weights = layout.weights
    first = {name: re.sub(r"\d+", "0", name, count=1) for name in weights if name.startswith("bbox_embed.")}
    return layout.count("bbox_embed") > 1 and all(
        other in weights and torch.equal(weights[name], weights[other]) for name, other in first.items()
    )


def _swin_config(layout: _Layout) -> Any:
    width, channels, patch, _ = layout.shape("backbone.0.patch_embed.proj.weight")
    stages = [f"backbone.0.layers.{stage}.blocks" for stage in range(layout.count("backbone.0.layers"))]
    # A table has a row for each offset within a window, and a column for each head.
    tables = [layout.shape(f"{stage}.0.attn.relative_position_bias_table") for stage in stages]
    return transformers.SwinConfig(  # type: ignore[call-arg]
        embed_dim=width,
        num_channels=channels,
        patch_size=patch,
        depths=[layout.count(stage) for stage in stages],
        num_heads=[heads for _, heads in tables],
        window_size=(math.isqrt(tables[0][0]) + 1) // 2,
        out_indices=[stage + 1 for stage in layout.numbers("backbone.0.norm")],
    )


def _bert_config(layout: _Layout) -> Any:
    words, width = layout.shape("bert.embeddings.word_embeddings.weight")
    return transformers.BertConfig(
        vocab_size=words,
        hidden_size=width,
        num_hidden_layers=layout.count("bert.encoder.layer"),
        num_attention_heads=max(1, width // _BERT_HEAD_WIDTH),
        intermediate_size=layout.shape("bert.encoder.layer.0.intermediate.dense.weight")[0],
        max_position_embeddings=layout.shape("bert.embeddings.position_embeddings.weight")[0],
        type_vocab_size=layout.shape("bert.embeddings.token_type_embeddings.weight")[0],
    )
