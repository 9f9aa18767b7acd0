"""Finding a PEFT adapter: the one that the user named, or one that lies in the model's folder."""

import posixpath
from dataclasses import dataclass

from weightsmith.core.errors import InputError
from weightsmith.formats.adapters.settings import ADAPTER_CONFIG, ADAPTER_WEIGHTS, AdapterConfig
from weightsmith.formats.configs import WEIGHTS, ModelFiles
from weightsmith.formats.model import Model
from weightsmith.sources.source import Source


@dataclass(frozen=True)
class Adapter:
    label: str
    weights: Model
    settings: AdapterConfig
    is_named: bool  # by the user, and not found in the model's folder


def adapter_for(source: Source, member: str | None) -> Adapter | None:
    """Return the adapter that was named, or else the one in the model's folder, as transformers does."""
    if source.adapter:
        return _adapter_in(source.adapter, None, is_named=True)
    files = ModelFiles(source.tree, member or "")
    is_folder = source.entry is None and not (member and source.tree.has(member))
    if is_folder and files.has(ADAPTER_CONFIG) and any(map(files.has, WEIGHTS)):
        return _adapter_in(source, member, is_named=False)
    return None


def is_adapter(model: Model) -> bool:
    return posixpath.basename(model.path).startswith("adapter_model.")


def settings_of(model: Model) -> AdapterConfig | None:
    return _settings_beside(model) if is_adapter(model) else None


def _adapter_in(source: Source, folder: str | None, *, is_named: bool) -> Adapter:
    weights = source.model(folder, usual=ADAPTER_WEIGHTS)
    if (settings := _settings_beside(weights)) is None:
        raise InputError(
            f"{source.label} has no {ADAPTER_CONFIG}, so it is no PEFT adapter. Give the folder that PEFT's "
            "save_pretrained wrote."
        )
    if not is_adapter(weights) and not source.entry:
        raise InputError(
            f"{settings.label} has no {ADAPTER_WEIGHTS[0]} beside it. Put it there, or delete the config."
        )
    return Adapter(source.label, weights, settings, is_named)


def _settings_beside(model: Model) -> AdapterConfig | None:
    if not (files := ModelFiles.beside(model)).has(ADAPTER_CONFIG):
        return None
    return AdapterConfig(files.label_of(ADAPTER_CONFIG), files.fields(ADAPTER_CONFIG))
