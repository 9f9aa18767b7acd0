"""Other libraries' exceptions, retold as ours."""

from collections.abc import Iterator
from contextlib import contextmanager

from weightsmith.core.errors import InputError, WeightsmithError
from weightsmith.onnx import runtime

_LONGEST_CAUSE = 400  # torch appends whole graphs to some messages


def cause_of(error: BaseException) -> str:
    text = runtime.cause_of(error) if type(error).__module__.startswith("onnxruntime") else str(error)
    return text.strip().partition("\n")[0][:_LONGEST_CAUSE].rstrip(". ") or type(error).__name__


@contextmanager
def explained(what: str, remedy: str, kind: type[WeightsmithError] = InputError) -> Iterator[None]:
    """A model's own code, torch, transformers and onnxruntime may each raise anything at all."""
    try:
        yield
    except (WeightsmithError, MemoryError):
        raise
    except Exception as error:
        raise kind(f"{what}: {cause_of(error)}. {remedy}") from error


def some_of(names: list[str], most: int = 8) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
