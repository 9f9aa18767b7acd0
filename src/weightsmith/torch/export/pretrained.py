"""Loading the model that a folder, a Hub address or a checkpoint file holds."""

from dataclasses import replace
from typing import Any

from weightsmith.archive.reader import Archive
from weightsmith.core.checkpoint import load_all
from weightsmith.core.errors import InputError
from weightsmith.core.notes import note
from weightsmith.core.units import some_of
from weightsmith.formats.configs import CONFIG
from weightsmith.sources.pretrained import open_pretrained
from weightsmith.sources.source import Source
from weightsmith.torch.errors import quietly
from weightsmith.torch.export.grounding_dino.checkpoint import load_authors_checkpoint
from weightsmith.torch.export.grounding_dino.interface import is_grounding_dino
from weightsmith.torch.export.timm_resnets import replace_timm_resnet
from weightsmith.torch.export.weights import Loaded, load_weights
from weightsmith.torch.pretrained import builder_for
from weightsmith.torch.tensors import to_torch


def load_pretrained(source: Source, trust_remote_code: bool) -> Loaded:
    if source.entry is not None and not source.adapter and not isinstance(source.tree, Archive):
        return load_authors_checkpoint(source)
    if not source.tree.has(CONFIG) and source.entry is None:
        raise InputError(
            f"{source.label} has no {CONFIG}. Give a folder that transformers saved, a Hub name, or the file "
            "of a GroundingDINO checkpoint. For an adapter, give its base, and add --adapter."
        )
    if not (pretrained := open_pretrained(source)).has_config:
        if source.adapter:
            raise InputError(f"{source.label} has no {CONFIG} beside it. Give the base's whole folder.")
        return load_authors_checkpoint(source)
    with builder_for(pretrained, trust_remote_code) as builder:
        with quietly():
            config, kind, _ = builder.describe()
        builder.require_own_class()
        renames = replace_timm_resnet(config)
        options: dict[str, Any] = {"key_mapping": renames} if renames else {}
        state = load_all(pretrained.model.checkpoint, None, to_torch)
        loaded = load_weights(source.label, kind, config, state_dict=state, use_kernels=False, **options)
    loaded = replace(loaded, pretrained=pretrained)
    return _without_missing_parts(source.label, loaded) if loaded.missing else loaded


def _without_missing_parts(label: str, loaded: Loaded) -> Loaded:
    """Drop a head or pooler that has no weights, as encoders are often published without them."""
    model, missing = loaded.model, loaded.missing
    listed = some_of(sorted(missing))
    if is_grounding_dino(model):
        raise InputError(f"{label} lacks weights that the model needs: {listed}.")
    note(f"The checkpoint lacks these weights, which the graph does not use: {listed}.")
    prefix = f"{model.base_model_prefix}."
    shared = {id(weight) for weight in model.base_model.parameters()}
    head = {name for name, weight in model.named_parameters() if id(weight) not in shared}
    if head and head <= missing:
        model, missing = model.base_model, frozenset(name.removeprefix(prefix) for name in missing - head)
        note(f"As the head has no weights, the bare {type(model).__name__} was exported.")
    if {"pooler.dense.weight", "pooler.dense.bias"} <= missing:
        model.pooler = None
    return replace(loaded, model=model, missing=missing)
