"""How a sentence-transformers model makes one vector of a text, if llama.cpp can make the same."""

import posixpath
from dataclasses import replace

from gguf import PoolingType

from weightsmith.core.errors import InputError
from weightsmith.core.notes import note
from weightsmith.core.units import some_of
from weightsmith.formats.configs import ModelFiles
from weightsmith.formats.gguf.config import Config
from weightsmith.formats.sentence_modules import MODULES, SETTINGS, embedders_modules

_TYPES = {"mean": PoolingType.MEAN, "cls": PoolingType.CLS, "lasttoken": PoolingType.LAST}


def pooling_of(files: ModelFiles) -> PoolingType | None:
    """Return None unless the model is an embedder. Raises if llama.cpp would compute other vectors."""
    top = files if files.has(MODULES) else replace(files, path=posixpath.dirname(files.path))
    modules, label = embedders_modules(top), top.label_of(MODULES)
    if not modules or (top != files and files not in [each.files for each in modules]):
        return None
    kinds = [each.kind for each in modules]
    if kinds not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        raise InputError(
            f"{label} has the modules {some_of(kinds)}. llama.cpp runs only sentence-transformers' "
            "Transformer, Pooling and Normalize, so its vectors would be others."
        )
    if "Normalize" not in kinds:
        note("llama.cpp normalises vectors and this model does not. --embd-normalize -1 keeps their length.")
    transformer, pooling = (Config.read(each.files, each.config_name) for each in modules[:2])
    if not pooling.fields:
        raise InputError(
            f"{label} needs {modules[1].path}/{modules[1].config_name}, which is missing or empty."
        )
    if oddity := modules[0].oddity:
        raise InputError(f"{transformer.label} {oddity}, which llama.cpp would not follow.")
    _require_plain_text(Config.read(top, SETTINGS), transformer, pooling)
    mode = " and ".join(modules[1].pooling_modes)
    Config(pooling.label, {"pooling_mode": mode}).require("pooling_mode", _TYPES)
    return _TYPES[mode]


def _require_plain_text(model: Config, transformer: Config, pooling: Config) -> None:
    """Require that a text goes through the tokenizer as it is, and that all its tokens and outputs count."""
    transformer.require("do_lower_case", [False, None])
    for key in filter(transformer.get, ("tokenizer_args", "processor_kwargs")):
        raise transformer.refusal(key, "absent, with its settings in the model's own files")
    model.require("truncate_dim", [None])
    prompts = {name: text for name, text in model.section("prompts").fields.items() if text}
    if str(model.get("default_prompt_name")) in prompts:
        raise model.refusal("default_prompt_name", "null, and you must put that prompt before each text")
    if prompts:
        pooling.require("include_prompt", [True, None])
        note(f"A GGUF file holds no prompts. Put the model's before its texts: {some_of(list(prompts))}.")
