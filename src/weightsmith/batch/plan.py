"""From sources and options to one task for each model."""

import inspect
import json
import os
import posixpath
from collections.abc import Container, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from weightsmith.batch.mirror import Mirror
from weightsmith.batch.receipts import input_stamps, place_hash
from weightsmith.batch.verb import Options, Task, Verb
from weightsmith.batch.verbs import verb_named
from weightsmith.core.errors import UsageError, WeightsmithError
from weightsmith.core.report import Failure
from weightsmith.sources.chains import open_archive
from weightsmith.sources.expansion import Expansion, Unit, expand
from weightsmith.sources.items import Item, parts_of
from weightsmith.sources.lists import inside
from weightsmith.sources.store import Store
from weightsmith.steps.dependants import Scope
from weightsmith.storage.locations import address_of, exists, is_remote, label_of, local_path, locate
from weightsmith.storage.tree import folders_above
from weightsmith.storage.urls import redact


def plan(
    verb: Verb, sources: list[str], out_dir: str | None, options: Options, force: bool, threads: int
) -> tuple[list[Task], Expansion]:
    """Return a task for each model, and what was found. Raises if two outputs would collide."""
    options = _checked(verb, options)
    if out_dir is None and verb.needs_output:
        raise UsageError("Say where to write: -o DST for one model, or --out-dir DIR for many.")
    mirror = None if out_dir is None else Mirror(out_dir, verb.name)
    if mirror:
        found = expand(sources, verb.unit, mirror.is_output, mirror.was_run)
    else:
        # Outputs go beside their sources, where a second search would take them for models.
        found = expand(sources, Unit.NAMED if verb.writes and verb.unit is not Unit.ARCHIVE else verb.unit)
    mirrored = _mirrored(options)
    recorded = _recorded(verb, options, but=mirrored) if mirror else {}
    tasks, named = [], []
    for item, special in verb.select(found.items, options, out_dir).items():
        try:
            own = _member(verb, item, options) | dict(special)
            if "calibration" in mirrored:
                own["calibration"] = _statistics_of(item, options["calibration"])
            name = verb.output_name(item, options) if mirror else ""
            # A run's checkpoints come and go, and are no part of the work on its top.
            own_recorded = _recorded(verb, own, but=["without"]) if mirror else {}
        except UsageError:
            raise
        except WeightsmithError as error:
            found.failures.append(Failure(redact(item.location), redact(str(error))))
            continue
        named.append((item, name))
        tasks.append(
            Task(
                verb=verb,
                source=item.location,
                output=mirror.output(name) if mirror else None,
                receipt=mirror.receipt(name) if mirror else None,
                options=options | own,
                recorded_options=recorded | own_recorded,
                needs_whole=item not in found.named
                and "member" not in options
                and verb.reads_values(options),
                in_run=item.in_run,
                force=force,
                threads=threads,
            )
        )
    if mirror:
        mirror.check(named)
        mirror.sweep(name for _, name in named)
    return _with_inputs_guarded(tasks, mirror.folder) if mirror and force and verb.writes else tasks, found


def _with_inputs_guarded(tasks: list[Task], out_dir: str) -> list[Task]:
    """Tell each task whether another reads its output's place, as a shard, a data file or a base."""
    readers: dict[str, str] = {}
    for task in tasks:
        for address in (*parts_of(task.source), *map(address_of, _bases_of(task))):
            readers |= dict.fromkeys((*folders_above(address), address), label_of(task.source))
    # An output may be the plain base of an archive nearby. They are looked for once.
    scope = None if is_remote(out_dir) else Scope(Store.near(local_path(out_dir) / "_").with_plain_bases())
    return [replace(task, needed_by=readers.get(address_of(str(task.output))), scope=scope) for task in tasks]


def _bases_of(task: Task) -> list[str]:
    """Return where the bases of its source lie, and their files, if that is an archive."""
    with suppress(WeightsmithError):  # the task reports this
        given = None if task.verb.unit is Unit.FOLDER else task.options.get("base")  # pack's is the output's
        return [str(place) for place in open_archive(task.source, given).places_of_bases()]
    return []


def anchored(task: Task) -> Task:
    """Return the task with absolute paths, for a worker that has another working folder."""
    verb = task.verb
    files = {key: _absolute(value) for key, value in task.options.items() if _names_file(verb, key, value)}
    return replace(
        task,
        source=_absolute(task.source),
        output=task.output and _absolute(task.output),
        receipt=task.receipt and _absolute(task.receipt),
        options=task.options | files,
    )


def _checked(verb: Verb, options: Options) -> dict[str, Any]:
    """Return the options that differ from the job's defaults, as plain data."""
    parameters = inspect.signature(verb.job).parameters
    if unknown := options.keys() - (parameters.keys() - {verb.source, "dst", "csv", "without"}):
        raise UsageError(f"A batch of {verb.name} takes no option {min(unknown)!r}.")
    required = {key for key, parameter in parameters.items() if parameter.default is parameter.empty}
    if missing := required - {verb.source, "dst", *options}:
        raise UsageError(f"A batch of {verb.name} needs the option {min(missing)!r}.")
    if callable(options.get("budget")):
        raise UsageError(
            "A batch keeps its options as data, so its budget is text such as 'kl=0.02', not a function."
        )
    plain = {key: _plain(value) for key, value in options.items()}
    return {key: value for key, value in plain.items() if value != parameters[key].default}


def _plain(value: object) -> object:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, set | frozenset):
        return sorted(value)
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str | Mapping) else value


def _mirrored(options: Options) -> list[str]:
    """Return the options that name a folder with a file for each model."""
    return [key for key in ("against", "calibration") if key in options and locate(options[key])[1] is None]


def _statistics_of(item: Item, folder: str) -> str:
    if item.without is not None:  # `calibrate` takes a run as its final model
        item = replace(
            item, relative=posixpath.dirname(item.relative) or posixpath.basename(address_of(item.location))
        )
    return inside(folder, verb_named("calibrate").output_name(item, {}))


def _member(verb: Verb, item: Item, options: Options) -> dict[str, Any]:
    if item.member and "member" not in options and "member" in inspect.signature(verb.job).parameters:
        return {"member_b" if verb.source == "b" else "member": options.get("member_b", item.member)}
    return {}


def _recorded(verb: Verb, options: Options, but: Container[str]) -> dict[str, Any]:
    """Return the options as a receipt holds them: JSON, with stamps for a file and no credentials."""
    options = {key: value for key, value in options.items() if key not in but}
    recorded = {key: redact(value) if isinstance(value, str) else value for key, value in options.items()}
    for key, value in options.items():
        if _names_file(verb, key, value):
            recorded[key] = {place_hash(value): input_stamps(value)}
    return dict(json.loads(json.dumps(recorded, default=str)))


def _names_file(verb: Verb, key: str, value: Any) -> bool:
    return key in verb.file_options and isinstance(value, str) and exists(value)


def _absolute(location: str) -> str:
    if is_remote(location):
        return location
    return str(local_path(location).absolute()) + ("/" if location.endswith("/") else "")
