"""The modules that sentence-transformers runs one after another, as its `modules.json` lists them."""

import json
import posixpath
from dataclasses import dataclass
from typing import Any

from weightsmith.core.errors import InputError
from weightsmith.core.notes import note
from weightsmith.formats.configs import CONFIG, ModelFiles

MODULES, SETTINGS = "modules.json", "config_sentence_transformers.json"
_TRANSFORMER_CONFIGS = tuple(
    f"sentence_{family}_config.json"
    for family in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
)
MODULE_FILES = (MODULES, SETTINGS, *_TRANSFORMER_CONFIGS)
_PLAIN_TEXT = {"method": "forward", "method_output_name": "last_hidden_state"}
_OVERRIDES = ("model_args", "model_kwargs", "config_args", "config_kwargs", "processing_kwargs")
# Older configs have a flag for each mode, and join the modes in this order.
_POOLING_FLAGS = {
    "cls": "cls_token",
    "max": "max_tokens",
    "mean": "mean_tokens",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean": "weightedmean_tokens",
    "lasttoken": "lasttoken",
}


@dataclass(frozen=True)
class SentenceModule:
    kind: str  # such as "Pooling". A class from outside the library has its whole dotted name.
    path: str  # of its folder, from that of the list
    files: ModelFiles

    @property
    def config_name(self) -> str:
        names = _TRANSFORMER_CONFIGS if self.kind == "Transformer" else (CONFIG,)
        return next(filter(self.files.has, names), names[0])

    @property
    def settings(self) -> dict[str, Any]:
        return self.files.fields(self.config_name)

    @property
    def pooling_modes(self) -> list[str]:
        """The modes of a Pooling module, whose vectors it joins in this order."""
        settings = self.settings
        if given := settings.get("pooling_mode"):
            return list(map(str, given)) if isinstance(given, list) else [str(given)]
        return [mode for mode, flag in _POOLING_FLAGS.items() if settings.get(f"pooling_mode_{flag}")] or [
            "mean"
        ]

    @property
    def oddity(self) -> str | None:
        """What keeps a Transformer module from being its plain model, run on its tokenizer's tokens."""
        settings = self.settings
        modalities = settings.get("modality_config", {"text": _PLAIN_TEXT})
        if "message" in modalities:
            return "puts each text into the chat template"
        own = {
            "transformer_task": settings.get("transformer_task") not in (None, "feature-extraction"),
            "modality_config": modalities.get("text") != _PLAIN_TEXT,
            **{key: settings.get(key) for key in _OVERRIDES},
        }
        return next((f"has a {key} of its own" for key in own if own[key]), None)


def embedders_modules(files: ModelFiles) -> list[SentenceModule]:
    """Return the modules, or none if they make a reranker, whose score is in the plain model's logits."""
    modules = sentence_modules(files)
    if [each.kind for each in modules] != ["Transformer", "LogitScore"]:
        return modules
    note("This reranker scores by the logits of its last token. The result gives those logits, and no score.")
    return []


def module_paths(files: ModelFiles) -> list[str]:
    """Return the list of modules, their settings, and the files in their folders, from `files`."""
    inside = tuple(f"{each.files.path}/" for each in sentence_modules(files) if each.path)
    paths = (path for path in files.tree.paths() if path.startswith(inside))
    return [*filter(files.has, MODULE_FILES), *(posixpath.relpath(path, files.path or ".") for path in paths)]


def sentence_modules(files: ModelFiles) -> list[SentenceModule]:
    """Return the modules in their order, or none if the folder has no list of them."""

    def module(kind: str, path: str) -> SentenceModule:
        if kind.startswith("sentence_transformers."):
            kind = kind.rpartition(".")[2]
        path = "" if (path := posixpath.normpath(path)) == "." else path
        if path.startswith(("/", "..")):
            raise ValueError(path)
        return SentenceModule(
            kind, path, ModelFiles(files.tree, posixpath.join(files.path, path).rstrip("/"))
        )

    try:
        listed = json.loads(files.text(MODULES)) if files.has(MODULES) else []
        return [module(each["type"], each["path"]) for each in listed]
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise InputError(
            f"{files.label_of(MODULES)} must list modules, each with a type and a path inside the folder."
        ) from None
