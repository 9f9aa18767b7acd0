"""Sharded models: a JSON index whose `weight_map` names the file that holds each tensor."""

import json
import posixpath
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from weightsmith.core.blob import Blob
from weightsmith.core.checkpoint import Checkpoint
from weightsmith.core.errors import InputError
from weightsmith.core.limits import MAX_HEADER_BYTES, check_limit
from weightsmith.core.tensor import Tensor
from weightsmith.formats.model import Files, Model
from weightsmith.formats.pieces import whole
from weightsmith.storage.tree import Tree

INDEX_SUFFIX = ".index.json"


@dataclass(kw_only=True)
class ShardedModel(Model):
    shards: dict[str, Model]  # by path from the index's folder

    def rewrite(self, changes: Mapping[str, Tensor], name: str, *, exposed: bool = False) -> Files:
        """Shards keep their names, so the result needs a folder of its own."""
        files: Files = {}
        for path, shard in self.shards.items():
            own = {key: changes[key] for key in shard.checkpoint if key in changes}
            files |= shard.rewrite(own, path, exposed=exposed)
        return files | {name: [whole(self.tree.blob(self.path))]}


def is_index(head: bytes, blob: Blob) -> bool:
    is_object = head.removeprefix(b"\xef\xbb\xbf").lstrip()[:1] == b"{"
    return is_object and b'"weight_map"' in blob.read(0, min(blob.size, 1 << 16))


def read_index(tree: Tree, path: str, read_shard: Callable[[Tree, str], Model]) -> Model:
    label = tree.blob(path).label
    weight_map = _weight_map(tree.blob(path))
    paths = {name: tree.sibling(path, name) for name in sorted(set(weight_map.values()))}
    shards = {shard: read_shard(tree, shard) for shard in paths.values()}
    for name, file in weight_map.items():
        if name not in shards[paths[file]].checkpoint:
            raise InputError(f"{label} puts {name!r} in {file}, which lacks it. Download the model again.")
    tensors: dict[str, Tensor] = {}
    for shard in shards.values():
        if repeated := shard.checkpoint.keys() & tensors.keys():
            raise InputError(f"{label}: {min(repeated)!r} is in two shards. Open one shard at a time.")
        tensors |= shard.checkpoint
    parts = list(shards.values())
    folder = posixpath.join(posixpath.dirname(path), "")
    return ShardedModel(
        format=parts[0].format,
        tree=tree,
        path=path,
        checkpoint=Checkpoint(
            tensors,
            {key: value for part in parts for key, value in part.checkpoint.metadata.items()},
            {key: value for part in parts for key, value in part.checkpoint.aliases.items()},
        ),
        storages={key: value for part in parts for key, value in part.storages.items()} | {path: []},
        fixed={key: value for part in parts for key, value in part.fixed.items()},
        stored_axes={key: value for part in parts for key, value in part.stored_axes.items()},
        notes=[note for part in parts for note in part.notes],
        shards={shard.removeprefix(folder): model for shard, model in shards.items()},
    )


def _weight_map(blob: Blob) -> dict[str, str]:
    check_limit(blob.size, MAX_HEADER_BYTES, "size", blob.label)
    try:
        index = json.loads(blob.read(0, blob.size))
    except (ValueError, RecursionError):
        index = None
    match index:
        case {"weight_map": dict(files)} if files and all(isinstance(file, str) for file in files.values()):
            return files
    raise InputError(f"{blob.label} is a truncated or damaged shard index. Copy or download it again.")
