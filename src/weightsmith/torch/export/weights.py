"""Filling a transformers model with weights, and accounting for every one of them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from weightsmith.core.blob import Blob
from weightsmith.core.errors import InputError
from weightsmith.core.units import some_of
from weightsmith.torch.errors import explained, quietly
from weightsmith.torch.export.embeddings import Embedder

# GroundingDINO hands its BERT a mask of booleans, which eager attention adds to the scores as 0 and 1.
_ATTENTION = {"grounding-dino": {"": "eager", "text_config": "sdpa", "backbone_config": "eager"}}


@dataclass(frozen=True)
class Loaded:
    model: Any
    missing: frozenset[str]  # weights that the checkpoint lacks, and so are random
    left_over: list[str]  # the checkpoint's weights that the model has no place for
    embedder: Embedder | None = None
    companions: Mapping[str, Blob] = field(default_factory=dict)  # for a folder, by their paths in it


def load_weights(label: str, kind: Any, config: Any, **options: Any) -> Loaded:
    """Call `kind.from_pretrained`, in float32 and with attention written out in plain operators."""
    with quietly(), explained(f"{label} cannot be loaded", "Check that it holds a whole transformers model."):
        model, found = kind.from_pretrained(
            None,
            config=config,
            dtype=torch.float32,
            attn_implementation=_ATTENTION.get(config.model_type, "eager"),
            ignore_mismatched_sizes=True,  # to name them here
            output_loading_info=True,
            **options,
        )
    if misshapen := sorted(name for name, *_ in found["mismatched_keys"]):
        raise InputError(f"{label} has weights whose shapes do not fit the model: {some_of(misshapen)}.")
    # A frozen BatchNorm has no place for its count of batches, which is no weight.
    left_over = sorted(name for name in found["unexpected_keys"] if not name.endswith(".num_batches_tracked"))
    return Loaded(model, frozenset(found["missing_keys"]), left_over)
