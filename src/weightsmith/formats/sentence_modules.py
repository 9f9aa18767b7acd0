"""The modules that sentence-transformers runs one after another, as its `modules.json` lists them."""

import json
import posixpath
from dataclasses import dataclass
from typing import Any

from weightsmith.core.errors import InputError
from weightsmith.formats.configs import CONFIG, ModelFiles

MODULES, SETTINGS = "modules.json", "config_sentence_transformers.json"
_TRANSFORMER_CONFIGS = tuple(
    f"sentence_{family}_config.json"
    for family in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
)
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
