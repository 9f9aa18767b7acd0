"""Running a batch."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from weightsmith.batch.cluster import connected, on_cluster
from weightsmith.batch.plan import plan
from weightsmith.batch.processes import in_processes
from weightsmith.batch.report import BatchItem, BatchReport
from weightsmith.batch.tasks import Misuse, perform
from weightsmith.batch.verb import Executor, Outcome, Task
from weightsmith.batch.verbs import verb_named
from weightsmith.core.errors import UsageError
from weightsmith.core.parallel import thread_count
from weightsmith.core.progress import announced
from weightsmith.core.report import Failure, reporting
from weightsmith.core.units import plural
from weightsmith.storage.locations import Location
from weightsmith.storage.urls import redact


@reporting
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
    skipped, even with `force`; a check never is. A model that fails is among the report's `failures`, and the
    rest go on.

    `jobs` is a number of local processes, and `cluster` the address of a Dask scheduler. `threads` is for
    each model.
    """
    sources = [os.fspath(one) for one in ([src] if isinstance(src, str | os.PathLike) else src)]
    folder = None if out_dir is None else os.fspath(out_dir)
    _check(sources, folder, jobs, cluster)
    if threads is None:
        threads = 1 if cluster else max(1, thread_count(None) // (jobs or 1))
    row = verb_named(verb)
    with _executor(jobs, cluster) as execute:
        execute = row.schedule(execute, options, folder, force)
        tasks, found = plan(row, sources, folder, options, force, thread_count(threads))
        outcomes = perform_all(verb, tasks, execute)
    items = [outcome for outcome in outcomes if isinstance(outcome, BatchItem)]
    checks = [item.passed for item in items if item.passed is not None]
    differences = row.conclude(tasks, options)
    failures = [*found.failures, *(failure for one in outcomes for failure in failures_in(one))]
    checks += [False] if differences or (failures and (checks or row.only_checks)) else []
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
        failures=failures,
        differences=differences,
    )


def _in_turn(tasks: Sequence[Task]) -> Iterable[tuple[int, Outcome]]:
    return enumerate(map(perform, tasks))


def perform_all(verb: str, tasks: Sequence[Task], execute: Executor = _in_turn) -> list[Outcome]:
    """Return the outcomes in the tasks' order. Raises if every model refuses the options alike."""
    activity = f"{verb.capitalize()}: {plural(len(tasks), 'model')}"
    finished = dict(announced(activity, execute(tasks), len(tasks)))
    errors = {outcome.error if isinstance(outcome, Misuse) else None for outcome in finished.values()}
    if len(errors) == 1 and (error := errors.pop()):
        raise UsageError(error)
    return [finished[index] for index in sorted(finished)]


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
        yield _in_turn


def failures_in(outcome: Outcome) -> list[Failure]:
    if isinstance(outcome, Misuse):
        return [Failure(outcome.source, f"{outcome.source}: {outcome.error}")]
    return [outcome] if isinstance(outcome, Failure) else getattr(outcome.report, "failures", [])
