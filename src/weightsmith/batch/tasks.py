"""One item's work. The same function runs here, in a local process or on a cluster's worker."""

import json
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from weightsmith.batch.archives import (
    archive_at,
    chain_stamp,
    is_within_source,
    require_no_loss,
    set_aside,
    unpacks,
)
from weightsmith.batch.receipts import (
    Receipt,
    files_at,
    input_stamps,
    output_stamps,
    place_hash,
    read_receipt,
    size_of,
    write_json,
    write_receipt,
)
from weightsmith.batch.report import BatchItem
from weightsmith.batch.verbs import verb_named
from weightsmith.core.errors import NothingToDoError, OutputError, UsageError, WeightsmithError
from weightsmith.core.progress import Display, shown_by
from weightsmith.core.report import Failure, Report
from weightsmith.sources.source import Source, open_source, require_whole_at
from weightsmith.steps.dependants import Scope, within
from weightsmith.storage.locations import exists, place_of
from weightsmith.storage.outputs import output_at
from weightsmith.storage.urls import redact
from weightsmith.storage.witness import witnessed_by


@dataclass(frozen=True, kw_only=True)
class Task:
    """Locations and options only: whoever performs it reads and writes the storage itself."""

    verb: str
    source: str
    output: str | None  # None leaves the place to the job, and keeps no receipt
    receipt: str | None = None
    options: dict[str, Any]
    recorded_options: dict[str, Any] = field(default_factory=dict)  # as a receipt holds them
    needed_by: str | None = None  # another item of the batch, which reads what is now at `output`
    scope: Scope | None = None  # what may need that, if the batch has looked
    needs_whole: bool = False  # a search found the source, so a part of a model is refused
    force: bool
    threads: int

    def opened(self) -> Source:
        return open_source(self.source).without(self.options.get("without"))

    def failure(self, error: str) -> Failure:
        source = redact(self.source)
        return Failure(source, redact(error if source in error else f"{source}: {error}"))


class Misuse(Failure):
    """A failure that the options caused."""


class NothingToDo(Failure):
    """A sound model that the job has no work on."""


Outcome: TypeAlias = BatchItem | Failure
Executor: TypeAlias = Callable[[Sequence[Task]], Iterable[tuple[int, Outcome]]]


def perform(task: Task, display: Display | None = None) -> Outcome:
    """Whatever goes wrong is a failure of this item alone."""
    try:
        with shown_by(display), within(task.scope):
            if task.output is None or task.receipt is None:
                return _without_receipt(task)
            return _with_receipt(task, task.output, task.receipt)
    except UsageError as error:
        return Misuse(redact(task.source), redact(str(error)))
    except NothingToDoError as error:
        return NothingToDo(**vars(task.failure(str(error))))
    except WeightsmithError as error:
        return task.failure(str(error))
    except MemoryError:
        return task.failure("there is not enough memory for it. Use fewer --jobs or --threads.")
    except Exception as error:  # a fault of ours must not cost the thousands of items after this one
        return task.failure(f"{type(error).__name__}: {error}. Run it alone to see where.")


def _without_receipt(task: Task) -> BatchItem:
    source_bytes = size_of(input_stamps(task.source))
    report = _run_job(task, task.force)
    output = getattr(report, "output", None)
    return BatchItem(
        source=redact(task.source),
        output=output,
        skipped=False,
        passed=getattr(report, "passed", None),
        unusable=getattr(report, "unusable", []),
        source_bytes=source_bytes,
        output_bytes=getattr(report, "output_bytes", 0),
        report=report,
    )


def is_up_to_date(task: Task) -> bool:
    """Whether performing a task that writes would skip it."""
    with suppress(WeightsmithError):  # performing it reports this
        earlier = read_receipt(task.receipt) if task.receipt else None
        return bool(
            earlier and _is_whole(str(task.output), earlier) and _is_done(task, earlier, _claim(task))
        )
    return False


def _is_done(task: Task, earlier: Receipt, claim: Receipt) -> bool:
    """An archive must still unpack, which --force reads it to tell, and it may hold more than its source."""
    if task.verb != "pack":
        return earlier.same_work(claim)
    archive = archive_at(str(task.output)) if earlier.covers(claim) else None
    return archive is not None and unpacks(archive, None if task.force else earlier.chain)


def _claim(task: Task) -> Receipt:
    return Receipt(
        source=place_hash(task.source),
        inputs=input_stamps(task.source, task.options.get("without") if task.verb == "pack" else None),
        options=task.recorded_options,
        outputs={},
    )


def _with_receipt(task: Task, output: str, location: str) -> BatchItem:
    claim = _claim(task)
    earlier = read_receipt(location)
    if earlier and _is_whole(output, earlier):
        # A check reads more than a receipt knows of, such as bases, and bytes rot with no change of time.
        if earlier.passed is not None and not verb_named(task.verb).writes:
            if task.force or earlier.source == claim.source:
                output_at(output, force=True).remove()  # if this run fails, the old verdict must not stand
        elif _is_done(task, earlier, claim):
            if (renewed := _with_archive(earlier, output)) != earlier:
                with suppress(OutputError):  # a store that is only read is then checked each time
                    write_receipt(location, renewed)
            return _item(task, output, earlier, None)
    if task.needed_by:
        raise OutputError(f"{output} is an input of {task.needed_by}, and inputs are never changed.")
    force = _may_replace(task, output, earlier, claim)
    output_at(output, force, is_archive=True)  # a name that is taken must not be claimed
    if earlier is None:  # to learn before the work whether receipts can be kept
        write_receipt(location, claim)
    try:
        with witnessed_by(
            lambda hashes: write_receipt(location, replace(claim, written=hashes)), place_of(output)
        ):
            report = _run_job(task, force)
    except Exception:
        with suppress(OutputError):  # the job's own error says more
            write_receipt(location, earlier)
        raise
    receipt = replace(
        claim,
        outputs=output_stamps(output),
        passed=getattr(report, "passed", None),
        unusable=getattr(report, "unusable", []),
    )
    receipt = _with_archive(receipt, output)
    # A report with failures in it is written, but as unfinished, so that the next run meets them again.
    if not getattr(report, "failures", None):
        write_receipt(location, receipt)
    return _item(task, output, receipt, report)


def _with_archive(receipt: Receipt, output: str) -> Receipt:
    if archive := archive_at(output):
        return replace(receipt, content=archive.index.content_hash, chain=chain_stamp(archive))
    return receipt


def _is_whole(output: str, receipt: Receipt) -> bool:
    present = output_stamps(output) if receipt.outputs and exists(output) else {}
    if present and any(present.get(path) != stamp for path, stamp in receipt.outputs.items()):
        return _has_content(output, receipt)
    return bool(present)


def _has_content(output: str, receipt: Receipt) -> bool:
    """Whether it is the archive that was written, though it may have been coded against another base."""
    archive = archive_at(output)
    return archive is not None and archive.index.content_hash == receipt.content


def _may_replace(task: Task, output: str, earlier: Receipt | None, claim: Receipt) -> bool:
    """Whether the job may write over its output. Even --force does not cost a model its only exact copy."""
    is_own = earlier is not None and earlier.source == claim.source
    old = archive_at(output) if task.verb == "pack" else None
    if old and old.index.is_run_top and earlier and is_own and earlier.options == claim.options:
        force = True  # the run has gone on
    else:
        force = task.force or (earlier is not None and _may_redo(task, output, earlier, claim))
    if old and force:
        if not old.index.is_run_top:
            require_no_loss(old, task.opened().paths(), task.source)
        is_unchanged = earlier and is_own and earlier.inputs == claim.inputs and _has_content(output, earlier)
        if old.index.is_run_top and not is_unchanged and not is_within_source(old, task.opened()):
            set_aside(old, task.threads)
        elif earlier and not is_own and not old.index.lossy and not is_within_source(old, task.opened()):
            raise OutputError(
                f"{output} holds another model, so it stays. To let that go, `remove` it first."
            )
    if force and task.verb == "unpack" and (source := archive_at(task.source)) and source.index.lossy:
        present = files_at(output, earlier or claim)
        if present and not (earlier and any(earlier.vouches_for(*file) for file in present.items())):
            raise OutputError(
                f"{output} may be the original of this lossy archive, so it stays. Choose another --out-dir."
            )
    return force


def _may_redo(task: Task, output: str, earlier: Receipt, claim: Receipt) -> bool:
    """Whether the output is there, and this very work wrote all of it. Raises if other work did.

    A report with failures in it is renewed in any case, since mending them changes the inputs.
    """
    present = files_at(output, earlier)
    if not present:
        return output.endswith("/") and exists(output)  # folders alone, with no file to lose
    if not (earlier.outputs or earlier.written):
        return False
    is_provisional = not verb_named(task.verb).writes and not earlier.outputs
    if not (all(earlier.vouches_for(*file) for file in present.items()) or _has_content(output, earlier)):
        cause = (
            "has changed since it was written" if earlier.outputs else "is not what an interrupted run wrote"
        )
    elif earlier.source != claim.source:
        cause = "was made from another source"
    elif is_provisional or earlier.same_work(claim):
        return True
    elif earlier.inputs != claim.inputs:
        cause = "was made before the source last changed"
    else:
        cause = "was made with other options"
    raise OutputError(f"{output} {cause}. Use --force to replace it; outputs that are up to date stay.")


def _run_job(task: Task, force: bool) -> Report:
    verb = verb_named(task.verb)
    if task.needs_whole:
        require_whole_at(task.source, task.options.get("member_b", task.options.get("member")))
    arguments = {verb.source: task.source, **task.options, "threads": task.threads}
    if verb.writes:
        return verb.job(**arguments, dst=task.output, force=force)
    report = verb.job(**arguments)
    if task.output is not None:
        # As with --json, NaN and infinity become strings.
        strict = json.loads(json.dumps(report.to_dict()), parse_constant=lambda name: str(float(name)))
        strict.pop("seconds", None)  # so that the same work gives the same bytes
        write_json(task.output, strict, force)
    return report


def _item(task: Task, output: str, receipt: Receipt, report: Report | None) -> BatchItem:
    return BatchItem(
        source=redact(task.source),
        output=redact(output.rstrip("/")),
        skipped=report is None,
        passed=receipt.passed,
        unusable=receipt.unusable,
        source_bytes=size_of(receipt.inputs),
        output_bytes=size_of(output_stamps(output) if receipt.content and not report else receipt.outputs),
        report=report,
    )
