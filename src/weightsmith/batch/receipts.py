"""Receipts: what each output was made from, so that a second run does only what is missing."""

import json
import os
from dataclasses import dataclass
from typing import Any, TypeAlias

from weightsmith.sources.expansion import RECEIPTS
from weightsmith.sources.items import files_of
from weightsmith.sources.lists import inside
from weightsmith.storage.fingerprints import fingerprint
from weightsmith.storage.hub import HubTree
from weightsmith.storage.local import LocalTree
from weightsmith.storage.locations import exists, locate, locate_file
from weightsmith.storage.outputs import output_at
from weightsmith.storage.tree import Tree

# For each file by its path, its size and then whatever else changes when its content does.
Stamps: TypeAlias = dict[str, list[int | str]]


@dataclass(frozen=True, kw_only=True)
class Receipt:
    """Written once before the work, when it has no `outputs` and so claims the name, and again after."""

    source: str
    inputs: Stamps
    options: dict[str, Any]
    outputs: Stamps
    passed: bool | None = None

    def same_work(self, other: "Receipt") -> bool:
        return (self.source, self.inputs, self.options) == (other.source, other.inputs, other.options)


def receipt_location(out_dir: str, verb: str, name: str) -> str:
    return inside(out_dir, f"{RECEIPTS}/{verb}/{name.rstrip('/')}.json")


def read_receipt(location: str) -> Receipt | None:
    """None if there is none. A damaged one proves nothing, and so counts as none."""
    if not exists(location):
        return None
    try:
        receipt = Receipt(**read_json(location))
    except (ValueError, TypeError, RecursionError):
        return None
    return receipt if isinstance(receipt.outputs, dict) else None


def write_receipt(location: str, receipt: Receipt | None) -> None:
    """None withdraws a claim."""
    if receipt is None:
        output_at(location, force=True).remove()
    else:
        write_json(location, vars(receipt), force=True)


def read_json(location: str) -> Any:
    blob = locate_file(location, "A batch keeps a file there, so move it away.")
    return json.loads(blob.read(0, blob.size))


def write_json(location: str, value: object, force: bool) -> None:
    output_at(location, force).write_file([json.dumps(value).encode()])


def input_stamps(location: str) -> Stamps:
    """Of a file, model or folder. A local stamp has the time of change too, which no copy can set back."""
    tree, entry = locate(location)
    return {path: _stamp(tree, path) for path in files_of(tree, entry)}


def output_stamps(location: str) -> Stamps:
    """Without the time of change, so that outputs can be moved, or given other permissions."""
    return {path: stamp[:2] for path, stamp in input_stamps(location).items()}


def size_of(stamps: Stamps) -> int:
    return sum(int(stamp[0]) for stamp in stamps.values())


def _stamp(tree: Tree, path: str) -> list[int | str]:
    blob = tree.blob(path)
    if isinstance(tree, HubTree):  # each machine's cached copy has its own times
        return [blob.size, tree.address(path)]
    changed = [os.stat(tree.local_path(path)).st_ctime_ns] if isinstance(tree, LocalTree) else []
    return [blob.size, fingerprint(blob), *changed]
