"""A repository of the Hub at one commit. The Hub's client owns the cache, and serves from it when offline."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from weightsmith.core.errors import InputError
from weightsmith.storage.local import LocalTree
from weightsmith.storage.urls import redact

# The client warns of a download of no files, which is its only way to cache a repository's listing alone.
logging.getLogger("huggingface_hub._snapshot_download").addFilter(
    lambda record: "No files matched allow_patterns=[]" not in record.getMessage()
)


@dataclass(frozen=True)
class Snapshot:
    repo: str
    commit: str
    sizes: dict[str, int]  # of every file, by path. A mirror may give none, and then they are 0.
    is_listed: bool  # or else `sizes` has only the files that happen to be cached
    may_be_stale: bool  # a branch or tag was looked up in the cache, as HF_HUB_OFFLINE asks

    def fetch(self, path: str) -> Path:
        """Return where the file lies in the cache, after downloading it if need be."""
        from huggingface_hub import hf_hub_download

        with _explained(f"hf://{self.repo}/{path}"):
            return Path(hf_hub_download(self.repo, path, revision=self.commit))


def snapshot_of(repo: str, revision: str | None, label: str) -> Snapshot:
    """Pin a revision to its commit and list its files, with none of them downloaded."""
    import huggingface_hub as hub
    from huggingface_hub.utils.tqdm import tqdm

    with _explained(label):
        commit = hub.HfApi().resolve_revision(repo, revision=revision).resolved
        no_bar: Any = partial(tqdm, disable=True)
        folder = Path(hub.snapshot_download(repo, revision=commit, allow_patterns=[], tqdm_class=no_bar))
        may_be_stale = hub.is_offline_mode() and revision != commit
        try:
            sizes = {file.path: file.size or 0 for file in hub.get_cached_repo_tree(repo, revision=commit)}
        except hub.errors.CachedRepoTreeNotFoundError:
            return Snapshot(repo, commit, dict.fromkeys(LocalTree(folder).paths(), 0), False, may_be_stale)
    return Snapshot(repo, commit, sizes, True, may_be_stale)


@contextmanager
def _explained(label: str) -> Iterator[None]:
    """Raise the client's errors as our own. They are not chained, as they may quote a signed URL."""
    from huggingface_hub.errors import LocalEntryNotFoundError, RevisionResolutionError

    try:
        yield
    except (LocalEntryNotFoundError, RevisionResolutionError) as error:
        cause = _cause(error.__cause__ or error)
        raise InputError(f"{label} is not in the cache, and cannot be fetched: {cause}.") from None
    except Exception as error:  # the client lets through those of its HTTP library
        raise InputError(f"{label} cannot be fetched: {_cause(error)}.") from None


def _cause(error: BaseException) -> str:
    from huggingface_hub import is_offline_mode

    status = getattr(getattr(error, "response", None), "status_code", None)
    if status in (401, 403, 404):
        return f"the Hub answered {status}. Check the name, or run `hf auth login` if the model is gated"
    if status:
        return f"the Hub answered {status}. Try again later"
    if is_offline_mode():
        return "HF_HUB_OFFLINE is set. Unset it"
    return redact(str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__)
