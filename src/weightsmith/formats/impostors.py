"""Files that are named like weights and are something else."""

from weightsmith.core.blob import Blob
from weightsmith.core.errors import InputError

_COMPRESSED = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"\xfd7zXZ": "xz", b"BZh": "bzip2"}


def not_weights(head: bytes, blob: Blob, formats: list[str]) -> InputError:
    """An error that says what a file of no known format is instead, and what to do."""
    return InputError(f"{blob.label} {_describe(head, formats)}")


def _describe(head: bytes, formats: list[str]) -> str:
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if not head:
        return "is empty. The download or the save did not finish: do it again."
    if text.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the weights. Run `git lfs pull` in its repository."
    if text.startswith(b"<") and any(tag in text for tag in (b"html", b"<head", b"<body")):
        return "is an HTML page, not the weights. Download it again, from the link to the file itself."
    if text.startswith((b"<?xml", b'{"error')):
        return "is a server's reply, not the weights. Read it for the cause, and download the file again."
    if head.startswith(b"\x89HDF"):
        return "is an HDF5 file, which Weightsmith does not read. Save the weights as safetensors or npz."
    if head.startswith(b"PK"):
        return "is a truncated zip file, or one that is no checkpoint. Download it again, or extract it."
    for magic, tool in _COMPRESSED.items():
        if head.startswith(magic):
            return f"is compressed with {tool}. Decompress it first."
    if len(head) < 10:
        return f"is truncated: it has only {len(head)} bytes. Copy or download it again."
    return (
        f"is not a weight file, or is damaged. Weightsmith reads {', '.join(formats)} and its own archives."
    )
