"""`prune --target_dir`: a batch that prunes every ONNX model in a folder, each to `NAME_pruned.onnx`."""

import os
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, cast

from weightsmith.batch.report import BatchItem
from weightsmith.batch.runner import failures_in, perform_all
from weightsmith.batch.tasks import NothingToDo
from weightsmith.batch.verb import Task
from weightsmith.batch.verbs import verb_named
from weightsmith.core.errors import InputError, OutputError, UsageError
from weightsmith.core.notes import note
from weightsmith.core.parallel import thread_count
from weightsmith.core.report import Failure, LossyReport, reporting
from weightsmith.jobs.prune import PruneReport
from weightsmith.storage.local import LocalTree
from weightsmith.storage.locations import Location, is_remote

_TAG = "_pruned"


@dataclass(frozen=True, kw_only=True)
class Skipped:
    source: str
    reason: str


@dataclass(frozen=True, kw_only=True)
class PruneFolderReport(LossyReport):
    source: str
    models: list[PruneReport]
    skipped: list[Skipped]
    failures: list[Failure]


@reporting
def prune_folder(
    folder: Location, out_dir: Location | None, force: bool, threads: int | None, **options: Any
) -> PruneFolderReport:
    """Write each result beside its model, or straight into `out_dir`. One bad model does not stop others."""
    if is_remote(folder) or is_remote(out_dir or ""):
        raise UsageError(
            "--target_dir and --pruned_saved_dir are local folders. For URLs, use SRC and --out-dir."
        )
    # These are the defaults of the script whose flags these are. It prunes every Conv, even a Fourier basis.
    options["transforms"] = True
    if all(options[key] is None for key in ("sparsity", "pattern", "budget")):
        options["sparsity"] = 0.05
    if not options["ops"] and not options["channels"]:
        options["ops"] = "Conv"
    task = partial(
        Task, verb=verb_named("prune"), options=options, force=force, threads=thread_count(threads)
    )
    tasks, skipped = [], []
    claimed: dict[str, Path] = {}
    for path in _find_models(Path(folder).expanduser()):
        output = Path(path.parent if out_dir is None else out_dir).expanduser() / f"{path.stem}{_TAG}.onnx"
        if path.stem.endswith(_TAG):
            skipped.append(Skipped(source=str(path), reason="Its name marks it as the result of pruning."))
        elif (other := claimed.setdefault(str(output).casefold(), path)) != path:  # many disks ignore case
            raise OutputError(
                f"{other} and {path} would both be written to {output}, so nothing was pruned. "
                "Rename one, or write each result beside its model."
            )
        elif os.path.isfile(output) and not force:
            skipped.append(Skipped(source=str(path), reason=f"{output} already exists. --force replaces it."))
        else:
            tasks.append(task(source=str(path), output=str(output)))
    outcomes = perform_all("prune", tasks)
    models = [cast(PruneReport, each.report) for each in outcomes if isinstance(each, BatchItem)]
    idle = [each for each in outcomes if isinstance(each, NothingToDo)]
    note(*(each for model in models for each in model.notes))
    return PruneFolderReport(
        source=os.fspath(folder),
        models=models,
        skipped=skipped + [Skipped(source=each.source, reason=each.error) for each in idle],
        failures=[failure for each in outcomes if each not in idle for failure in failures_in(each)],
        unusable=[f"{model.output}: {reason}" for model in models for reason in model.unusable],
    )


def _find_models(root: Path) -> list[Path]:
    if not os.path.isdir(root):
        raise InputError(f"{root} is not a folder." if os.path.exists(root) else f"{root} does not exist.")
    paths = (root / path for path in LocalTree(root).paths())
    # macOS leaves a `._NAME` file of attributes beside each file on some disks.
    found = [path for path in paths if path.suffix.lower() == ".onnx" and not path.name.startswith("._")]
    if not found:
        raise InputError(f"{root} holds no .onnx file, at any depth.")
    return found
