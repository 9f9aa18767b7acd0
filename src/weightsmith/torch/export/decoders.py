"""The recipes for a model that generates: one step of its decoder, and its encoder if it has one."""

import inspect
from dataclasses import replace
from typing import Any

import torch
from transformers.modeling_outputs import BaseModelOutput

from weightsmith.core.errors import InputError
from weightsmith.sources.generators import (
    CROSS,
    DECODER_IDS,
    ENCODED,
    IDS,
    LOGITS,
    MASK,
    PAST,
    POSITIONS,
    PRESENT,
    STATES,
    STATES_MASK,
    USES_CACHE,
)
from weightsmith.torch.errors import explained, quietly
from weightsmith.torch.export.caches import CacheLayout
from weightsmith.torch.export.cross_attention import reuse_cross_attention
from weightsmith.torch.export.recipe import Axes, Recipe, Tensors
from weightsmith.torch.export.signatures import counts_positions

_BATCH, _SOURCE = "batch_size", "encoder_sequence_length"
# Of the step that is traced. Neither is 0 or 1, for which models take short cuts.
_NEW_TOKENS, _PAST_TOKENS = 3, 5


def require_generator(whole: Recipe) -> None:
    model: Any = whole.model
    if not model.can_generate():
        raise InputError(
            f"{whole.label} is a {type(model).__name__}, which does not generate text and so has no cache. "
            "Export it without --cache."
        )
    others = [name for name in whole.axes if name not in (IDS, MASK, "token_type_ids")]
    if others and DECODER_IDS not in others:
        raise InputError(
            f"{whole.label} takes {others[0]!r} in its decoder, and --cache is for decoders that read only "
            "tokens and an encoder's states. Export it without --cache."
        )


def encoder_recipe(whole: Recipe) -> Recipe | None:
    """Return the recipe for the encoder, if any, from that for the `whole` model with no cache."""
    if DECODER_IDS not in whole.axes:
        return None
    model: Any = whole.model
    axes = {name: each for name, each in whole.axes.items() if name != DECODER_IDS}
    return replace(
        whole,
        axes=axes,
        sizes={
            axis: size for axis, size in whole.sizes.items() if any(axis in each for each in axes.values())
        },
        call=lambda tensors: {ENCODED: model.get_encoder()(**tensors, return_dict=True)[0]},
        axis_names={"batch": _BATCH, "sequence": _SOURCE},
    )


def decoder_recipe(whole: Recipe) -> Recipe:
    """Return the recipe for one decoding step: any number of new tokens after any number in the cache."""
    model: Any = whole.model
    encoder = encoder_recipe(whole)
    sample = whole.sample(whole.shapes(whole.sizes), torch.Generator().manual_seed(0))
    ids = sample.pop(DECODER_IDS if encoder else IDS)[:, :_NEW_TOKENS]
    side = "decoder_" if encoder else ""
    new, past = f"{side}sequence_length", f"past_{side}sequence_length"
    ports: dict[str, tuple[torch.Tensor, Axes]] = {IDS: (ids, (_BATCH, new))}
    with (
        explained(f"{whole.label} does not run in torch with a cache", "Export it without --cache."),
        quietly(),
    ):
        if encoder:
            states = encoder.call(sample)[ENCODED]
            ports[STATES] = states, (_BATCH, _SOURCE, states.shape[2])
            ports |= {STATES_MASK: (sample[MASK], (_BATCH, _SOURCE))} if MASK in sample else {}
        result = _step(model, {name: tensor for name, (tensor, _) in ports.items()}, None)
    layout = CacheLayout.of(whole.label, result, _NEW_TOKENS, encoder is not None)
    if not encoder:
        mask = torch.ones(len(ids), _PAST_TOKENS + _NEW_TOKENS, dtype=torch.long)
        mask[-1, 0] = 0  # or the model may leave the mask out
        ports |= {MASK: (mask, (_BATCH, f"{past} + {new}"))} if MASK in sample else {}
        if counts_positions(model):
            ports[POSITIONS] = mask.cumsum(1)[:, _PAST_TOKENS:] - 1, (_BATCH, new)
    outputs: dict[str, Axes] = {LOGITS: (_BATCH, new, result[LOGITS].shape[2])}
    for name, (count, width) in layout.heads.items():
        cached = torch.zeros(len(ids), count, 0 if CROSS in name else _PAST_TOKENS, width)
        ports[PAST + name] = cached, (_BATCH, count, f"{_SOURCE}_out" if CROSS in name else past, width)
        outputs[PRESENT + name] = (_BATCH, count, _SOURCE if CROSS in name else f"{past} + {new}", width)
    if encoder:
        ports[USES_CACHE] = torch.tensor([True]), (1,)

    def call(tensors: Tensors) -> Tensors:
        cache = layout.filled(_without_placeholders(tensors) if encoder else tensors)
        return {LOGITS: _step(model, tensors, cache)[LOGITS], **layout.presents(cache)}

    return replace(
        whole,
        axes={name: axes for name, (_, axes) in ports.items()},
        example={name: tensor for name, (tensor, _) in ports.items()},
        call=call,
        output_axes=outputs,
        edit=reuse_cross_attention if encoder else None,
    )


def _step(model: Any, tensors: Tensors, cache: Any) -> Any:
    keyword = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    arguments: dict[str, Any] = {name: tensors[name] for name in (IDS, MASK, POSITIONS) if name in tensors}
    if STATES in tensors:
        arguments = {DECODER_IDS: tensors[IDS], "encoder_outputs": BaseModelOutput(tensors[STATES])}
        arguments |= {MASK: tensors[STATES_MASK]} if STATES_MASK in tensors else {}
    return model(**arguments, **({} if cache is None else {keyword: cache}), use_cache=True, return_dict=True)


def _without_placeholders(tensors: Tensors) -> Tensors:
    """Drop the dummy cache of one token that some clients pass at the first step."""
    is_read = tensors[USES_CACHE][0].long()
    own = {name: each for name, each in tensors.items() if name.startswith(PAST) and CROSS not in name}
    return tensors | {name: each[:, :, : each.shape[2] * is_read] for name, each in own.items()}
