"""An adapter by itself, as a GGUF file that llama.cpp applies to its base."""

import os

from weightsmith.core.dtypes import DTYPES, DType
from weightsmith.core.errors import InputError
from weightsmith.core.notes import note
from weightsmith.formats.adapters.settings import AdapterConfig
from weightsmith.formats.configs import CONFIG, WEIGHTS, ModelFiles
from weightsmith.formats.gguf.lora import convert_lora
from weightsmith.formats.model import Model
from weightsmith.jobs.convert.gguf import FloatFile
from weightsmith.sources.adapters import settings_of
from weightsmith.sources.pretrained import folders_of
from weightsmith.sources.source import Source, open_source
from weightsmith.steps.names import model_name
from weightsmith.storage.hub_address import cached_repo
from weightsmith.storage.locations import HUB_NAME, Location


def lora_file(source: Source, model: Model, base: Location | None, dtype: DType | None) -> FloatFile:
    """Plan the file, for the `base` that is given, or else for the one that the adapter names."""
    settings = settings_of(model)
    assert settings
    own = open_source(_named_base(settings) if base is None else base)
    if (files := next((each for each in folders_of(own) if each.has(CONFIG)), None)) is None:
        raise InputError(f"{own.label} has no {CONFIG}. Give the base's transformers folder as --base.")
    conversion = convert_lora(
        model.checkpoint,
        settings,
        ModelFiles.beside(model),
        files,
        lambda: own.model(None, usual=WEIGHTS).checkpoint,
        model_name(source),
    )
    if ModelFiles.beside(model).chat_template() not in ([], None, files.chat_template()):
        note(
            "The adapter's chat template is not in the file. Give it to llama.cpp with --chat-template-file."
        )
    return FloatFile(conversion, FloatFile.checked(dtype) or DTYPES["float32"])


def _named_base(settings: AdapterConfig) -> str:
    named = settings.facts.base or ""
    if os.path.isdir(named):
        return named
    if repo := cached_repo(named) or (named if HUB_NAME.fullmatch(named) else None):
        return f"hf://{repo}"
    raise InputError(f"{settings.label} names no base that can be found. Give its folder as --base.")
