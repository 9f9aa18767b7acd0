"""Finding a PEFT adapter: the one that the user named, or one that lies in the model's folder."""

import os
import posixpath
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

from weightsmith.core.errors import InputError
from weightsmith.formats.adapters.modules import has_factors, is_peft_model
from weightsmith.formats.adapters.settings import ADAPTER_CONFIG, ADAPTER_WEIGHTS, AdapterConfig
from weightsmith.formats.configs import WEIGHTS, ModelFiles
from weightsmith.formats.model import Model
from weightsmith.sources.source import Source
from weightsmith.storage.hub_address import HubAddress, cached_repo, is_hub
from weightsmith.storage.local import LocalTree
from weightsmith.storage.locations import HUB_NAME


@dataclass(frozen=True)
class Adapter:
    label: str
    weights: Model
    files: ModelFiles  # its config, and any tokenizer that was saved with it
    is_named: bool  # by the user, and not found in the model's folder

    @cached_property
    def settings(self) -> AdapterConfig:
        return _settings_in(self.files)


def adapter_for(source: Source, member: str | None) -> Adapter | None:
    """Return the adapter that was named, or else the one in the model's folder, as transformers does."""
    if source.adapter:
        adapter = _adapter_in(source.adapter, None, is_named=True)
        if not source.any_base:
            _require_own_base(source, adapter)
        return adapter
    files = ModelFiles(source.tree, member or "")
    is_folder = source.entry is None and not (member and source.tree.has(member))
    if is_folder and files.has(ADAPTER_CONFIG) and any(map(files.has, WEIGHTS)):
        return _adapter_in(source, member, is_named=False)
    return None


def is_adapter(model: Model) -> bool:
    return posixpath.basename(model.path).startswith("adapter_model.")


def settings_of(model: Model) -> AdapterConfig | None:
    files = ModelFiles.beside(model)
    return _settings_in(files) if is_adapter(model) and files.has(ADAPTER_CONFIG) else None


def require_plain_model(names: Collection[str], label: str) -> None:
    """Refuse a PeftModel's checkpoint, which transformers would load as random weights."""
    if is_peft_model(names):
        raise InputError(
            f"{label} holds a model with its adapter not merged. Name the base as the source, and this as "
            f"--adapter, with PEFT's {ADAPTER_CONFIG} in its folder."
        )


def hub_repo(source: Source) -> str | None:
    """Return the repository that a source is from, by its address or its place in the Hub's cache."""
    return HubAddress.parse(source.label).repo if is_hub(source.label) else cached_repo(str(source.local))


def _adapter_in(source: Source, folder: str | None, *, is_named: bool) -> Adapter:
    weights = source.model(folder, usual=ADAPTER_WEIGHTS)
    if not is_named and not is_adapter(weights):
        require_plain_model(weights.checkpoint, source.label)
    # A distributed checkpoint has a folder of its own, beside the config.
    places = [beside := ModelFiles.beside(weights), ModelFiles(weights.tree, posixpath.dirname(beside.path))]
    if not beside.path and not is_adapter(weights) and (local := weights.tree.local_path(weights.path)):
        places.append(ModelFiles(LocalTree(local.absolute().parent.parent)))
    if (files := next((each for each in places if each.has(ADAPTER_CONFIG)), None)) is None:
        raise InputError(
            f"{source.label} has no {ADAPTER_CONFIG}, so it is no PEFT adapter. Give the folder that PEFT's "
            "save_pretrained wrote."
        )
    if not is_adapter(weights) and not has_factors(weights.checkpoint):
        raise InputError(
            f"{weights.label} holds no adapter's tensors, though {files.label_of(ADAPTER_CONFIG)} describes "
            f"one. Put its {ADAPTER_WEIGHTS[0]} beside that, or if it is merged already, delete the config."
        )
    return Adapter(source.label, weights, files, is_named)


def _settings_in(files: ModelFiles) -> AdapterConfig:
    return AdapterConfig(files.label_of(ADAPTER_CONFIG), files.fields(ADAPTER_CONFIG))


def _require_own_base(source: Source, adapter: Adapter) -> None:
    """Refuse another Hub model than the adapter's. An instruct model has its base's very shapes."""
    named = adapter.settings.facts.base or ""
    given = hub_repo(source)
    own = cached_repo(named) or (named if HUB_NAME.fullmatch(named) and not os.path.exists(named) else None)
    if given and own and not f"/{given}".lower().endswith(f"/{own}".lower()):
        raise InputError(
            f"{adapter.label} was trained on {own}, and the base given is {given}. Give hf://{own}, or if "
            "you mean to merge into another model, add --any-base."
        )
