"""Writing a source again with some tensors' values changed: the last step of quantising and pruning."""

import posixpath
from collections.abc import Mapping

from weightsmith.core.progress import counted, progress
from weightsmith.core.strided import transpose
from weightsmith.core.tensor import Tensor
from weightsmith.formats.model import Files, Model
from weightsmith.formats.pieces import chunks_of, whole
from weightsmith.formats.shards import ShardedModel
from weightsmith.sources.source import Source
from weightsmith.storage.locations import Location
from weightsmith.storage.outputs import Output, output_at


def output_for(source: Source, dst: Location | None, tag: str, force: bool) -> Output:
    """The output `dst`, which by default is named as the source with `_tag` added."""
    source.check()  # a folder's other checkpoints are copied unread
    if dst is None:
        if source.entry is None:
            dst = source.beside(f"{source.name}_{tag}")
        elif isinstance(source.models[0], ShardedModel):
            dst = source.beside(f"{source.name.partition('.')[0]}_{tag}")
        else:
            stem, suffix = posixpath.splitext(source.name)
            dst = source.beside(f"{stem}_{tag}{suffix}")
    return output_at(dst, force, source.inputs())


def write_changed(source: Source, model: Model, changes: Mapping[str, Tensor], output: Output) -> int:
    """Write the source with tensors of one model replaced, and return the bytes written.

    `changes` are as for `Model.rewrite`, but in the checkpoint's own axis order. A folder gives a folder with
    its other files copied, and so does a shard index.
    """
    stored = {
        name: transpose(tensor, model.stored_axes[name]) if name in model.stored_axes else tensor
        for name, tensor in changes.items()
    }
    is_folder = source.entry is None or isinstance(model, ShardedModel)
    files = model.rewrite(stored, posixpath.basename(model.path) if is_folder else output.path.name)
    if source.entry is None:
        others: Files = {p: [whole(source.tree.blob(p))] for p in source.paths() if p not in model.storages}
        folder = posixpath.dirname(model.path)
        files = others | {posixpath.join(folder, name): pieces for name, pieces in files.items()}

    with progress("Writing", sum(source.tree.blob(path).size for path in source.paths())) as advance:
        contents = {name: counted(chunks_of(pieces), advance) for name, pieces in files.items()}
        if is_folder:
            return output.write_folder(contents, source.tree.empty_folders() if source.entry is None else ())
        if len(contents) == 1:
            return output.write_file(*contents.values())
        return output.write_beside(contents)
