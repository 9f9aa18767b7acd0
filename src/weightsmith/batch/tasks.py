"""One item's work. The same function runs here, in a local process or on a cluster's worker."""

from contextlib import suppress
from dataclasses import replace
from functools import partial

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
from weightsmith.batch.verb import Outcome, Task
from weightsmith.core.errors import NothingToDoError, OutputError, UsageError, WeightsmithError
from weightsmith.core.progress import Display, shown_by
from weightsmith.core.report import Failure, Report, strict_json
from weightsmith.sources.chains import archive_at
from weightsmith.sources.source import require_whole_at
from weightsmith.steps.dependants import within
from weightsmith.storage.locations import exists
from weightsmith.storage.outputs import Watched, output_at
from weightsmith.storage.urls import redact


class Misuse(Failure):
    """A failure that the options caused."""


class NothingToDo(Failure):
    """A sound model that the job has no work on."""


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
    report = _run_job(task, task.output, task.force)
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
    """Say whether performing a task that writes would skip it."""
    with suppress(WeightsmithError):  # performing it reports this
        earlier = read_receipt(task.receipt) if task.receipt else None
        return bool(
            earlier
            and _is_whole(str(task.output), earlier)
            and task.verb.is_done(task, earlier, _claim(task))
        )
    return False


def _claim(task: Task) -> Receipt:
    return Receipt(
        source=place_hash(task.source),
        inputs=input_stamps(task.source, task.options.get("without") if task.verb.writes else None),
        options=task.recorded_options,
        outputs={},
        in_run=task.in_run,
    )


def _with_receipt(task: Task, output: str, location: str) -> BatchItem:
    claim = _claim(task)
    earlier = read_receipt(location)
    if earlier and _is_whole(output, earlier):
        # A check reads more than a receipt knows of, such as bases, and bytes rot with no change of time.
        if earlier.passed is not None and not task.verb.writes:
            if task.force or earlier.source == claim.source:
                output_at(output, force=True).remove()  # if this run fails, the old verdict must not stand
        elif task.verb.is_done(task, earlier, claim):
            if (renewed := task.verb.completed(earlier, output)) != earlier:
                with suppress(OutputError):  # a store that is only read is then checked each time
                    write_receipt(location, renewed)
            return _item(task, output, earlier, None)
    if task.needed_by:
        raise OutputError(f"{output} is an input of {task.needed_by}, and inputs are never changed.")
    force = task.verb.may_replace(task, earlier, claim, partial(_may_redo, task, output, earlier, claim))
    output_at(output, force, is_archive=True)  # a name that is taken must not be claimed
    if earlier is None:  # to learn before the work whether receipts can be kept
        write_receipt(location, claim)
    try:
        watched = Watched(output, lambda hashes: write_receipt(location, replace(claim, written=hashes)))
        report = _run_job(task, watched, force)
    except Exception:
        with suppress(OutputError):  # the job's own error says more
            write_receipt(location, earlier)
        raise
    receipt = replace(
        claim,
        in_run=claim.in_run or bool(earlier and earlier.in_run),
        outputs=output_stamps(output),
        passed=getattr(report, "passed", None),
        unusable=getattr(report, "unusable", []),
    )
    receipt = task.verb.completed(receipt, output)
    # A report with failures in it is written, but as unfinished, so that the next run meets them again.
    if not getattr(report, "failures", None):
        write_receipt(location, receipt)
    return _item(task, output, receipt, report)


def _is_whole(output: str, receipt: Receipt) -> bool:
    present = output_stamps(output) if receipt.outputs and exists(output) else {}
    if present and any(present.get(path) != stamp for path, stamp in receipt.outputs.items()):
        return _has_content(output, receipt)
    return bool(present)


def _has_content(output: str, receipt: Receipt) -> bool:
    """Say whether it is the archive that was written, though it may have been coded against another base."""
    archive = archive_at(output)
    return archive is not None and archive.index.content_hash == receipt.content


def _may_redo(task: Task, output: str, earlier: Receipt | None, claim: Receipt) -> bool:
    """Say whether --force is given, or this very work wrote all of the output. Raises if other work did.

    A report with failures in it is renewed in any case, since mending them changes the inputs.
    """
    if task.force or earlier is None:
        return task.force
    present = files_at(output, earlier)
    if not present:
        return output.endswith("/") and exists(output)  # folders alone, with no file to lose
    if not (earlier.outputs or earlier.written):
        return False
    is_provisional = not task.verb.writes and not earlier.outputs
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


def _run_job(task: Task, dst: str | Watched | None, force: bool) -> Report:
    verb = task.verb
    if task.needs_whole:
        require_whole_at(task.source, task.options.get("member_b", task.options.get("member")))
    arguments = {verb.source: task.source, **task.options, "threads": task.threads}
    if verb.writes:
        return verb.job(**arguments, dst=dst, force=force)
    report = verb.job(**arguments)
    if dst is not None:
        strict = strict_json(report.to_dict())
        strict.pop("seconds", None)  # so that the same work gives the same bytes
        write_json(dst, strict, force)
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
