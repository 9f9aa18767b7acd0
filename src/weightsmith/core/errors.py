"""The errors that Weightsmith raises. A message names the file, the tensor, the cause and the remedy."""

from collections.abc import Iterator
from contextlib import contextmanager

_LONGEST_CAUSE = 400


class WeightsmithError(Exception):
    """Base of every error that bad input or a failed job raises."""

    exit_status = 1


class InputError(WeightsmithError):
    """A source is missing, damaged, past a limit, or unfit for the job."""


class UnfamiliarError(InputError):
    """A file shows no sign of damage, but holds what Weightsmith cannot read. It can still be packed."""


class NothingToDoError(InputError):
    """The model is sound, but has no tensor that the job may change."""


class OutputError(WeightsmithError):
    """An output cannot be written, or would replace something."""


class MissingExtraError(WeightsmithError):
    """The job needs an optional dependency that is not installed."""


class UsageError(WeightsmithError, ValueError):
    """An option is out of range, or options contradict each other."""

    exit_status = 2


class CheckError(WeightsmithError):
    """A check was not met, and so there is no result to report on."""

    exit_status = 3


def first_line(error: object) -> str:
    """Return what a library said went wrong, to be quoted within a sentence."""
    return str(error).strip().partition("\n")[0][:_LONGEST_CAUSE].rstrip(".: ")


@contextmanager
def system_errors_explained() -> Iterator[None]:
    """Raise an OSError that no other code has explained as a WeightsmithError. It also decorates."""
    try:
        yield
    except OSError as error:
        subject = f"{error.filename} cannot be used" if error.filename else "The job cannot go on"
        raise WeightsmithError(f"{subject}: {error.strerror or error}.") from error


@contextmanager
def naming(label: str) -> Iterator[None]:
    """Put a source's name on errors from steps that know only tensors."""
    try:
        yield
    except InputError as error:
        if label in str(error):
            raise
        raise type(error)(f"{label}: {error}") from None
