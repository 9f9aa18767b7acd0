"""A model as it lies in its files: its tensors, where their bytes are, and how to replace them."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from weightsmith.codecs.records import Record
from weightsmith.core.blob import Blob
from weightsmith.core.checkpoint import Checkpoint
from weightsmith.core.dtypes import DTYPES, Array, DType, bits_of
from weightsmith.core.errors import InputError
from weightsmith.core.strided import transpose
from weightsmith.core.tensor import StoredTensor, Tensor, map_values
from weightsmith.formats.pieces import Piece, splice
from weightsmith.formats.table import Format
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
    record: Record | None = None  # that its rows are made of, if they are quantised

    @staticmethod
    def of(name: str, tensor: StoredTensor) -> "Storage":
        if tensor.big_endian or bits_of(tensor.dtype) < 8:
            return Storage(name, tensor.offset, DTYPES["uint8"], (tensor.nbytes,))
        return Storage(name, tensor.offset, tensor.dtype, tensor.shape)


@dataclass(frozen=True, slots=True)
class Encoding:
    """How a file holds a tensor that is not a plain array there."""

    form: Literal["quantised", "sparse", "meta", "unknown"]
    dtype: str  # the format's own name for the type, such as Q4_0
    size: int  # in bytes


@dataclass(frozen=True, slots=True)
class Slice:
    """Where one rank's tensor lies in the whole."""

    shape: tuple[int, ...]  # of the whole
    offsets: tuple[int, ...] | None  # None if it is no box of the whole, such as one term of a sum
    rank: int
    ranks: int  # that share it


class UnreadableTensor(Tensor):
    """A tensor that can only be listed."""

    def __init__(self, dtype: DType, shape: Iterable[int], why: str) -> None:
        super().__init__(dtype, shape)
        self.why = why

    def read(self, start: int, stop: int) -> Array:
        raise InputError(self.why)


@dataclass(kw_only=True)
class Model(ABC):
    """One checkpoint in the files of a tree.

    `storages` has an entry for each of the model's files, `path` among them: its storages, disjoint and in
    file order. `fixed` gives, for each tensor that `rewrite` cannot replace, the reason. `stored_axes` gives,
    for each tensor that the file holds transposed, the order of its axes there, outermost first.

    A model with a `flaw` is not damaged, but its values cannot all be had or trusted. It can be listed and
    packed losslessly, and any other use fails with that message.
    """

    format: Format
    tree: Tree
    path: str  # the file that names the others: an index, a graph, or the only one
    checkpoint: Checkpoint
    storages: Mapping[str, Sequence[Storage]]
    fixed: Mapping[str, str] = field(default_factory=dict)
    stored_axes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)  # what the reader passed over, a sentence each
    encodings: Mapping[str, Encoding] = field(default_factory=dict)
    flaw: str | None = None
    part: str | None = None  # if the content shows that this is not a whole model: what to say after its name
    slices: Mapping[str, Slice] = field(default_factory=dict)  # of the tensors that are a rank's share
    keeps_names: bool = False  # its files cannot be renamed, so a rewrite needs a folder of its own

    @property
    def label(self) -> str:
        return self.tree.blob(self.path).label

    @property
    def file_bytes(self) -> int:
        return sum(self.tree.blob(path).size for path in self.storages)

    def as_stored(self, name: str, tensor: Tensor) -> Tensor:
        """Return values for the tensor `name`, with their axes in the file's order."""
        return transpose(tensor, self.stored_axes.get(name, range(tensor.ndim)))

    def tensors_by_node(self) -> Mapping[str, set[str]]:
        """Return for each node of a graph, the names of the tensors that it reads."""
        return {}

    def require_flawless(self) -> None:
        if self.flaw:
            raise InputError(self.flaw)

    def require_graph(self, purpose: str, remedy: str = "") -> None:
        """Refuse a model that holds only weights. `purpose` is what needs the graph, such as a flag."""
        if not self.format.has_graph:
            raise InputError(
                f"{purpose} needs an ONNX model, and {self.label} is a {self.format} file, which has no "
                f"graph. Make one with `weightsmith export`{remedy and f', or {remedy}'}."
            )

    @abstractmethod
    def rewrite(self, changes: Mapping[str, Tensor], name: str, *, exposed: bool = False) -> Files:
        """Return the model's files with some tensors' values replaced, and all else kept that can be.

        `changes` is keyed by names of `checkpoint.distinct()` that are not `fixed`. Each keeps its dtype and
        shape, and is given in the file's order: transposed by its `stored_axes`. The main file is to be
        called `name`; if that is a new name, the files that it refers to get names made from it, so that the
        result can lie beside the original.

        A change appears among the pieces as the very object that was given, or as `Window`s of it, wherever
        the file holds plain little-endian values. With `exposed`, compressed or varint values become plain to
        make that so.
        """


def trailing_bytes(file: Blob, end: int) -> str | None:
    """Return the flaw of a file that goes on after its last tensor, in a format that allows nothing there."""
    if end == file.size:
        return None
    return (
        f"{file.label} has {file.size - end:,} trailing bytes after the last tensor, which its format does "
        f"not allow. If they are only padding or a signature, cut a copy to {end:,} bytes to use it."
    )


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
