"""What a batch must know of each verb: its job, what it takes as one item, and what it calls the output."""

import posixpath
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib import import_module
from typing import Any, TypeAlias

from weightsmith.archive.container import SUFFIX
from weightsmith.core.errors import UsageError
from weightsmith.core.report import Report
from weightsmith.formats.shards import INDEX_SUFFIX
from weightsmith.sources.chains import LinkedArchive, open_location
from weightsmith.sources.expansion import Unit
from weightsmith.sources.items import Item

Options: TypeAlias = Mapping[str, Any]
# An output's path in the mirrored tree. That of a folder ends in a slash.
Naming: TypeAlias = Callable[[Item, Options], str]

_SUFFIXES = {"pytorch": ".pt", "torch": ".pt"}  # any other format's is its name
_HOLD_INTEGERS = (".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".npz")


@dataclass(frozen=True)
class Verb:
    name: str
    unit: Unit
    naming: Naming | None = None  # None if the job only reports
    source: str = "src"  # the job's parameter that takes the item

    @property
    def job(self) -> Callable[..., Report]:
        job: Callable[..., Report] = getattr(import_module(f"weightsmith.jobs.{self.name}"), self.name)
        return job

    @property
    def writes(self) -> bool:
        return self.naming is not None

    def output_name(self, item: Item, options: Options) -> str:
        return self.naming(item, options) if self.naming else f"{item.relative}.{self.name}.json"


def verb_named(name: str) -> Verb:
    if name not in _VERBS:
        raise UsageError(f"There is no verb {name!r}. Choose one of: {', '.join(_VERBS)}.")
    return _VERBS[name]


def unpacked_name(item: Item, options: Options) -> str:
    """The item's own name, or for an archive, that less `.wsz` and with the suffix of what it holds."""
    if item.is_folder:
        return f"{item.relative}/"
    if not item.relative.lower().endswith(SUFFIX):
        return item.relative
    name = item.relative[: -len(SUFFIX)]
    if not posixpath.basename(name).strip("."):
        name = item.relative
    tree, entry = open_location(item.location)
    if not isinstance(tree, LinkedArchive):
        return name  # the job says what is wrong with it
    if entry is None:
        return f"{name}/"
    suffix = entry[len(_stem(entry)) :]
    return name if name.endswith(suffix) else name + suffix


def _packed(item: Item, options: Options) -> str:
    return item.relative.removesuffix(SUFFIX) + SUFFIX


def _rewritten(item: Item, options: Options) -> str:
    name = unpacked_name(item, options)
    if options.get("integers") and not name.lower().endswith(("/", *_HOLD_INTEGERS)):
        return f"{_stem(name)}.safetensors"
    return f"{_stem(name)}/" if name.endswith(INDEX_SUFFIX) else name  # shards keep their names


def _converted(item: Item, options: Options) -> str:
    name = unpacked_name(item, options)
    format = (options.get("format") or "safetensors").lower().removeprefix(".")
    if format == "safetensors" and (name.endswith("/") or options.get("max_shard_size")):
        return f"{_stem(name)}/"
    return _stem(name) + _SUFFIXES.get(format, f".{format}")


def _with_suffix(suffix: str) -> Naming:
    return lambda item, options: _stem(unpacked_name(item, options)) + suffix


def _stem(name: str) -> str:
    return name[:-1] if name.endswith("/") else posixpath.splitext(name.removesuffix(INDEX_SUFFIX))[0]


_VERBS = {
    verb.name: verb
    for verb in (
        Verb("pack", Unit.FOLDER, _packed),
        Verb("unpack", Unit.ARCHIVE, unpacked_name),
        Verb("verify", Unit.ARCHIVE),
        Verb("inspect", Unit.CHECKPOINT),
        Verb("convert", Unit.MODEL, _converted),
        Verb("compare", Unit.MODEL, source="b"),
        Verb("quantize", Unit.MODEL, _rewritten),
        Verb("survey", Unit.CHECKPOINT),
        Verb("prune", Unit.MODEL, _rewritten),
        Verb("calibrate", Unit.MODEL, _with_suffix(".stats")),
        Verb("export", Unit.MODEL, _with_suffix(".onnx")),
    )
}
