"""An ONNX model as a checkpoint, and its files with some values replaced."""

import hashlib
import posixpath
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain

from weightsmith.core.checkpoint import Checkpoint
from weightsmith.core.tensor import StoredTensor, Tensor
from weightsmith.core.units import plural
from weightsmith.formats.model import Files, Model, Storage
from weightsmith.formats.onnx import varints
from weightsmith.formats.onnx.constants import Constant, ConstantReader, External
from weightsmith.formats.onnx.graphs import Outline
from weightsmith.formats.onnx.schema import VARINT_FIELDS, TensorField
from weightsmith.formats.onnx.usage import find_readers, find_uses, usage_of
from weightsmith.formats.onnx.wire import Edit, Wire, delimited, patch, prefix
from weightsmith.formats.pieces import Piece, splice
from weightsmith.formats.table import ONNX
from weightsmith.storage.tree import Tree


@dataclass(kw_only=True)
class OnnxModel(Model):
    constants: Mapping[str, Constant]
    externals: Sequence[External]
    outline: Outline

    def tensors_by_node(self) -> Mapping[str, set[str]]:
        names = {constant: name for name, constant in self.constants.items() if name in self.checkpoint}
        readers = find_readers(self.outline).items()
        return {node: {names[each] for each in read if each in names} for node, read in readers}

    def rewrite(self, changes: Mapping[str, Tensor], name: str, *, exposed: bool = False) -> Files:
        """Patch the graph and its data files, which keep their layout. A changed file loses its checksum."""
        edits: list[Edit] = []
        replaced: dict[str, list[tuple[int, int, Piece]]] = defaultdict(list)
        for key, tensor in changes.items():
            constant = self.constants[key]
            if constant.external and isinstance(place := constant.tensor, StoredTensor):
                replaced[constant.external.path].append((place.offset, place.nbytes, tensor))
                edits += map(Edit, constant.data)
            else:
                edits += _replace_values(constant, tensor, exposed)
        is_renamed = name != posixpath.basename(self.path)
        locations = self._locations(name, is_renamed)
        for external in self.externals:
            if is_renamed:
                edits.append(_relocate(external, locations[external.path]))
            if external.checksum and external.path in replaced:
                edits.append(Edit(external.checksum))
        files: Files = {
            location: splice(self.tree.blob(path), replaced[path]) for path, location in locations.items()
        }
        return files | {name: patch(self.tree.blob(self.path), edits)}

    def _locations(self, name: str, is_renamed: bool) -> dict[str, str]:
        """Return the new path of each data file, from the graph's folder."""
        paths = [path for path in self.storages if path != self.path]
        if not is_renamed:
            folder = posixpath.join(posixpath.dirname(self.path), "")
            return {path: path.removeprefix(folder) for path in paths}
        return {path: f"{name}.data{f'.{index}' if index else ''}" for index, path in enumerate(paths)}


def read(tree: Tree, path: str) -> Model:
    wire = Wire(tree.blob(path))
    reader = ConstantReader(wire, tree, path)
    outline = Outline(wire, reader)
    constants = _named(outline)
    files = dict.fromkeys([*(external.path for external in reader.externals), path])
    storages, aliases, overlapping = _lay_out(constants, files)

    uses = find_uses(outline)
    for alias, first in aliases.items():
        uses[constants[first]] |= uses[constants[alias]]
    tensors: dict[str, Tensor] = {}
    for name, constant in constants.items():
        if name in aliases:
            tensors[name] = tensors[aliases[name]]
        elif constant.tensor is not None:
            tensors[name] = constant.tensor.with_usage(usage_of(name, constant.tensor, uses[constant]))
    fixed = {name: constant.fixed for name, constant in constants.items() if constant.fixed}
    return OnnxModel(
        format=ONNX,
        tree=tree,
        path=path,
        checkpoint=Checkpoint(tensors, outline.metadata, aliases),
        storages=storages,
        fixed=fixed | dict.fromkeys(overlapping, "overlaps another tensor"),
        notes=_note_unread([name for name in constants if name not in tensors]),
        flaw=next(_failed_checksums(wire, tree, reader.externals), None),
        constants=constants,
        externals=reader.externals,
        outline=outline,
    )


def _failed_checksums(wire: Wire, tree: Tree, externals: Sequence[External]) -> Iterator[str]:
    """Yield a message for each data file whose SHA-1 is not the recorded one. Few writers record any."""
    recorded = {(each.path, wire.pair(each.checksum)[1].lower()) for each in externals if each.checksum}
    for path, checksum in sorted(pair for pair in recorded if pair[1]):
        blob, digest = tree.blob(path), hashlib.sha1(usedforsecurity=False)
        for chunk in blob.chunks():
            digest.update(chunk.data)
        if checksum != digest.hexdigest():
            yield (
                f"{blob.label} fails the checksum that {wire.blob.label} gives for it. Copy or download both "
                "again. If the data was changed on purpose, load and save the model with the onnx package."
            )


def _named(outline: Outline) -> dict[str, Constant]:
    """Name the constants in file order. The main graph keeps a reused name, and the others get `#2`."""
    reserved = {constant.name for constant in outline.constants}
    counts: Counter[str] = Counter()
    names = {}
    for constant in sorted(outline.constants, key=lambda c: outline.constants[c] is not outline.graphs[0]):
        name = constant.name
        counts[constant.name] += 1
        if counts[constant.name] > 1 or not name:
            while (name := f"{constant.name}#{counts[constant.name]}") in reserved:
                counts[constant.name] += 1
        names[constant] = name
    return {names[constant]: constant for constant in outline.constants}


def _lay_out(
    constants: Mapping[str, Constant], files: Mapping[str, None]
) -> tuple[dict[str, list[Storage]], dict[str, str], set[str]]:
    """Return each file's storages, the ties, and the tensors that share bytes in any other way."""
    places = [
        (constant.path, name, constant.tensor)
        for name, constant in constants.items()
        if constant.path and isinstance(constant.tensor, StoredTensor) and constant.tensor.size
    ]
    storages: dict[str, list[Storage]] = {path: [] for path in files}
    aliases: dict[str, str] = {}
    overlapping: set[str] = set()
    firsts: dict[object, str] = {}
    furthest = dict.fromkeys(files, (0, ""))  # the greatest end so far, and whose it is
    for path, name, tensor in sorted(places, key=lambda place: place[2].offset):
        first = firsts.setdefault((path, tensor.offset, tensor.dtype, tensor.shape), name)
        if first != name:
            aliases[name] = first
            continue
        end, other = furthest[path]
        if tensor.offset < end:
            overlapping |= {name, other}
        else:
            storages[path].append(Storage.of(name, tensor))
        furthest[path] = max(furthest[path], (tensor.offset + tensor.nbytes, name))
    return storages, aliases, overlapping


def _note_unread(names: list[str]) -> list[str]:
    if not names:
        return []
    return [
        f"Not read: {plural(len(names), 'tensor')} of strings or of an unknown type, such as {names[0]!r}."
    ]


def _replace_values(constant: Constant, tensor: Tensor, exposed: bool) -> Iterator[Edit]:
    """Yield the edits that put new values in the old ones' field, and remove any other field of values."""
    if not tensor.size:
        return
    *others, field = constant.data
    yield from map(Edit, others)
    number, size = field.number, tensor.nbytes
    pieces: Iterator[Piece] = iter([tensor])
    if number in VARINT_FIELDS and exposed:
        number = TensorField.RAW_DATA
    elif number in VARINT_FIELDS:
        size, pieces = sum(map(len, varints.encode(tensor))), varints.encode(tensor)
    head = prefix(number, size)
    yield Edit(field, len(head) + size, chain([head], pieces))


def _relocate(external: External, location: str) -> Edit:
    pair = delimited(1, b"location") + delimited(2, location.encode(errors="surrogateescape"))
    entry = delimited(TensorField.EXTERNAL_DATA, pair)
    return Edit(external.location, len(entry), [entry])
