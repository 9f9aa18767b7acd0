"""Loading the model that a folder, a Hub address or a checkpoint file holds."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import transformers

from weightsmith.core.errors import InputError
from weightsmith.sources.source import Source
from weightsmith.torch.export.grounding_dino.checkpoint import load_authors_checkpoint
from weightsmith.torch.export.grounding_dino.interface import is_grounding_dino
from weightsmith.torch.export.loading import Loaded, load_weights
from weightsmith.torch.export.timm_resnets import replace_timm_resnet
from weightsmith.torch.retelling import explained, quietly, some_of

_WEIGHTS = ("model.safetensors", "pytorch_model.bin")  # the first is preferred, whole or in shards


def load_pretrained(source: Source, trust_remote_code: bool) -> Loaded:
    if source.entry is not None:
        return load_authors_checkpoint(source)
    folder = _local_folder(source, trust_remote_code)
    config, kind = _describe(source.label, folder, trust_remote_code)
    renames = replace_timm_resnet(config)
    options: dict[str, Any] = {"key_mapping": renames} if renames else {}
    loaded = load_weights(
        source.label, kind, str(folder), config, trust_remote_code=trust_remote_code, **options
    )
    return _without_missing_parts(source.label, loaded) if loaded.missing else loaded


def _local_folder(source: Source, with_code: bool) -> Path:
    """The folder that holds the config, into which a Hub model's weights are downloaded too."""
    tree = source.tree
    config = tree.local_path("config.json") if tree.has("config.json") else None
    if config is None:
        raise InputError(
            f"{source.label} has no config.json on this machine or the Hub. Give a folder that transformers "
            "saved, a Hub name, or the file of a GroundingDINO checkpoint."
        )
    if source.local is None:
        paths = [path for path in tree.paths() if "/" not in path]
        for stem, suffix in (name.split(".") for name in _WEIGHTS):
            if weights := [path for path in paths if path.startswith(stem) and f".{suffix}" in path]:
                break
        for path in weights + [path for path in paths if with_code and path.endswith(".py")]:
            tree.local_path(path)
    return config.parent


def _describe(label: str, folder: Path, trust_remote_code: bool) -> tuple[Any, Any]:
    """The model's config, and the class that loads it."""
    with quietly(), explained(f"The config of {label} cannot be read", "Check its config.json."):
        declared = json.loads((folder / "config.json").read_bytes())
        own_code = declared.get("auto_map") or {}
        if own_code and not trust_remote_code:
            raise InputError(
                f"{label} is defined by Python code of its own, which is not run unless you ask. Read that "
                "code, and if you trust it, add --trust-remote-code."
            )
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
        architecture = next(iter(config.architectures or ()), "")
        autos = [auto for auto in own_code if auto.startswith("AutoModel")]
        autos.sort(key=lambda auto: not own_code[auto].endswith(f".{architecture}"))
        if autos:
            return config, getattr(transformers, autos[0])
        kind = getattr(transformers, architecture, None)
        is_model = isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)
        return config, kind if is_model else transformers.AutoModel


def _without_missing_parts(label: str, loaded: Loaded) -> Loaded:
    """Encoders are often published without the head or pooler of the class that their config names."""
    model, missing = loaded.model, loaded.missing
    listed = some_of(sorted(missing))
    if is_grounding_dino(model):
        raise InputError(f"{label} lacks weights that the model needs: {listed}.")
    notes = [*loaded.notes, f"The checkpoint lacks these weights, which the graph does not use: {listed}."]
    prefix = f"{model.base_model_prefix}."
    shared = {id(weight) for weight in model.base_model.parameters()}
    head = {name for name, weight in model.named_parameters() if id(weight) not in shared}
    if head and head <= missing:
        model, missing = model.base_model, frozenset(name.removeprefix(prefix) for name in missing - head)
        notes.append(f"As the head has no weights, the bare {type(model).__name__} was exported.")
    if {"pooler.dense.weight", "pooler.dense.bias"} <= missing:
        model.pooler = None
    return replace(loaded, model=model, missing=missing, notes=notes)
