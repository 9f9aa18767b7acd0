"""A bucket or a server behind fsspec: connecting to it, and naming what went wrong."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from datetime import datetime
from threading import RLock
from typing import Any

from weightsmith.core.errors import InputError, MissingExtraError, OutputError, UsageError, WeightsmithError
from weightsmith.storage.urls import Url

_PACKAGES = {"s3": "s3fs", "gs": "gcsfs", "abfs": "adlfs", "az": "adlfs", "http": "aiohttp"}
_PACKAGES |= {"https": "aiohttp", "sftp": "paramiko", "ssh": "paramiko"}
_VERSION_FIELDS = ("etag", "generation", "mtime", "lastmodified", "last_modified", "last-modified", "created")
_OBJECT_STORES = ("s3", "gs")
_AIOHTTP_OPTIONS = {"http": "client_kwargs", "https": "client_kwargs", "gs": "session_kwargs"}
_ONE_AT_A_TIME = RLock()


@dataclass(frozen=True)
class Status:
    is_folder: bool
    size: int | None
    version: str  # an ETag or a time, if the store gives one

    @staticmethod
    def of(info: Mapping[str, Any]) -> "Status":
        fields = {key.lower(): value for key, value in info.items() if value}
        version = next((fields[key] for key in _VERSION_FIELDS if key in fields), "")
        if isinstance(version, datetime):  # some backends give a number in listings, and this otherwise
            version = version.timestamp()
        return Status(info["type"] == "directory", info.get("size"), str(version).strip('"'))


class RemoteStore:
    """The store that holds a URL. Its failures are raised as `error`."""

    def __init__(self, url: Url, error: type[InputError | OutputError] = InputError) -> None:
        self.fs = _connect(url)
        self.has_objects = url.store[0] in _OBJECT_STORES  # no real folders, and uploads that are atomic
        self.pins_versions = url.store[0] == "s3"  # an open file refuses to read from its successor
        self._error = error
        # A backend that is not asynchronous has one connection for all threads.
        self._turn = nullcontext() if self.fs.async_impl else _ONE_AT_A_TIME

    def key(self, url: Url) -> str:
        """Return what the backend calls `url`."""
        return str(self.fs._strip_protocol(url.reveal()))

    def status(self, url: Url) -> Status | None:
        """Return what is at `url`, or None if nothing is."""
        with self.explained(url):
            try:
                return Status.of(self.fs.info(self.key(url)))
            except FileNotFoundError as error:
                if _is_missing(error):
                    return None
                raise

    def listing(self, folder: Url, depth: int | None = None) -> dict[str, Status]:
        """Return the files below a folder by path, and any marks of empty folders, which end in a slash."""
        key = self.key(folder).rstrip("/")
        with self.explained(folder):
            found = self.fs.find(key or "/", maxdepth=depth, detail=True)
        paths = {name.removeprefix(key).removeprefix("/"): Status.of(info) for name, info in found.items()}
        return {path: status for path, status in paths.items() if path}

    @contextmanager
    def explained(self, url: Url) -> Iterator[None]:
        """Guard a call of the backend. Its errors may quote credentials, and so are not chained to ours."""
        try:
            with self._turn:
                yield
        except (WeightsmithError, MemoryError):
            raise
        except Exception as error:  # each backend lets through those of its own client
            verb = "written" if self._error is OutputError else "read"
            raise self._error(f"{url} cannot be {verb}: {url.scrub(_diagnosis(error))}") from None


def _connect(url: Url) -> Any:
    import fsspec

    if url.scheme not in fsspec.available_protocols() and url.scheme not in fsspec.registry:
        raise UsageError(f"{url} names no kind of store that fsspec knows. Check the part before ://.")
    try:
        backend = fsspec.get_filesystem_class(url.scheme)
    except ImportError as error:
        package = _PACKAGES.get(url.store[0])
        remedy = f"{package}. Run: pip install {package}" if package else f"a backend. {error}"
        raise MissingExtraError(f"{url} needs {remedy}") from None
    if url.login and not url.is_web and url.login in backend._strip_protocol(url.reveal()):
        raise UsageError(f"{url} cannot take credentials in the URL. Put them in the environment.")
    try:
        options = backend._get_kwargs_from_urls(url.reveal())
        if url.is_web and url.query:
            options["encoded"] = True  # a signature covers the exact spelling
        options |= _defaults(url, fsspec.config.apply_config(backend, {}))
        # Not `url_to_fs`, for which `::` in a file's name would lead to another store.
        return backend(**options, use_listings_cache=False)
    except Exception as error:
        raise InputError(f"{url} cannot be reached: {url.scrub(_diagnosis(error))}") from None


def _defaults(url: Url, configured: dict[str, Any]) -> dict[str, Any]:
    """Return our defaults for the backend's options, under what the user has `configured` for fsspec."""
    if url.store[0] == "s3":  # Cloudflare R2 refuses parts of unequal sizes
        return {"fixed_upload_size": configured.get("fixed_upload_size", True)}
    if session := _AIOHTTP_OPTIONS.get(url.store[0]):  # by itself, aiohttp ignores http_proxy
        return {session: {"trust_env": True, **configured.get(session, {})}}
    return {}


def _origin(error: BaseException) -> BaseException:
    """Return the real failure, which fsspec's HTTP backend reports as a missing file."""
    cause = error.__cause__
    is_disguised = isinstance(error, FileNotFoundError) and type(cause).__module__.startswith("aiohttp")
    return cause if cause and (is_disguised or isinstance(cause, TimeoutError)) else error


def _http_status(error: BaseException) -> int:
    status = getattr(_origin(error), "status", None)
    return status if isinstance(status, int) else 0


def _is_missing(error: BaseException) -> bool:
    return isinstance(_origin(error), FileNotFoundError) or _http_status(error) in (404, 410)


def _is_refused(error: BaseException) -> bool:
    return (
        isinstance(error, PermissionError)
        or _http_status(error) in (401, 403)
        or "Credentials" in type(error).__name__
    )


def _diagnosis(error: Exception) -> str:
    origin = _origin(error)
    if status := _http_status(error):
        cause = f"the server answered {status}"
    elif type(origin).__name__ == "TooManyRedirects":  # whose own message is empty
        cause = "it is redirected round a loop"
    else:
        cause = str(origin).strip().partition("\n")[0].rstrip(".") or type(origin).__name__
    if _is_refused(error):
        return f"{cause}. Check the credentials and what they allow."
    if _is_missing(error):
        return f"{cause}. Check that it exists."
    is_lasting = isinstance(error, ValueError | NotImplementedError)  # such as a server that has no ranges
    return f"{cause}." if is_lasting else f"{cause}. Check the connection, and try again."
