"""Pruning every ONNX model in a folder, each to `NAME_pruned.onnx`."""

import os
import time
from pathlib import Path

from weightsmith.core.errors import InputError, OutputError, UsageError, WeightsmithError
from weightsmith.core.report import Failure
from weightsmith.jobs.prune.job import prune_with
from weightsmith.jobs.prune.options import Options
from weightsmith.jobs.prune.report import NothingToPruneError, PruneFolderReport, Skipped
from weightsmith.storage.local import LocalTree
from weightsmith.storage.locations import Location, is_remote

_TAG = "_pruned"


def prune_folder(folder: Location, out_dir: Location | None, options: Options) -> PruneFolderReport:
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
    models, failures = [], []
    for path, output in _outputs([p for p in found if not p.stem.endswith(_TAG)], out_dir).items():
        if os.path.isfile(output) and not options.force:
            skipped.append(Skipped(source=str(path), reason=f"{output} already exists. --force replaces it."))
            continue
        try:
            models.append(prune_with(options, path, output, None))
        except NothingToPruneError as error:
            skipped.append(Skipped(source=str(path), reason=f"It has nothing to prune: {error.cause}"))
        except WeightsmithError as error:
            failures.append(Failure(source=str(path), error=str(error)))
    return PruneFolderReport(
        source=os.fspath(folder),
        seconds=time.perf_counter() - started,
        models=models,
        skipped=skipped,
        failures=failures,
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
