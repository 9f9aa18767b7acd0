"""The ways to name a model on the Hugging Face Hub."""

import re
from typing import NamedTuple
from urllib.parse import quote, unquote

from weightsmith.core.errors import InputError
from weightsmith.storage.tree import is_safe_path
from weightsmith.storage.urls import redact

SCHEME = "hf://"

# A `resolve` link is a file like any other on the web, and is read by ranges.
_PAGE = re.compile(
    r"https?://(?:www\.)?(?:huggingface|hf)\.co/"
    r"(?!(?:datasets/|spaces/)?(?:[^/]+/){1,2}(?:resolve|raw)/)([^?#]+).*"
)
_IN_CACHE = re.compile(r"\bmodels--(?:([\w.-]+?)--)?([\w.-]+)[/\\]snapshots\b")
_ADDRESS = re.compile(
    r"(?:models/)?(?P<repo>[^/@]+/[^/@]+)"
    r"(?:(?:@|/(?:blob|tree|resolve)/)(?P<revision>refs/[^/]+/[^/]+|[^/]+))?"
    r"(?:/(?P<path>.*?))?/?"
)


class HubAddress(NamedTuple):
    repo: str
    revision: str | None
    path: str

    @staticmethod
    def parse(location: str) -> "HubAddress":
        location = redact(location)  # the Hub's token comes from its own settings
        page = _PAGE.fullmatch(location)
        text = page[1] if page else location.removeprefix(SCHEME)
        if text.startswith(("datasets/", "spaces/")):
            raise InputError(
                f"{location} is not in a model's repository. Give the file's download link, with /resolve/."
            )
        parts = _ADDRESS.fullmatch(text)
        revision = unquote(parts["revision"]) if parts and parts["revision"] else None
        if parts is None or (revision and not is_safe_path(revision)):  # it names a file in the cache
            raise InputError(f"{location} is not a Hub address. Write hf://owner/repo[@revision][/path].")
        path = parts["path"] or ""
        return HubAddress(parts["repo"], revision, unquote(path) if page else path)

    def __str__(self) -> str:
        revision = f"@{quote(self.revision, safe='')}" if self.revision else ""
        return f"{SCHEME}{self.repo}{revision}/{self.path}".rstrip("/")


def cached_repo(path: str) -> str | None:
    """Return the Hub's name of the model that a path in its cache belongs to."""
    return "/".join(filter(None, found.groups())) if (found := _IN_CACHE.search(path)) else None


def is_hub(location: str) -> bool:
    """Return whether it is an `hf://` address, or that of a page of the Hub's site."""
    return location.startswith(SCHEME) or _PAGE.fullmatch(location) is not None
