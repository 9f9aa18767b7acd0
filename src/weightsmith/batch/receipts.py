"""Receipts: what each output was made from, so that a second run does only what is missing."""

import json
import os
import re
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from weightsmith.archive.identity import hash_of
from weightsmith.core.blob import Blob
from weightsmith.sources.folders import RECORDS
from weightsmith.sources.items import files_of
from weightsmith.sources.lists import inside
from weightsmith.storage.disk import is_scratch
from weightsmith.storage.fingerprints import fingerprint
from weightsmith.storage.hub import HubTree
from weightsmith.storage.local import LocalTree
from weightsmith.storage.locations import address_of, exists, locate, locate_file, location_of, place_of
from weightsmith.storage.outputs import Hashes, Watched, output_at
from weightsmith.storage.tree import Tree, TreeWithout

# For each file by its path, its size and then whatever else changes when its content does.
Stamps: TypeAlias = dict[str, list[int | str]]


@dataclass(frozen=True, kw_only=True)
class Receipt:
    """Until the work is done it has no `outputs`. It gains `written` just before those get their names.

    It travels with the outputs, so it names no place but by its `place_hash`.
    """

    source: str
    inputs: Stamps
    options: dict[str, Any]
    outputs: Stamps
    written: Hashes = field(default_factory=dict)
    content: str | None = None  # of an archive, which stays when it is coded against another base
    chain: str | None = None  # the stamp of an archive's chain, when that was last known to be whole
    in_run: bool = False  # the source belonged to a training run, whose checkpoints may all be deleted
    passed: bool | None = None
    unusable: list[str] = field(default_factory=list)

    def same_work(self, other: "Receipt") -> bool:
        return (self.source, self.inputs, self.options) == (other.source, other.inputs, other.options)

    def covers(self, later: "Receipt") -> bool:
        """Say whether this is the same work, but for any files that the source has lost since."""
        is_alike = (self.source, self.options) == (later.source, later.options)
        return is_alike and all(self.inputs.get(path) == stamp for path, stamp in later.inputs.items())

    def vouches_for(self, path: str, blob: Blob) -> bool:
        """Say whether a file of the output is as this work left it."""
        if self.outputs:
            return self.outputs.get(path) == [blob.size, fingerprint(blob)]
        return path in self.written and self.written[path] == hash_of(blob.chunks())


def place_hash(location: str) -> str:
    return _hashed(address_of(location))


def receipt_location(out_dir: str, verb: str, name: str) -> str:
    return inside(out_dir, f"{RECORDS}/{verb}/{name.rstrip('/')}.json")


def read_receipt(location: str) -> Receipt | None:
    """Return the receipt, or None if it is missing or damaged."""
    if not exists(location):
        return None
    try:
        receipt = _without_addresses(Receipt(**read_json(location)))
    except (ValueError, TypeError, AttributeError, RecursionError):
        return None
    return receipt if isinstance(receipt.outputs, dict) and isinstance(receipt.written, dict) else None


def write_receipt(location: str, receipt: Receipt | None) -> None:
    """Write the receipt, or remove it if given None."""
    if receipt is None:
        output_at(location, force=True).remove()
    else:
        write_json(location, vars(receipt), force=True)


def read_json(location: str) -> Any:
    blob = locate_file(location, "A batch keeps a file there, so move it away.")
    return json.loads(blob.read_bytes())


def write_json(location: str | Watched, value: object, force: bool) -> None:
    output_at(location, force).write_file([json.dumps(value).encode()])


def input_stamps(location: str, without: Collection[str] | None = None) -> Stamps:
    """Return the stamps of a source's files. A local one has the time of change, which no copy sets back."""
    tree, entry = locate(location)
    return {
        path: _stamp(tree, path) for path in files_of(TreeWithout(tree, without) if without else tree, entry)
    }


def output_stamps(location: str) -> Stamps:
    """Without the time of change, so that outputs can be moved, or given other permissions."""
    return {path: stamp[:2] for path, stamp in input_stamps(location).items()}


def files_at(output: str, receipt: Receipt) -> dict[str, Blob]:
    """Return the files of an output that exist. A graph's data may, though the graph does not."""
    folder = location_of(place_of(output).parent)
    if exists(output):
        tree, entry = locate(output)
        paths = files_of(tree, entry)
    elif not output.endswith("/") and len({*receipt.outputs, *receipt.written}) > 1 and exists(folder):
        tree, paths = locate(folder)[0], []
    else:
        return {}
    recorded = filter(tree.has, {*receipt.outputs, *receipt.written}.difference(paths))
    return {path: tree.blob(path) for path in (*paths, *recorded) if not is_scratch(path)}


def size_of(stamps: Stamps) -> int:
    return sum(int(stamp[0]) for stamp in stamps.values())


def _hashed(address: str) -> str:
    return address if re.fullmatch("[0-9a-f]{32}", address) else hash_of([ascii(address).encode()])


def _without_addresses(receipt: Receipt) -> Receipt:
    """Stored receipts may name their source, and the files among their options, by address."""
    options = {
        key: {_hashed(place): each for place, each in value.items()} if _is_stamped(value) else value
        for key, value in receipt.options.items()
    }
    return replace(receipt, source=_hashed(receipt.source), options=options)


def _is_stamped(option: object) -> bool:
    return isinstance(option, dict) and all(isinstance(each, dict) for each in option.values())


def _stamp(tree: Tree, path: str) -> list[int | str]:
    blob = tree.blob(path)
    if isinstance(tree, HubTree):  # each machine's cached copy has its own times
        return [blob.size, tree.address(path)]
    changed = [os.stat(tree.local_path(path)).st_ctime_ns] if isinstance(tree, LocalTree) else []
    return [blob.size, fingerprint(blob), *changed]
