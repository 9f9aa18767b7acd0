"""Loading the model that a folder, a Hub address or a checkpoint file holds."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from weightsmith.archive.reader import Archive
from weightsmith.core.blob import Blob
from weightsmith.core.checkpoint import load_all
from weightsmith.core.errors import InputError
from weightsmith.core.notes import note
from weightsmith.core.units import some_of
from weightsmith.formats.configs import CONFIG, PREPROCESSOR, ModelFiles
from weightsmith.formats.timm_configs import TimmConfig
from weightsmith.sources.pretrained import Pretrained, open_pretrained
from weightsmith.sources.source import Source
from weightsmith.torch.errors import quietly
from weightsmith.torch.export.client_files import json_file, module_files, tokenizer_files
from weightsmith.torch.export.embeddings import Embedder, embedder_in
from weightsmith.torch.export.grounding_dino.checkpoint import load_authors_checkpoint
from weightsmith.torch.export.grounding_dino.interface import is_grounding_dino
from weightsmith.torch.export.timm_models import replace_timm_resnet, timm_model
from weightsmith.torch.export.weights import Loaded, load_weights
from weightsmith.torch.pretrained import builder_for
from weightsmith.torch.tensors import to_torch

_HEAD = re.compile(r"(\w*(classif|regress)\w*|scores?|qa_outputs|fc\d*|(\w+_)?heads?)\.")
# The heads that only training uses, which published checkpoints often keep.
_PRETRAINING = re.compile(
    r"(cls|(\w+_)?(m?lm|mim|itm|v)_head|(\w+_)?predictions|sop_classifier|vocab_\w+|(\w+\.)?pooler)\."
)
_CLASS_WITH_HEAD = re.compile(r"For[A-Z]|Head")
_NAME_THE_CLASS = (
    f'Name the class that runs it under "architectures" in its {CONFIG}, or build the model in Python and '
    "call export_onnx."
)


def load_pretrained(source: Source, trust_remote_code: bool, *, to_generate: bool, to_folder: bool) -> Loaded:
    """Load the model as its own library would. One that goes `to_folder` comes with its companions."""
    if source.entry is not None and not source.adapter and not isinstance(source.tree, Archive):
        return load_authors_checkpoint(source)
    embedder = None if to_generate else embedder_in(source)
    member = embedder.transformer.path if embedder and not source.tree.has(CONFIG) else ""
    if not ModelFiles(source.tree, member).has(CONFIG) and source.entry is None:
        raise InputError(
            f"{source.label} has no {CONFIG}. Give a folder that transformers saved, a Hub name, or the file "
            "of a GroundingDINO checkpoint. For an adapter, give its base, and add --adapter."
        )
    if not (pretrained := open_pretrained(source, member or None)).has_config:
        if source.adapter:
            raise InputError(f"{source.label} has no {CONFIG} beside it. Give the base's whole folder.")
        return load_authors_checkpoint(source)
    if timm := TimmConfig.of(pretrained.files):
        loaded = _load_timm(pretrained, timm, to_folder)
    else:
        loaded = _load_transformer(pretrained, embedder, trust_remote_code, to_folder)
    if to_folder:
        loaded = replace(loaded, companions=pretrained.companion_blobs() | dict(loaded.companions))
        pretrained.note_left()
    return _without_missing_parts(source.label, loaded) if loaded.missing else loaded


def _load_timm(pretrained: Pretrained, timm: TimmConfig, to_folder: bool) -> Loaded:
    files = json_file(PREPROCESSOR, timm.preprocessor()) if to_folder else {}
    kind, config, state = timm_model(timm, load_all(pretrained.model.checkpoint, None, to_torch))
    if config.model_type != "timm_wrapper":  # clients go by the config, and know only transformers' ResNet
        files |= json_file(CONFIG, config.to_diff_dict())
    loaded = load_weights(pretrained.label, kind, config, state_dict=state, use_kernels=False)
    if loaded.left_over:
        raise InputError(
            f"{pretrained.label} has weights that timm's {timm.architecture} has no place for: "
            f"{some_of(loaded.left_over)}. Check architecture, num_classes and model_args in its {CONFIG}."
        )
    return replace(loaded, companions=files)


def _load_transformer(
    pretrained: Pretrained, embedder: Embedder | None, trust_remote_code: bool, to_folder: bool
) -> Loaded:
    files: Mapping[str, Blob] = {}
    with builder_for(pretrained, trust_remote_code) as builder:
        with quietly():
            config, kind, _ = builder.describe()
            if embedder and not (trust_remote_code and "AutoModel" in getattr(config, "auto_map", ())):
                kind = builder.describe(embedder.model_class(config))[1]
        builder.require_own_class()
        named = next(iter(config.architectures or ()), kind.__name__)
        if not embedder and named != kind.__name__ and _CLASS_WITH_HEAD.search(named):
            raise InputError(
                f"{pretrained.label} is a {named}, which transformers does not have, and the bare "
                f"{kind.__name__} would lack its head. {_NAME_THE_CLASS}"
            )
        if to_folder:
            files = tokenizer_files(builder, embedder) | (module_files(embedder) if embedder else {})
        renames = replace_timm_resnet(config)
        options: dict[str, Any] = {"key_mapping": renames} if renames else {}
        state = load_all(pretrained.model.checkpoint, None, to_torch)
        loaded = load_weights(pretrained.label, kind, config, state_dict=state, use_kernels=False, **options)
    if not embedder:  # whose modules say all that it runs
        _require_no_head_left(pretrained.label, loaded, named)
    if loaded.left_over:
        note(f"{kind.__name__} has no place for these weights: {some_of(loaded.left_over)}.")
    return replace(loaded, embedder=embedder, companions=files)


def _require_no_head_left(label: str, loaded: Loaded, named: str) -> None:
    """Refuse to drop a trained head, or any weight that the `named` class may use where ours does not."""
    kind = type(loaded.model).__name__
    lacks_head = bool(_head_of(loaded.model) & loaded.missing)  # so it may be there under another name
    dropped = [
        name
        for name in loaded.left_over
        if not name.endswith("position_ids")
        and (named != kind or (not _PRETRAINING.match(name) and (lacks_head or _HEAD.match(name))))
    ]
    if dropped:
        raise InputError(
            f"{label} has trained weights that {kind} has no place for, and the graph would lack: "
            f"{some_of(dropped)}. {_NAME_THE_CLASS}"
        )


def _head_of(model: Any) -> set[str]:
    shared = {id(weight) for weight in model.base_model.parameters()}
    return {name for name, weight in model.named_parameters() if id(weight) not in shared}


def _without_missing_parts(label: str, loaded: Loaded) -> Loaded:
    """Drop a head or pooler that has no weights, as encoders are often published without them."""
    model, missing = loaded.model, loaded.missing
    listed = some_of(sorted(missing))
    if is_grounding_dino(model):
        raise InputError(f"{label} lacks weights that the model needs: {listed}.")
    note(f"The checkpoint lacks these weights, which the graph does not use: {listed}.")
    prefix = f"{model.base_model_prefix}."
    if (head := _head_of(model)) and head <= missing:
        model, missing = model.base_model, frozenset(name.removeprefix(prefix) for name in missing - head)
        note(f"As the head has no weights, the bare {type(model).__name__} was exported.")
    if {"pooler.dense.weight", "pooler.dense.bias"} <= missing:
        model.pooler = None
    return replace(loaded, model=model, missing=missing)
