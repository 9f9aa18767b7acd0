"""The table of verbs: what each takes as one item, and what it calls the output."""

from collections.abc import Iterator, Sequence
from typing import Any

from weightsmith.batch.pack import Pack
from weightsmith.batch.unpack import Unpack, unpacked_name
from weightsmith.batch.verb import Executor, Options, Outcome, Task, Verb
from weightsmith.batch.verify import Verify
from weightsmith.core.errors import UsageError
from weightsmith.formats.table import ONNX, SAFETENSORS, format_named
from weightsmith.sources.expansion import Unit
from weightsmith.sources.items import Item
from weightsmith.steps.names import mirrored
from weightsmith.storage.rules import ARCHIVE_SUFFIX


class _Compare(Verb):
    def schedule(
        self, execute: Executor, options: dict[str, Any], out_dir: str | None, force: bool
    ) -> Executor:
        from weightsmith.steps.evaluate import sharing_originals

        def sharing(tasks: Sequence[Task]) -> Iterator[tuple[int, Outcome]]:
            with sharing_originals():
                yield from execute(tasks)

        return sharing


def verb_named(name: str) -> Verb:
    if name not in _VERBS:
        raise UsageError(f"There is no verb {name!r}. Choose one of: {', '.join(_VERBS)}.")
    return _VERBS[name]


def _packed(item: Item, options: Options) -> str:
    return item.relative.removesuffix(ARCHIVE_SUFFIX) + ARCHIVE_SUFFIX


def _quantized(item: Item, options: Options) -> str:
    from weightsmith.jobs.quantize.job import mirrored_name

    return mirrored_name(unpacked_name(item, options), options)


def _pruned(item: Item, options: Options) -> str:
    name = unpacked_name(item, options)
    is_graph_alone = name.endswith("/") and options.get("channels")
    return mirrored(name, ONNX.suffix if is_graph_alone else None)


def _converted(item: Item, options: Options) -> str:
    name, format = unpacked_name(item, options), format_named(options.get("format") or SAFETENSORS.name)
    as_folder = format.has_shards and (name.endswith("/") or options.get("max_shard_size"))
    return mirrored(name, "/" if as_folder else format.suffix)


def _exported(item: Item, options: Options) -> str:
    return mirrored(unpacked_name(item, options), "/" if options.get("cache") else ONNX.suffix)


def _calibrated(item: Item, options: Options) -> str:
    return mirrored(unpacked_name(item, options), ".stats")


_VERBS = {
    verb.name: verb
    for verb in (
        Pack("pack", Unit.FOLDER, _packed),
        Unpack("unpack", Unit.ARCHIVE, unpacked_name, takes_parts=True),
        Verify("verify", Unit.ARCHIVE, takes_parts=True, only_checks=True),
        Verb("inspect", Unit.CHECKPOINT, takes_parts=True),
        Verb("convert", Unit.MODEL, _converted, needs_output=True),
        _Compare("compare", Unit.MODEL, source="b"),
        Verb("quantize", Unit.MODEL, _quantized),
        Verb("survey", Unit.CHECKPOINT),
        Verb("prune", Unit.MODEL, _pruned),
        Verb("calibrate", Unit.MODEL, _calibrated),
        Verb("export", Unit.MODEL, _exported),
    )
}
