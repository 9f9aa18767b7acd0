"""The recipe for a transformers model, worked out from its signature and config."""

import inspect
from collections.abc import Collection, Mapping
from functools import cache, partial
from typing import Any

import torch

from weightsmith.core.errors import InputError
from weightsmith.sources.generators import DECODER_IDS
from weightsmith.torch.export.recipe import Axes, Recipe, Tensors

_OPTIONS = {"use_cache": False, "interpolate_pos_encoding": True, "return_dict": True}
_IMAGE_SIDE = 224  # where the config gives none
_TOKENS = 16
_SAMPLES = 16_000  # a second of speech


def recipe_from_signature(label: str, model: Any) -> Recipe:
    parameters = inspect.signature(model.forward).parameters
    axes, sizes = _inputs(model, parameters)
    if model.main_input_name not in axes:
        raise InputError(
            f"{label} takes {model.main_input_name!r}, for which no example can be made. Load the model in "
            "Python, and give weightsmith.torch.export_onnx an example."
        )
    options, has_positions = forward_options(model), cache(partial(counts_positions, model))

    def call(tensors: Tensors) -> Tensors:
        result = model(**tensors, **(_positions(tensors) if has_positions() else {}), **options)
        named = result if isinstance(result, Mapping) else {"output": result}
        outputs = {name: value for name, value in named.items() if isinstance(value, torch.Tensor)}
        # A model with a head returns its hidden states too, which nobody ships.
        heads = {name: value for name, value in outputs.items() if "logits" in name or "pred" in name}
        return heads or outputs

    return Recipe(
        label=label, model=model, axes=axes, sizes=sizes, sample=partial(_samples, model), call=call
    )


def counts_positions(model: Any) -> bool:
    """Return whether the model is a decoder that numbers its tokens from zero. RoBERTa does not."""
    parameters = inspect.signature(model.forward).parameters
    axes, sizes = _inputs(model, parameters)
    if not (
        model.can_generate() and "position_ids" in parameters and set(axes) == {"input_ids", "attention_mask"}
    ):
        return False
    shapes = dict.fromkeys(axes, (1, min(4, sizes["sequence"])))
    probe = _samples(model, shapes, torch.Generator().manual_seed(0))
    probe = {name: tensor.to(next(model.parameters()).device) for name, tensor in probe.items()}
    try:
        plain, counted = (
            model(**probe, **more, **forward_options(model))[0] for more in ({}, _positions(probe))
        )
    except (IndexError, RuntimeError, TypeError, ValueError):
        return False
    return torch.allclose(plain, counted, atol=1e-4)


def forward_options(model: Any) -> dict[str, bool]:
    parameters = inspect.signature(model.forward).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return {
        name: value
        for name, value in _OPTIONS.items()
        if name in parameters or (name == "return_dict" and takes_any)
    }


def _samples(model: Any, shapes: Mapping[str, tuple[int, ...]], generator: torch.Generator) -> Tensors:
    inputs = {name: _sample(name, shape, model.config, generator) for name, shape in shapes.items()}
    return {name: t.to(model.dtype) if t.is_floating_point() else t for name, t in inputs.items()}


def _positions(tensors: Tensors) -> Tensors:
    """Return position ids as `generate` counts them, so that padding on the left moves no token."""
    mask = tensors["attention_mask"]
    return {"position_ids": torch.where(mask > 0, mask.cumsum(1), torch.ones_like(mask).cumsum(1)) - 1}


def _inputs(model: Any, parameters: Collection[str]) -> tuple[dict[str, Axes], dict[str, int]]:
    config = model.config
    axes: dict[str, Axes] = {}
    sizes = {"batch": 2}
    if "input_ids" in parameters:
        names = ["input_ids", "attention_mask"]
        if getattr(config.get_text_config(), "type_vocab_size", 0) > 1:
            names.append("token_type_ids")
        axes |= {name: ("batch", "sequence") for name in names if name in parameters}
        sizes["sequence"] = min(_TOKENS, getattr(config, "max_position_embeddings", None) or _TOKENS)
    if "pixel_values" in parameters:
        vision = getattr(config, "vision_config", None) or getattr(config, "encoder", None) or config
        side = getattr(vision, "image_size", None) or _IMAGE_SIDE
        axes["pixel_values"] = ("batch", getattr(vision, "num_channels", 3), "height", "width")
        sizes["height"], sizes["width"] = side if isinstance(side, list | tuple) else (side, side)
    if "input_values" in parameters:
        axes["input_values"] = ("batch", "samples")
        sizes["samples"] = _SAMPLES
    if "input_features" in parameters and hasattr(config, "num_mel_bins"):
        axes["input_features"] = ("batch", config.num_mel_bins, "frames")
        sizes["frames"] = 2 * config.max_source_positions  # the encoder's convolutions halve them
    # A classifier on top of an encoder and decoder makes the decoder's input for itself.
    if DECODER_IDS in parameters and (model.can_generate() or model.base_model is model):
        axes[DECODER_IDS] = ("batch", "decoder_sequence")
        sizes["decoder_sequence"] = _TOKENS // 2
    return axes, sizes


def _sample(name: str, shape: tuple[int, ...], config: Any, generator: torch.Generator) -> torch.Tensor:
    if name in ("pixel_values", "input_values", "input_features"):
        return torch.randn(shape, generator=generator)
    if name == "token_type_ids":
        return torch.randint(2, shape, generator=generator)
    # Each row is shorter than the last, so that the trace and the checks both meet padding.
    rows, length = shape
    last = (length - 1 - 2 * torch.arange(rows)).clamp(min=0)[:, None]
    places = torch.arange(length)
    if name == "attention_mask":
        return (places <= last).long()
    text = config.get_text_config(decoder=True) if name == DECODER_IDS else config.get_text_config()
    size = text.vocab_size
    margin = size // 8  # special ids lie at the ends
    ids = torch.randint(margin, size - margin, shape, generator=generator)
    for token, where in (("eos_token_id", places == last), ("pad_token_id", places > last)):
        if isinstance(value := getattr(text, token, None), int) and 0 <= value < size:
            ids = ids.masked_fill(where, value)
    return ids
