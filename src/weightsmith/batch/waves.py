"""The order of a batch that writes archives: a base before what is packed against it."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from weightsmith.batch.report import BatchItem
from weightsmith.batch.tasks import is_up_to_date
from weightsmith.batch.verb import Executor, Outcome, Task
from weightsmith.core.errors import WeightsmithError
from weightsmith.core.parallel import ordered_map
from weightsmith.core.progress import announced
from weightsmith.sources.chains import future_chain
from weightsmith.sources.kinship import choose_bases, packed_in
from weightsmith.sources.sketch import Sketch
from weightsmith.sources.source import Source, open_source
from weightsmith.sources.store import Store, root_around
from weightsmith.steps.dependants import Scope, store_around
from weightsmith.storage.locations import address_of, exists, place_of


def in_waves(
    tasks: Sequence[Task], execute: Executor, out_dir: str, auto_base: bool
) -> Iterator[tuple[int, Outcome]]:
    """Run the tasks so that each base comes before its dependants. The store is listed only once.

    Replacing an archive that has dependants recodes them, so each such task runs alone.
    """
    numbers = {str(task.output): number for number, task in enumerate(tasks)}
    due = [output for output, number in numbers.items() if not is_up_to_date(tasks[number])]
    leaving = {address_of(output) for output in due if exists(output)}
    store = store_around(root_around(place_of(out_dir) / "_")) if leaving else Store(out_dir)
    bases = _bases({output: tasks[numbers[output]] for output in due}, out_dir) if auto_base and due else {}
    depths, failed = dict.fromkeys(numbers, 0), set[str]()
    for output, base in bases.items():
        depths[output] = depths[base] + 1 if base in bases else 0

    def dependants(output: str) -> list[str]:
        dependants = store.dependants_of(output) if address_of(output) in leaving else []
        return [each.location for each in dependants]

    def prepared(output: str) -> Task:
        task, base = tasks[numbers[output]], bases.get(output)
        while base in failed:
            base = bases.get(base)
        if address_of(output) in leaving:
            near = dependants(output)
            related = [*near, *store.unreadable, *(_chain_of(output) if near else ())]
            task = replace(
                task, scope=Scope(store.part(near), leaving.intersection(map(address_of, related)))
            )
        return replace(task, options=task.options | {"base": base}) if base else task

    for depth in sorted(set(depths.values())):
        wave = [output for output in numbers if depths[output] == depth]
        alone = dict.fromkeys(filter(dependants, wave))
        for group in (*([output] for output in alone), [output for output in wave if output not in alone]):
            changed = [each for output in group for each in dependants(output)]
            for place, outcome in execute([prepared(output) for output in group]):
                failed.update(() if isinstance(outcome, BatchItem) else [group[place]])
                yield numbers[group[place]], outcome
            for location in (*group, *changed) if leaving else ():
                store.refresh(location)
            leaving.difference_update(map(address_of, group))


def source_of(task: Task) -> Source:
    return open_source(task.source).without(task.options.get("without"))


def _chain_of(archive: str) -> list[str]:
    with suppress(WeightsmithError):  # the task reports this
        return list(future_chain(archive))
    return []


def _bases(due: dict[str, Task], out_dir: str) -> dict[str, str | None]:
    def sketch_of(task: Task) -> Sketch:
        with suppress(WeightsmithError):  # the task reports this
            return Sketch.of(source_of(task))
        return Sketch({})

    threads = next(iter(due.values())).threads
    sketches = announced("Sketching", ordered_map(sketch_of, due.values(), threads), len(due))
    return choose_bases(dict(zip(due, sketches, strict=True)), packed_in(Store.at(out_dir), due, threads))
