"""`prune --target_dir`: a batch that prunes every ONNX model in a folder, each to `NAME_pruned.onnx`."""

import os
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, cast

from weightsmith.batch.report import BatchItem
from weightsmith.batch.runner import failures_in, perform_all
from weightsmith.batch.tasks import NothingToDo, Task
from weightsmith.core.errors import InputError, OutputError, UsageError
from weightsmith.core.parallel import thread_count
from weightsmith.core.report import Failure, LossyReport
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
    seconds: float
    models: list[PruneReport]
    skipped: list[Skipped]
    failures: list[Failure]


def prune_folder(
    folder: Location, out_dir: Location | None, force: bool, threads: int | None, **options: Any
) -> PruneFolderReport:
    """Each result goes beside its model, or straight into `out_dir`. One bad model does not stop the rest."""
    started = time.perf_counter()
    if is_remote(folder) or is_remote(out_dir or ""):
        raise UsageError(
            "--target_dir and --pruned_saved_dir are local folders. For URLs, use SRC and --out-dir."
        )
    found = _find_models(Path(folder).expanduser())
    skipped = [
        Skipped(source=str(path), reason="Its name marks it as the result of pruning.")
        for path in found
        if path.stem.endswith(_TAG)
    ]
    options["transforms"] = True  # the script that this stands in for prunes every Conv
    task = partial(Task, verb="prune", options=options, force=force, threads=thread_count(threads))
    tasks = []
    for path, output in _outputs([p for p in found if not p.stem.endswith(_TAG)], out_dir).items():
        if os.path.isfile(output) and not force:
            skipped.append(Skipped(source=str(path), reason=f"{output} already exists. --force replaces it."))
        else:
            tasks.append(task(source=str(path), output=str(output)))
    outcomes = perform_all("prune", tasks)
    models = [cast(PruneReport, each.report) for each in outcomes if isinstance(each, BatchItem)]
    idle = [each for each in outcomes if isinstance(each, NothingToDo)]
    return PruneFolderReport(
        source=os.fspath(folder),
        seconds=time.perf_counter() - started,
        models=models,
        skipped=skipped + [Skipped(source=each.source, reason=each.error) for each in idle],
        failures=[failure for each in outcomes if each not in idle for failure in failures_in(each)],
        unusable=[f"{model.output}: {reason}" for model in models for reason in model.unusable],
        notes=list(dict.fromkeys(note for model in models for note in model.notes)),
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


def _outputs(paths: list[Path], out_dir: Location | None) -> dict[Path, Path]:
    outputs: dict[Path, Path] = {}
    claimed: dict[str, Path] = {}
    for path in paths:
        folder = path.parent if out_dir is None else Path(out_dir).expanduser()
        outputs[path] = folder / f"{path.stem}{_TAG}.onnx"
        other = claimed.setdefault(str(outputs[path]).casefold(), path)  # many disks ignore case
        if other != path:
            raise OutputError(
                f"{other} and {path} would both be written to {outputs[path]}, so nothing was pruned. "
                "Rename one, or write each result beside its model."
            )
    return outputs
