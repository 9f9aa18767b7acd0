"""A calibration's statistics while it runs: parts in a workspace, from which a later run can go on."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from weightsmith.core.checkpoint import Checkpoint
from weightsmith.core.dtypes import Array
from weightsmith.core.errors import InputError
from weightsmith.core.notes import note
from weightsmith.core.progress import announced, tell
from weightsmith.formats import safetensors
from weightsmith.formats.identities import identities_of
from weightsmith.formats.pieces import chunks_of
from weightsmith.formats.statistics import encode_layers
from weightsmith.quant.statistics import LayerStatistics
from weightsmith.shrink.coverage import Calibrated, CoveredLayer, coverage_of, covered_layers, first_with_nan
from weightsmith.storage.local import LocalTree
from weightsmith.storage.workspace import Workspace

_SUFFIX = ".part"


def runnable_identities(weights: Checkpoint, label: str) -> dict[str, Any]:
    identities: dict[str, Any] = {}
    # One at a time, so that the second reading is from the cache.
    for name, tensor in announced("Checking weights", weights.items(), len(weights)):
        if first_with_nan({name: tensor}):
            raise InputError(f"{label}: tensor {name!r} holds NaN, so the model cannot be run. Repair it.")
        identities |= identities_of({name: tensor})
    return identities


def note_resumed(workspace: Workspace) -> None:
    if any(workspace.folder.iterdir()):
        tell("Going on from where an earlier run stopped.")
        note("An earlier run was cut short, and this one went on from where it stopped.")


def has_part(workspace: Workspace, name: str) -> bool:
    return workspace.has(name + _SUFFIX)


def keep_part(workspace: Workspace, name: str, layers: Mapping[str, LayerStatistics]) -> None:
    encoded = encode_layers(layers)
    encoded.metadata["covered"] = json.dumps([vars(each) for each in covered_layers(layers)])
    workspace.write(name + _SUFFIX, chunks_of(safetensors.write(encoded)))


def calibrated_in(
    workspace: Workspace,
    weights: Checkpoint,
    label: str,
    identities: Mapping[str, object],
    data: str,
    windows: Sequence[Array],
) -> Calibrated:
    """Return the parts that were kept, with how well they cover the `weights`."""
    tree, order = LocalTree(workspace.folder), {name: place for place, name in enumerate(weights)}
    parts = [safetensors.read(tree, path).checkpoint for path in tree.paths() if path.endswith(_SUFFIX)]
    covered = [CoveredLayer(**each) for part in parts for each in json.loads(part.metadata["covered"])]
    coverage = coverage_of(sorted(covered, key=lambda each: order[each.name]), weights, label)
    samples, tokens = sum(map(len, windows)), sum(each.size for each in windows)
    return Calibrated(coverage, parts, identities, data, samples, tokens)
