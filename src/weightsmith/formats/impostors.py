"""Files that are taken for weights and are something else."""

from weightsmith.core.blob import Blob
from weightsmith.core.errors import InputError, UnfamiliarError
from weightsmith.formats.foreign import foreign_container, foreign_model
from weightsmith.formats.pytorch.tarred import is_tar
from weightsmith.formats.table import FORMATS, SURE_SUFFIXES
from weightsmith.storage.rules import ARCHIVE_SUFFIX


def not_weights(head: bytes, blob: Blob, path: str) -> InputError:
    """Return an error that says what a file of no known format is instead, and what to do."""
    if sound := foreign_model(head, blob) or foreign_container(head, blob):
        return UnfamiliarError(f"{blob.label} {sound}")
    if failure := _failed_download(head):
        return InputError(f"{blob.label} {failure}")
    formats = f"Weightsmith reads {', '.join(format.name for format in FORMATS)} and its own archives."
    if path.lower().endswith((*SURE_SUFFIXES, ARCHIVE_SUFFIX)):
        return InputError(f"{blob.label} is not a weight file, or is damaged. {formats}")
    return UnfamiliarError(f"{blob.label} is not a weight file in a known format. {formats}")


def _failed_download(head: bytes) -> str | None:
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if not head:
        return "is empty. The download or the save did not finish: do it again."
    if text.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the weights. Run `git lfs pull` in its repository."
    if text.startswith(b"<") and any(tag in text for tag in (b"html", b"<head", b"<body")):
        return "is an HTML page, not the weights. Download it again, from the link to the file itself."
    if text.startswith(b'{"error') or (text.startswith(b"<?xml") and b"<error" in text):
        return "is a server's reply, not the weights. Read it for the cause, and download the file again."
    if head.startswith(b"PK") or is_tar(head):
        return f"is a truncated {'tar' if is_tar(head) else 'zip'} file. Copy or download it again."
    if len(head) < 10:
        return f"is truncated: it has only {len(head)} bytes. Copy or download it again."
    return None
