"""Sharded models: a JSON index whose `weight_map` names the file that holds each tensor."""

import json
import posixpath
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from weightsmith.core.blob import Blob
from weightsmith.core.checkpoint import Checkpoint
from weightsmith.core.errors import InputError, UnfamiliarError
from weightsmith.core.limits import MAX_HEADER_BYTES, check_limit
from weightsmith.core.tensor import Tensor
from weightsmith.formats.model import Files, Model
from weightsmith.formats.pieces import whole
from weightsmith.storage.tree import Tree, is_safe_path


class StaleIndexError(UnfamiliarError):
    """None of an index's shards is there, as when its model has been saved again in one file."""


@dataclass(kw_only=True)
class ShardedModel(Model):
    shards: dict[str, Model]  # by path from the index's folder
    keeps_names: bool = True

    def rewrite(self, changes: Mapping[str, Tensor], name: str, *, exposed: bool = False) -> Files:
        files: Files = {}
        for path, shard in self.shards.items():
            own = {key: changes[key] for key in shard.checkpoint if key in changes}
            files |= shard.rewrite(own, path, exposed=exposed)
        has_index = posixpath.basename(self.path) not in self.shards
        return files | {name: [whole(self.tree.blob(self.path))]} if has_index else files


def is_index(head: bytes, blob: Blob) -> bool:
    is_object = head.removeprefix(b"\xef\xbb\xbf").lstrip()[:1] == b"{"
    return is_object and b'"weight_map"' in blob.head(1 << 16)


def is_stale(tree: Tree, path: str) -> bool:
    """Return whether reading the file would raise `StaleIndexError`."""
    with suppress(InputError):  # whoever opens it reports this
        return _are_gone(tree, path, set(_weight_map(tree.blob(path)).values()))
    return False


def read_index(tree: Tree, path: str, read_shard: Callable[[Tree, str], Model]) -> Model:
    """Read a sharded model. Raises `StaleIndexError` if all its shards are gone, and `InputError` if some."""
    label = tree.blob(path).label
    weight_map = _weight_map(tree.blob(path))
    files = sorted(set(weight_map.values()))
    if _are_gone(tree, path, files):
        raise StaleIndexError(
            f"{label} needs the file {files[0]!r}, which is missing, and has none of its shards. "
            "Put them in its folder, or delete it if it is left from an earlier save."
        )
    paths = {file: tree.sibling(path, file) for file in files}
    shards = {shard: read_shard(tree, shard) for shard in paths.values()}
    model = join_shards(tree, path, list(shards.values()))
    for name, file in weight_map.items():
        if not model.flaw and name not in shards[paths[file]].checkpoint:
            model.flaw = (
                f"{label} puts {name!r} in {file}, which lacks it, so the two are not from one save. "
                "Correct the index, or open one shard at a time."
            )
    return model


def join_shards(tree: Tree, path: str, parts: Sequence[Model]) -> ShardedModel:
    """Join the parts into one model. `path` is their index, or one of them."""
    tensors: dict[str, Tensor] = {}
    flaws = [part.flaw for part in parts if part.flaw]
    for part in parts:
        if repeated := part.checkpoint.keys() & tensors.keys():
            label = tree.blob(path).label
            flaws.append(f"{label}: {min(repeated)!r} is in two shards. Open one shard at a time.")
        tensors |= part.checkpoint
    folder = posixpath.join(posixpath.dirname(path), "")
    storages = {key: value for part in parts for key, value in part.storages.items()}
    return ShardedModel(
        format=parts[0].format,
        tree=tree,
        path=path,
        checkpoint=Checkpoint(
            tensors,
            {key: value for part in parts for key, value in part.checkpoint.metadata.items()},
            {key: value for part in parts for key, value in part.checkpoint.aliases.items()},
        ),
        storages=storages | {path: storages.get(path, [])},
        fixed={key: value for part in parts for key, value in part.fixed.items()},
        stored_axes={key: value for part in parts for key, value in part.stored_axes.items()},
        notes=[note for part in parts for note in part.notes],
        encodings={key: value for part in parts for key, value in part.encodings.items()},
        flaw=next(iter(flaws), None),
        shards={part.path.removeprefix(folder): part for part in parts},
    )


def _are_gone(tree: Tree, index: str, files: Iterable[str]) -> bool:
    folder = posixpath.dirname(index)
    plain = (posixpath.normpath(file.replace("\\", "/")) for file in files)
    return all(is_safe_path(file) and not tree.has(posixpath.join(folder, file)) for file in plain)


def _weight_map(blob: Blob) -> dict[str, str]:
    check_limit(blob.size, MAX_HEADER_BYTES, "size", blob.label)
    try:
        index = json.loads(blob.read_bytes())
    except (ValueError, RecursionError):
        index = None
    match index:
        case {"weight_map": dict(files)} if files and all(isinstance(file, str) for file in files.values()):
            return files
    raise InputError(f"{blob.label} is a truncated or damaged shard index. Copy or download it again.")
