"""A model as it lies in its files: its tensors, where their bytes are, and how to replace them."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from weightsmith.core.checkpoint import Checkpoint
from weightsmith.core.dtypes import DTYPES, DType, bits_of
from weightsmith.core.tensor import StoredTensor, Tensor, map_values
from weightsmith.formats.pieces import Piece, splice
from weightsmith.storage.tree import Tree

# Files by their paths from the model's folder, with the index or graph last.
Files: TypeAlias = dict[str, Iterable[Piece]]


@dataclass(frozen=True, slots=True)
class Storage:
    """A range of a file that holds an array of whole-byte, little-endian elements.

    `name` is that of a tensor that lies in it. All of a file outside its storages is its skeleton.
    """

    name: str
    offset: int
    dtype: DType
    shape: tuple[int, ...]

    @staticmethod
    def of(name: str, tensor: StoredTensor) -> "Storage":
        if tensor.big_endian or bits_of(tensor.dtype) < 8:
            return Storage(name, tensor.offset, DTYPES["uint8"], (tensor.nbytes,))
        return Storage(name, tensor.offset, tensor.dtype, tensor.shape)


@dataclass(kw_only=True)
class Model(ABC):
    """One checkpoint in the files of a tree.

    `storages` has an entry for each of the model's files, `path` among them: its storages, disjoint and in
    file order. `fixed` gives, for each tensor that `rewrite` cannot replace, the reason. `stored_axes` gives,
    for each tensor that the file holds transposed, the order of its axes there, outermost first.
    """

    format: str
    tree: Tree
    path: str  # the file that names the others: an index, a graph, or the only one
    checkpoint: Checkpoint
    storages: Mapping[str, Sequence[Storage]]
    fixed: Mapping[str, str] = field(default_factory=dict)
    stored_axes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)  # what the reader passed over, a sentence each

    @property
    def label(self) -> str:
        return self.tree.blob(self.path).label

    @property
    def file_bytes(self) -> int:
        return sum(self.tree.blob(path).size for path in self.storages)

    @abstractmethod
    def rewrite(self, changes: Mapping[str, Tensor], name: str, *, exposed: bool = False) -> Files:
        """The model's files with some tensors' values replaced, and nothing else changed but what must be.

        `changes` is keyed by names of `checkpoint.distinct()` that are not `fixed`. Each keeps its dtype and
        shape, and is given in the file's order: transposed by its `stored_axes`. The main file is to be
        called `name`; if that is a new name, the files that it refers to get names made from it, so that the
        result can lie beside the original.

        A change appears among the pieces as the very object that was given, wherever the file holds plain
        little-endian values. With `exposed`, compressed or varint values become plain to make that so.
        """


@dataclass(kw_only=True)
class FlatModel(Model):
    """A model in one file with no checksums, so that values are replaced where they lie."""

    places: Mapping[str, StoredTensor]

    def rewrite(self, changes: Mapping[str, Tensor], name: str, *, exposed: bool = False) -> Files:
        edits = []
        for key, tensor in changes.items():
            place = self.places[key]
            piece = map_values(tensor, lambda values: values.byteswap()) if place.big_endian else tensor
            edits.append((place.offset, place.nbytes, piece))
        return {name: splice(self.tree.blob(self.path), edits)}
