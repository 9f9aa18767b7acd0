"""The names by which transformers, diffusers and PEFT find a folder's weights."""

import posixpath
from collections import defaultdict
from collections.abc import Collection

from weightsmith.core.errors import UsageError
from weightsmith.core.shard_names import is_index_name, unsharded
from weightsmith.formats.adapters.settings import ADAPTER_CONFIG
from weightsmith.formats.configs import (
    CONFIG,
    GENERATION_CONFIG,
    MORE_TEMPLATES,
    PROCESSOR_FILES,
    TEMPLATES,
    TOKENIZER_CONFIG,
    TOKENIZER_FILES,
    WEIGHTS,
)
from weightsmith.formats.sentence_modules import MODULE_FILES
from weightsmith.formats.table import SAFETENSORS
from weightsmith.storage.locations import Place
from weightsmith.storage.outputs import names_in

# PEFT's and diffusers', which say whose they are even beside a config.json, or alone.
_TELLING_STEMS = ("adapter_model", "diffusion_pytorch_model", "pytorch_lora_weights")


def stem_in_folder(origin: str, companions: Collection[str]) -> str:
    """Return the stem under which the same library finds weights from the file `origin` in a new folder.

    That is transformers' name, unless the old one or the files beside it show that they are another's.
    """
    name = _loaded_as(posixpath.basename(origin))
    stem = _preferred(name).partition(".")[0] if name else ""
    has_other_config = CONFIG not in companions and any(each.endswith(".json") for each in companions)
    return stem if stem and (stem in _TELLING_STEMS or has_other_config) else "model"


def require_no_adapter(output: Place, *, is_folder: bool) -> None:
    """Refuse to put a model where transformers would find an adapter, and add that to it."""
    folder = output if is_folder else output.parent
    if (is_folder or output.name in WEIGHTS) and ADAPTER_CONFIG in names_in(folder):
        raise UsageError(
            f"{folder} holds an adapter, which transformers would add to this model as it loads it. "
            "Write to another folder."
        )


def stale_files(folder: Place, written: Collection[str], *, is_whole_folder: bool) -> list[str]:
    """Return the files of `folder` that a loader would take for those to be `written`, or mix with them.

    An index makes the same model stale in one file or in other shards. A whole folder does so for each of its
    models, under the preferred name too, and for another model's settings and tokenizer. A lone file makes
    nothing stale.
    """
    replaced: defaultdict[str, set[str]] = defaultdict(set)
    for inner, name in map(posixpath.split, written):
        model = _loaded_as(name)
        if model != name and not is_index_name(name):  # a shard
            continue
        if model and is_whole_folder:
            replaced[inner] |= {model, _preferred(model)}
        elif model and model != name:
            replaced[inner].add(model)
    found = [
        posixpath.join(inner, name)
        for inner, models in replaced.items()
        for name in names_in(folder / inner if inner else folder)
        if _loaded_as(name) in models
    ]
    if is_whole_folder and CONFIG in written:
        found += {GENERATION_CONFIG, *PROCESSOR_FILES, *MODULE_FILES}.intersection(names_in(folder))
    if is_whole_folder and TOKENIZER_CONFIG in written:
        found += {*TOKENIZER_FILES, *TEMPLATES}.intersection(names_in(folder))
        more = names_in(folder / MORE_TEMPLATES)
        found += [f"{MORE_TEMPLATES}/{name}" for name in more if name.endswith(".jinja")]
    return sorted(path for path in found if path not in written)


def _loaded_as(name: str) -> str | None:
    """Return the one-file name of the model in a file, shard or index, or None if no loader seeks it."""
    return whole if (whole := unsharded(name)).endswith((SAFETENSORS.suffix, ".bin")) else None


def _preferred(name: str) -> str:
    """Return the name under which a loader looks for the same model first, or else the name itself."""
    stem = posixpath.splitext(name)[0]
    if stem.startswith(_TELLING_STEMS):
        return stem + SAFETENSORS.suffix
    return stem.replace("pytorch_model", "model") + SAFETENSORS.suffix if "pytorch_model" in stem else name
