"""Finding a PEFT adapter: the one that the user named, or one that lies in the model's folder."""

import posixpath
from dataclasses import dataclass

from weightsmith.core.errors import InputError
from weightsmith.formats.adapters.settings import ADAPTER_CONFIG, ADAPTER_WEIGHTS, AdapterConfig
from weightsmith.formats.configs import ModelFiles
from weightsmith.formats.model import Model
from weightsmith.sources.pretrained import WEIGHTS
from weightsmith.sources.source import Source


@dataclass(frozen=True)
class Adapter:
    label: str
    weights: Model
    files: ModelFiles
    settings: AdapterConfig


def adapter_for(source: Source, member: str | None) -> Adapter | None:
    """Return the adapter that was named, or else the one in the model's folder, as transformers does."""
    if source.adapter:
        return _adapter_in(source.adapter, "")
    files = ModelFiles(source.tree, member or "")
    is_folder = source.entry is None and not (member and source.tree.has(member))
    if is_folder and files.has(ADAPTER_CONFIG) and any(map(files.has, WEIGHTS)):
        return _adapter_in(source, files.path)
    return None


def is_adapter(model: Model) -> bool:
    return posixpath.basename(model.path).startswith("adapter_model.")


def settings_of(model: Model) -> AdapterConfig | None:
    return _settings_in(ModelFiles(model.tree, posixpath.dirname(model.path))) if is_adapter(model) else None


def _adapter_in(source: Source, folder: str) -> Adapter:
    named = (posixpath.join(folder, name) for name in ADAPTER_WEIGHTS)
    member = None if source.entry else next(filter(source.tree.has, named), None)
    weights = source.model(member, is_named=False)
    files = ModelFiles(source.tree, posixpath.dirname(weights.path))
    if (settings := _settings_in(files)) is None:
        raise InputError(
            f"{source.label} has no {ADAPTER_CONFIG}, so it is no PEFT adapter. Give the folder that PEFT's "
            "save_pretrained wrote."
        )
    if settings_of(weights) is None and not source.entry:
        raise InputError(
            f"{settings.label} has no {ADAPTER_WEIGHTS[0]} beside it. Put it there, or delete the config."
        )
    return Adapter(source.label, weights, files, settings)


def _settings_in(files: ModelFiles) -> AdapterConfig | None:
    if not files.has(ADAPTER_CONFIG):
        return None
    return AdapterConfig(files.label_of(ADAPTER_CONFIG), files.fields(ADAPTER_CONFIG))
