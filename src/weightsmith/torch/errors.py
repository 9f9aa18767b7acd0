"""Turning the errors of torch, transformers and a model's own code into ours, and silencing their logs."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from weightsmith.core.errors import InputError, MissingExtraError, WeightsmithError, first_line

_ASIDE = re.compile(r"Please feel free|\[Caused by")  # torch appends whole graphs to some messages
_NO_MEMORY = re.compile(r"(?i)can(no|')t allocate memory|bad_alloc")


def cause_of(error: Exception) -> str:
    text = str(error)
    if type(error).__module__.startswith("onnxruntime"):
        from weightsmith.onnx.graph import loader  # the torch extra alone does not bring it

        text = loader.cause_of(error)
    return first_line(_ASIDE.split(text)[0]) or type(error).__name__


@contextmanager
def explained(what: str, remedy: str, kind: type[WeightsmithError] = InputError) -> Iterator[None]:
    """Re-raise any foreign error as `kind`, saying `what` failed, why, and the `remedy`."""
    try:
        yield
    except (WeightsmithError, MemoryError):
        raise
    except ImportError as error:
        raise MissingExtraError(f"{what}: {cause_of(error).partition('. ')[0]}. Install it.") from error
    except Exception as error:
        if _NO_MEMORY.search(str(error)):
            raise MemoryError from error
        raise kind(f"{what}: {cause_of(error)}. {remedy}") from error


@contextmanager
def quietly() -> Iterator[None]:
    """Silence transformers' progress bars and warnings, whose content our report gives."""
    from transformers.utils import logging

    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()
