"""What a batch must know of each verb: its job, what it takes as one item, and what it calls the output."""

import inspect
import posixpath
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from typing import Any, TypeAlias, get_args

from weightsmith.batch.archives import archive_at
from weightsmith.core.errors import UsageError
from weightsmith.core.public import public
from weightsmith.core.report import Report
from weightsmith.formats.table import ARCHIVE_SUFFIX, GGUF, ONNX, SAFETENSORS, format_named
from weightsmith.sources.chains import LinkedArchive, open_location
from weightsmith.sources.expansion import Unit
from weightsmith.sources.items import RUN_TOP, Item
from weightsmith.steps.names import is_for_gguf, mirrored, mirrored_integers, stem_of
from weightsmith.storage.locations import Location

Options: TypeAlias = Mapping[str, Any]
# An output's path in the mirrored tree. That of a folder ends in a slash.
Naming: TypeAlias = Callable[[Item, Options], str]


@dataclass(frozen=True)
class Verb:
    name: str
    unit: Unit
    naming: Naming | None = None  # None if the job only reports
    source: str = "src"  # the job's parameter that takes the item

    @property
    def job(self) -> Callable[..., Report]:
        job: Callable[..., Report] = getattr(import_module(f"weightsmith.jobs.{self.name}"), self.name)
        return public(job)

    @cached_property
    def file_options(self) -> set[str]:
        """Those that may name a file, whose content then counts as much as the source's."""
        kinds = {
            key: get_args(each.annotation) for key, each in inspect.signature(self.job).parameters.items()
        }
        return {key for key in kinds if set(get_args(Location)) <= set(kinds[key])} - {self.source, "dst"}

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
    if not item.relative.lower().endswith(ARCHIVE_SUFFIX):
        return item.relative
    name = item.relative[: -len(ARCHIVE_SUFFIX)]
    if not posixpath.basename(name).strip("."):
        name = item.relative
    tree, entry = open_location(item.location)
    if not isinstance(tree, LinkedArchive):
        return name  # the job says what is wrong with it
    if entry is None:
        return f"{name}/"
    suffix = entry[len(stem_of(entry)) :]
    return name if name.endswith(suffix) else name + suffix


def is_run_top(item: Item) -> bool:
    """Whether it is the latest archive of what lies beside a run's checkpoints."""
    is_named = posixpath.basename(item.relative) == RUN_TOP + ARCHIVE_SUFFIX
    return bool(is_named and (archive := archive_at(item.location)) and archive.index.is_run_top)


def _unpacked(item: Item, options: Options) -> str:
    """The top of a run goes back beside its checkpoints, so it is named as its largest file there."""
    archive = archive_at(item.location) if is_run_top(item) else None
    if files := [file for file in archive.index.files if "/" not in file.path] if archive else []:
        return posixpath.join(posixpath.dirname(item.relative), max(files, key=lambda file: file.size).path)
    return unpacked_name(item, options)


def _packed(item: Item, options: Options) -> str:
    return item.relative.removesuffix(ARCHIVE_SUFFIX) + ARCHIVE_SUFFIX


def _rewritten(item: Item, options: Options) -> str:
    name = unpacked_name(item, options)
    if not options.get("scale") and is_for_gguf(None, options.get("precision"), options.get("bits")):
        return mirrored(name, GGUF.suffix)
    if name.endswith("/") and (options.get("precision") or options.get("channels")):
        return mirrored(name, ONNX.suffix)  # these write the graph alone
    return (mirrored_integers if options.get("integers") else mirrored)(name)


def _converted(item: Item, options: Options) -> str:
    name, format = unpacked_name(item, options), format_named(options.get("format") or SAFETENSORS.name)
    as_folder = format.has_shards and (name.endswith("/") or options.get("max_shard_size"))
    return mirrored(name, "/" if as_folder else format.suffix)


def _exported(item: Item, options: Options) -> str:
    return mirrored(unpacked_name(item, options), "/" if options.get("cache") else ONNX.suffix)


def _with_suffix(suffix: str) -> Naming:
    return lambda item, options: mirrored(unpacked_name(item, options), suffix)


_VERBS = {
    verb.name: verb
    for verb in (
        Verb("pack", Unit.FOLDER, _packed),
        Verb("unpack", Unit.ARCHIVE, _unpacked),
        Verb("verify", Unit.ARCHIVE),
        Verb("inspect", Unit.CHECKPOINT),
        Verb("convert", Unit.MODEL, _converted),
        Verb("compare", Unit.MODEL, source="b"),
        Verb("quantize", Unit.MODEL, _rewritten),
        Verb("survey", Unit.CHECKPOINT),
        Verb("prune", Unit.MODEL, _rewritten),
        Verb("calibrate", Unit.MODEL, _with_suffix(".stats")),
        Verb("export", Unit.MODEL, _exported),
    )
}
