"""One item's work. The same function runs here, in a local process or on a cluster's worker."""

import json
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from weightsmith.batch.receipts import (
    Receipt,
    Stamps,
    input_stamps,
    output_stamps,
    read_receipt,
    size_of,
    write_json,
    write_receipt,
)
from weightsmith.batch.report import BatchItem
from weightsmith.batch.verbs import verb_named
from weightsmith.core.errors import OutputError, UsageError, WeightsmithError
from weightsmith.core.progress import shown_by
from weightsmith.core.report import Failure, Report
from weightsmith.storage.locations import address_of, exists
from weightsmith.storage.outputs import output_at
from weightsmith.storage.urls import redact


@dataclass(frozen=True, kw_only=True)
class Task:
    """Locations and options only: whoever performs it reads and writes the storage itself."""

    verb: str
    source: str
    output: str | None  # None leaves the place to the job, and keeps no receipt
    receipt: str | None
    options: dict[str, Any]
    recorded_options: dict[str, Any]  # as a receipt holds them
    force: bool
    threads: int

    def failure(self, error: str) -> Failure:
        source = redact(self.source)
        return Failure(source, redact(error if source in error else f"{source}: {error}"))


class Misuse(Failure):
    """A failure that the options caused."""


Outcome: TypeAlias = BatchItem | Failure


def perform(task: Task) -> Outcome:
    """Whatever goes wrong is a failure of this item alone."""
    try:
        with shown_by(None):
            if task.output is None or task.receipt is None:
                return _without_receipt(task)
            return _with_receipt(task, task.output, task.receipt)
    except UsageError as error:
        return Misuse(redact(task.source), redact(str(error)))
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
        source_bytes=source_bytes,
        output_bytes=getattr(report, "output_bytes", 0),
        report=report,
    )


def _with_receipt(task: Task, output: str, location: str) -> BatchItem:
    claim = Receipt(
        source=address_of(task.source),
        inputs=input_stamps(task.source),
        options=task.recorded_options,
        outputs={},
    )
    earlier = read_receipt(location)
    present = output_stamps(output) if exists(output) else {}
    if earlier and earlier.outputs and earlier.same_work(claim) and _holds(present, earlier.outputs):
        return _item(task, output, earlier, None)
    force = task.force or _is_unfinished(output, present, earlier, claim)
    output_at(output, force)  # a name that is taken must not be claimed
    write_receipt(location, claim)
    try:
        report = _run_job(task, force)
    except Exception:
        with suppress(OutputError):  # the job's own error says more
            write_receipt(location, earlier)
        raise
    receipt = replace(claim, outputs=output_stamps(output), passed=getattr(report, "passed", None))
    # A report with failures in it is written, but as unfinished, so that the next run meets them again.
    if not getattr(report, "failures", None):
        write_receipt(location, receipt)
    return _item(task, output, receipt, report)


def _is_unfinished(output: str, present: Stamps, earlier: Receipt | None, claim: Receipt) -> bool:
    """Whether what is there is only a part of this very work. Raises if it is the result of other work."""
    if earlier is None:
        return False
    if not earlier.outputs:
        return True
    is_untouched = all(present.get(path, stamp) == stamp for path, stamp in earlier.outputs.items())
    if earlier.same_work(claim) and is_untouched:
        return True
    if not present:
        return False
    if not is_untouched:
        cause = "has changed since it was written"
    elif earlier.source != claim.source:
        cause = f"was made from {earlier.source}"
    elif earlier.inputs != claim.inputs:
        cause = "was made before the source last changed"
    else:
        cause = "was made with other options"
    raise OutputError(f"{output} {cause}. Use --force to replace it; outputs that are up to date stay.")


def _holds(present: Stamps, recorded: Stamps) -> bool:
    return all(present.get(path) == stamp for path, stamp in recorded.items())


def _run_job(task: Task, force: bool) -> Report:
    verb = verb_named(task.verb)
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
        source_bytes=size_of(receipt.inputs),
        output_bytes=size_of(receipt.outputs),
        report=report,
    )
