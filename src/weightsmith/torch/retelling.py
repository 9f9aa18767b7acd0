"""What torch, transformers and a model's own code have to say, retold as our errors or held back."""

from collections.abc import Iterator
from contextlib import contextmanager

from weightsmith.core.errors import InputError, WeightsmithError

_LONGEST_CAUSE = 400


@contextmanager
def explained(what: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except (WeightsmithError, MemoryError):
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0][:_LONGEST_CAUSE].rstrip(". ") or type(error).__name__
        raise InputError(f"{what}: {cause}. {remedy}") from error


@contextmanager
def quietly() -> Iterator[None]:
    """Hold back transformers' own bars and tables: the report says what they would."""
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
