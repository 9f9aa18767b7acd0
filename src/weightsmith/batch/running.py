"""Running a batch."""

import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeAlias

from weightsmith.batch.cluster import connected, on_cluster
from weightsmith.batch.originals import differences_of
from weightsmith.batch.planning import plan
from weightsmith.batch.processes import in_processes
from weightsmith.batch.report import BatchItem, BatchReport
from weightsmith.batch.tasks import Misuse, Outcome, Task, perform
from weightsmith.batch.verbs import verb_named
from weightsmith.core.errors import UsageError
from weightsmith.core.parallel import thread_count
from weightsmith.core.progress import progress
from weightsmith.core.report import Failure
from weightsmith.core.units import plural
from weightsmith.storage.locations import Location
from weightsmith.storage.urls import redact

Executor: TypeAlias = Callable[[Sequence[Task]], Iterable[tuple[int, Outcome]]]


def run_batch(
    verb: str,
    src: Location | Iterable[Location],
    out_dir: Location | None = None,
    *,
    jobs: int | None = None,
    cluster: str | None = None,
    force: bool = False,
    threads: int | None = None,
    **options: Any,
) -> BatchReport:
    """Run a verb such as "pack", with its own `options`, on every model in files, folders and CSV lists.

    Outputs mirror the sources' tree under `out_dir`, and those that a receipt shows to be up to date are
    skipped, even with `force`. A model that fails is among the report's `failures`, and the rest go on.

    `jobs` is a number of local processes, and `cluster` the address of a Dask scheduler. `threads` is for
    each model.
    """
    start = time.perf_counter()
    sources = [os.fspath(one) for one in ([src] if isinstance(src, str | os.PathLike) else src)]
    folder = None if out_dir is None else os.fspath(out_dir)
    _check(sources, folder, jobs, cluster)
    if threads is None:
        threads = 1 if cluster else max(1, thread_count(None) // (jobs or 1))
    with _executor(jobs, cluster) as execute:
        planned = plan(verb_named(verb), sources, folder, options, force, thread_count(threads))
        finished: dict[int, Outcome] = {}
        with progress(
            f"{verb.capitalize()}: {plural(len(planned.tasks), 'model')}", len(planned.tasks)
        ) as advance:
            for index, outcome in execute(planned.tasks):
                finished[index] = outcome
                advance(1)
    outcomes = [finished[index] for index in sorted(finished)]
    _raise_if_misused(outcomes)
    items = [outcome for outcome in outcomes if isinstance(outcome, BatchItem)]
    checks = [item.passed for item in items if item.passed is not None]
    against = options.get("against")
    differences = {} if against is None else differences_of(os.fspath(against), planned.tasks)
    checks += [False] if differences else []
    skipped = sum(item.skipped for item in items)
    return BatchReport(
        verb=verb,
        output=folder and redact(folder),
        done=len(items) - skipped,
        skipped=skipped,
        passed=all(checks) if checks else None,
        source_bytes=sum(item.source_bytes for item in items),
        output_bytes=sum(item.output_bytes for item in items),
        items=items,
        failures=[*planned.found.failures, *(failure for one in outcomes for failure in _failures_in(one))],
        differences=differences,
        seconds=time.perf_counter() - start,
        notes=planned.found.notes,
    )


def _check(sources: list[str], out_dir: str | None, jobs: int | None, cluster: str | None) -> None:
    if not sources:
        raise UsageError("Name at least one file, folder or list.")
    if "" in (*sources, out_dir, cluster):
        raise UsageError("A source, --out-dir or --cluster is empty. For the working folder, write a dot.")
    if jobs is not None and jobs < 1:
        raise UsageError(f"--jobs must be at least 1, not {jobs}.")
    if jobs is not None and cluster is not None:
        raise UsageError("Give --jobs or --cluster, not both: a cluster runs as many as it has workers.")


@contextmanager
def _executor(jobs: int | None, cluster: str | None) -> Iterator[Executor]:
    if cluster is not None:
        with connected(cluster) as client:
            yield partial(on_cluster, client=client)
    elif jobs is not None and jobs > 1:
        yield partial(in_processes, count=jobs)
    else:
        yield lambda tasks: enumerate(map(perform, tasks))


def _raise_if_misused(outcomes: list[Outcome]) -> None:
    """Options that every model refuses in the same words are wrong usage, and are said once."""
    errors = {outcome.error if isinstance(outcome, Misuse) else None for outcome in outcomes}
    if len(errors) == 1 and (error := errors.pop()):
        raise UsageError(error)


def _failures_in(outcome: Outcome) -> list[Failure]:
    if isinstance(outcome, Misuse):
        return [Failure(outcome.source, f"{outcome.source}: {outcome.error}")]
    return [outcome] if isinstance(outcome, Failure) else getattr(outcome.report, "failures", [])
