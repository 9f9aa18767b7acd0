"""PyTorch's files: zip, TorchScript, legacy and tar. Nothing that a pickle names is imported or called."""

from weightsmith.core.blob import Blob
from weightsmith.formats.model import Model
from weightsmith.formats.pytorch import legacy, tarred, zipped
from weightsmith.formats.pytorch.writer import write
from weightsmith.storage.tree import Tree

__all__ = ["read", "recognises", "write"]


def recognises(head: bytes, blob: Blob) -> bool:
    return legacy.recognises(head) or tarred.recognises(head, blob) or zipped.recognises(head, blob)


def read(tree: Tree, path: str) -> Model:
    blob = tree.blob(path)
    head = blob.head(tarred.HEADER_BYTES)
    if legacy.recognises(head):
        return legacy.read(tree, path)
    if tarred.recognises(head, blob):
        return tarred.read(tree, path)
    return zipped.read(tree, path)
