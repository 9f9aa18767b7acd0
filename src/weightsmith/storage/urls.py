"""URLs, taken apart so that their credentials can be used and never shown."""

import posixpath
import re
from dataclasses import dataclass, field, replace
from urllib.parse import quote, unquote

from weightsmith.core.errors import UsageError

# A password may hold slashes, as AWS's do, but in `host:80/a@b` there is a port and no password.
_LOGIN = r"(?:[^/@:\s]*:(?!\d+/)[^@\s]*@|[^/@\s]*@)(?:[^/@\s]*@)*"
_URL = re.compile(rf"([A-Za-z][\w+.-]*)://({_LOGIN})?([^/?]*)(.*)", re.DOTALL)
_URL_IN_TEXT = re.compile(r"\b[A-Za-z][\w+.-]{0,30}://\S*[^\s.,:;'\")]")
_QUERY = re.compile(r"\?[\w.%-]+=")  # a key may hold a question mark
_WEB = ("http", "https")
_ALIASES = {"s3a": "s3", "gcs": "gs"}


@dataclass(frozen=True)
class Url:
    """A place in a store, with the naming half of `Path`'s interface. Only `reveal` gives its credentials."""

    scheme: str
    host: str  # or bucket
    path: str  # empty, or from a slash; never to one
    login: str = field(default="", repr=False, compare=False)  # with its @
    query: str = field(default="", repr=False, compare=False)  # with its ?

    @staticmethod
    def parse(text: str) -> "Url":
        if (parts := _URL.fullmatch(text)) is None:
            raise UsageError(f"{redact(text)} is not a plain URL. Write it as s3://bucket/path.")
        scheme, login, host, rest = parts[1].lower(), parts[2] or "", parts[3], parts[4]
        if scheme not in _WEB and ":" not in login:  # such as Azure's container@account
            login, host = "", login + host
        query = re.search(r"\?", rest) if scheme in _WEB else _QUERY.search(rest)
        end = query.start() if query else len(rest)
        return Url(scheme, host, rest[:end].rstrip("/"), login, rest[end:])

    def __str__(self) -> str:
        return f"{self.scheme}://{self.host}{self.path}"

    def __truediv__(self, path: str) -> "Url":
        return replace(self, path=f"{self.path}/{quote(path) if self.is_web else path}")

    def reveal(self) -> str:
        return f"{self.scheme}://{self.login}{self.host}{self.path}{self.query}"

    @property
    def is_web(self) -> bool:
        return self.scheme in _WEB

    @property
    def store(self) -> tuple[str, str]:
        """Equal for URLs that reach the same host or bucket."""
        return _ALIASES.get(self.scheme, self.scheme), self.host.lower()

    @property
    def parent(self) -> "Url":
        return replace(self, path=self.path.rpartition("/")[0])

    @property
    def name(self) -> str:
        return posixpath.basename(self._plain_path) or self.host

    @property
    def stem(self) -> str:
        return posixpath.splitext(self.name)[0]

    @property
    def suffix(self) -> str:
        return posixpath.splitext(self.name)[1]

    def follow(self, path: str) -> "Url":
        """Return where `path` leads from this folder. No number of `..` leaves the store."""
        target = posixpath.normpath(posixpath.join(self._plain_path, path))
        return replace(self, path="") / target.lstrip("/")

    def route_from(self, folder: "Url") -> str | None:
        """Return the relative path from `folder` to here, if both are in one store."""
        return posixpath.relpath(self._plain_path, folder._plain_path) if self.store == folder.store else None

    def scrub(self, text: str) -> str:
        """Return `text`, from a library that was given this URL, without credentials in any spelling."""
        text = redact(text)
        values = [value for value in re.findall(r"=([^&]+)", self.query) if len(value) >= 8]
        for secret in filter(None, (self.login[:-1].split(":", 1)[-1], *values)):
            text = text.replace(secret, "***").replace(unquote(secret), "***")
        return text

    @property
    def _plain_path(self) -> str:
        return posixpath.normpath("/" + (unquote(self.path) if self.is_web else self.path).lstrip("/"))


def redact(text: str) -> str:
    """Return `text` with the logins and queries of its URLs left out."""
    return _URL_IN_TEXT.sub(_without_credentials, text) if "://" in text else text


def _without_credentials(match: re.Match[str]) -> str:
    url = Url.parse(match[0])
    shown = str(url) if url.login or url.query else match[0]
    head, chain, tail = shown.partition("::")  # fsspec's way to put one URL inside another
    return head + chain + redact(tail)
