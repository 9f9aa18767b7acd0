"""Models on the Hugging Face Hub, named `hf://owner/repo[@revision][/path]` and read through its cache."""

import posixpath
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import unquote

from weightsmith.core.blob import Blob
from weightsmith.core.errors import InputError
from weightsmith.storage.local import FileBlob, LocalTree
from weightsmith.storage.tree import Tree
from weightsmith.storage.urls import redact

_ADDRESS = re.compile(r"hf://([^/@]+/[^/@]+)(?:@(refs/[^/]+/[^/]+|[^/]+))?(?:/(.*?))?/?")
# Repositories often hold the same weights again for other frameworks.
_COPY = re.compile(r".*\.(bin|bin\.index\.json|ckpt|gguf|h5|mlmodel|msgpack|onnx|onnx_data|ot|pth?|tflite)")


class HubTree(Tree):
    """A folder of a repository at one commit. A file is downloaded when it is first opened."""

    def __init__(self, repo: str, commit: str, folder: str, files: list[str]) -> None:
        self.label = posixpath.join(f"hf://{repo}", folder).rstrip("/")
        self._repo = repo
        self._commit = commit
        self._folder = folder
        prefix = posixpath.join(folder, "")
        self._files = sorted(file.removeprefix(prefix) for file in files if file.startswith(prefix))
        self._blobs: dict[str, Blob] = {}

    def address(self, path: str | None) -> str:
        """An address of this folder, or of a file in it, that stays true when the repository changes."""
        return posixpath.join(f"hf://{self._repo}@{self._commit}", self._folder, path or "").rstrip("/")

    def copies(self) -> list[str]:
        """What `paths` leaves out: the weights in other formats, where there is a safetensors model."""
        if not any(name in self._files for name in ("model.safetensors", "model.safetensors.index.json")):
            return []
        folders = {posixpath.dirname(file) for file in self._files if file.endswith(".safetensors")}
        exports = ("onnx", "openvino", "coreml", "original")
        return [
            file
            for file in self._files
            if _COPY.fullmatch(file) and (posixpath.dirname(file) in folders or file.startswith(exports))
        ]

    def paths(self) -> list[str]:
        return sorted(set(self._files) - set(self.copies()))

    def has(self, path: str) -> bool:
        return path in self._files

    def blob(self, path: str) -> Blob:
        if path not in self._blobs:
            self._blobs[path] = FileBlob(self.local_path(path), f"{self.label}/{path}")
        return self._blobs[path]

    def place(self, path: str) -> None:
        return None

    def local_path(self, path: str) -> Path:
        from huggingface_hub import hf_hub_download

        with _explained(f"{self.label}/{path}"):
            return Path(
                hf_hub_download(self._repo, posixpath.join(self._folder, path), revision=self._commit)
            )


def open_hub(address: str) -> tuple[HubTree, str | None]:
    """The folder that `address` names, or the folder and name of the file that it names."""
    address = redact(address)  # the Hub's token comes from its own settings
    parts = _ADDRESS.fullmatch(address)
    if parts is None:
        raise InputError(f"{address} is not a Hub address. Write hf://owner/repo[@revision][/path].")
    repo, revision, path = parts[1], parts[2] and unquote(parts[2]), parts[3] or ""
    with _explained(address):
        commit, files = _list_files(repo, revision)
    if path in files:
        return HubTree(repo, commit, posixpath.dirname(path), files), posixpath.basename(path)
    tree = HubTree(repo, commit, path, files)
    if not tree.paths():
        raise InputError(f"{address} does not exist. The repository holds: {', '.join(files[:12])}.")
    return tree, None


def _list_files(repo: str, revision: str | None) -> tuple[str, list[str]]:
    from huggingface_hub import HfApi, constants, snapshot_download

    if constants.HF_HUB_OFFLINE:
        snapshot = Path(snapshot_download(repo, revision=revision, local_files_only=True))
        return snapshot.name, LocalTree(snapshot).paths()
    info = HfApi().model_info(repo, revision=revision)
    return str(info.sha), [file.rfilename for file in info.siblings or ()]


@contextmanager
def _explained(address: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the Hub's client lets through those of whichever HTTP library it uses
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status in (401, 403, 404):
            cause = f"the Hub answered {status}. Check the name, or run `hf auth login` if the model is gated"
        else:
            cause = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
        raise InputError(f"{address} cannot be fetched: {redact(cause)}.") from None
