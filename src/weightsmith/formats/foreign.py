"""Sound files in formats that Weightsmith does not read: what each is, and how to get at its weights."""

import posixpath
import tarfile

from weightsmith.core.blob import Blob
from weightsmith.core.errors import InputError
from weightsmith.formats.pytorch.tarred import is_tar, member_offsets
from weightsmith.formats.zip.directory import read_directory
from weightsmith.formats.zip.records import LOCAL_MAGIC


def _unread(what: str, remedy: str = "Save the weights as safetensors or npz") -> str:
    return f"is {what}, which Weightsmith does not read. {remedy}."


_NEMO = _unread("a NeMo archive", "Extract it with tar, and open the weights inside")
_EXPORTED = _unread("a torch.export archive (.pt2)", "Save `torch.export.load(path).state_dict` with torch")
_GGML = _unread("a GGML file, from before GGUF", "Use the model that it was made from")
# By the name of a member of a zip or tar file.
_ARCHIVES = {
    "model_config.yaml": _NEMO,
    "model_weights.ckpt": _NEMO,
    "archive_format": _EXPORTED,
    "serialized_exported_program.json": _EXPORTED,
    "extern_modules": _unread("a torch.package archive", "Load it, and save the model's state_dict"),
    "model.weights.h5": _unread("a Keras archive"),
}
# By an offset and the bytes there.
_MAGIC = {
    (0, b"\x89HDF"): _unread("an HDF5 file"),
    (4, b"TFL3"): _unread("a TensorFlow Lite model"),
    (4, b"ET12"): _unread("an ExecuTorch program"),
    (4, b"ORTM"): _unread("an ONNX Runtime model (.ort)", "Use the ONNX model that it was made from"),
    **{(0, magic): _GGML for magic in (b"lmgg", b"fmgg", b"tjgg")},
}
_COMPRESSED = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"\xfd7zXZ": "xz", b"BZh": "bzip2"}
_PICKLES = tuple(b"\x80%c" % protocol for protocol in range(2, 6))


def foreign_model(head: bytes, blob: Blob) -> str | None:
    """Return what follows the file's name in a message, if it is a model in a format that we know of."""
    if head.startswith(b"\x1f\x8b") and blob.label.lower().endswith(".nemo"):  # early ones are compressed
        return _NEMO
    names = {posixpath.basename(name) for name in _members(head, blob) or ()}
    by_magic = (text for (at, magic), text in _MAGIC.items() if head.startswith(magic, at))
    return next(by_magic, None) or next((text for name, text in _ARCHIVES.items() if name in names), None)


def foreign_container(head: bytes, blob: Blob) -> str | None:
    """Return what follows the file's name in a message, if it is of a kind that may hold anything."""
    if _members(head, blob) is not None:
        return f"is a {'tar' if is_tar(head) else 'zip'} file that is no checkpoint. Extract it first."
    if head.startswith(_PICKLES) and blob.read(blob.size - 1, 1) == b".":
        return _unread("a pickle that torch.save did not make")
    tool = next((tool for magic, tool in _COMPRESSED.items() if head.startswith(magic)), None)
    return tool and f"is compressed with {tool}. Decompress it first."


def _members(head: bytes, blob: Blob) -> list[str] | None:
    """Return the names in a zip file or the first few in a tar file, if the file is whole."""
    if is_tar(head):
        end = bytes(tarfile.BLOCKSIZE)
        is_whole = blob.size % len(end) == 0 and blob.read(blob.size - len(end), len(end)) == end
        return list(member_offsets(blob)) if is_whole else None
    try:
        return [m.name for m in read_directory(blob).members] if head.startswith(LOCAL_MAGIC) else None
    except InputError:
        return None
