"""`--inputs`: an npz keyed by input name whose first axis counts samples, or a folder of such files."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from weightsmith.core.dtypes import Array, is_float, is_integer
from weightsmith.core.errors import InputError
from weightsmith.core.tensor import Tensor
from weightsmith.formats.model import Model
from weightsmith.formats.registry import read_model
from weightsmith.onnx.running import ModelInput, Session
from weightsmith.sources.source import open_source
from weightsmith.storage.locations import Location


@dataclass(frozen=True)
class Batch:
    """Inputs for one run. The first `count` of its `size` samples are real: the rest fill a fixed batch."""

    feeds: dict[str, Array]
    count: int
    size: int

    def trim(self, values: Array) -> Array:
        """An output without the part that came from filling, where its first axis follows the samples."""
        if self.count == self.size or values.ndim == 0 or len(values) % self.size:
            return values
        return values[: len(values) // self.size * self.count]


@dataclass(frozen=True)
class _File:
    label: str
    count: int
    batch_size: int | None  # if the models fix it
    batched: dict[str, Tensor]  # the first axis is the model's batch axis
    stacked: dict[str, Tensor]  # each sample is a whole input, so there is one axis more than the model has
    settings: dict[str, Tensor]  # the same for every sample


class Samples:
    """The samples at a location, checked against the models that are to run on them, and read on demand."""

    def __init__(self, location: Location, *sessions: Session) -> None:
        files = _open_files(location)
        self._inputs = [each for session in sessions for each in session.inputs]
        self._files = [_fit(file, sessions) for file in files]
        self.count = sum(file.count for file in self._files)
        taken = {each.name for each in self._inputs}
        self.unused = sorted({name for file in files for name in file.checkpoint} - taken)

    def batches(self, size: int = 1) -> Iterator[Batch]:
        """Every sample once, `size` at a time unless a model fixes that. A batch never spans files."""
        for file in self._files:
            step = file.batch_size or size
            for start in range(0, file.count, step):
                stop = min(start + step, file.count)
                rows = np.arange(file.batch_size or stop - start) % (stop - start)
                feeds = {name: _read(tensor, start, stop)[rows] for name, tensor in file.batched.items()}
                feeds |= {name: _read(tensor, start, stop)[0, ...] for name, tensor in file.stacked.items()}
                feeds |= {name: tensor.numpy() for name, tensor in file.settings.items()}
                for expected in self._inputs:
                    _check_values(file.label, expected, feeds[expected.name])
                yield Batch(feeds, stop - start, len(rows))


def _open_files(location: Location) -> list[Model]:
    source = open_source(location)
    if source.entry:
        return source.models
    paths = [path for path in source.paths() if path.lower().endswith(".npz")]
    if not paths:
        raise InputError(f"{source.label} holds no .npz file. Save inputs with numpy.savez, by input name.")
    return [read_model(source.tree, path) for path in paths]


def _read(tensor: Tensor, start: int, stop: int) -> Array:
    sample = tensor.shape[1:]
    return tensor.read(start * math.prod(sample), stop * math.prod(sample)).reshape(stop - start, *sample)


def _fit(file: Model, sessions: Sequence[Session]) -> _File:
    batched: dict[str, Tensor] = {}
    stacked: dict[str, Tensor] = {}
    settings: dict[str, Tensor] = {}
    sizes: set[int] = set()
    for session in sessions:
        for expected in session.inputs:
            tensor = _array_for(file, session, expected)
            if _is_setting(tensor, expected, session.inputs):
                settings[expected.name] = tensor
            elif expected.shape is None:  # one value for each sample is taken to be a scalar input
                (stacked if tensor.ndim == 1 else batched)[expected.name] = tensor
            elif tensor.ndim and _agree(tensor.shape[1:], expected.shape[1:]):
                batched[expected.name] = tensor
                sizes |= {axis for axis in expected.shape[:1] if isinstance(axis, int)}
            elif _agree(tensor.shape[1:], expected.shape):
                stacked[expected.name] = tensor
            else:
                raise _misfit(file, session, expected, tensor)
    sizes |= {1} if stacked else set()
    if len(sizes) > 1:
        raise InputError(
            f"{file.label} cannot be split into batches: the models' inputs fix different batch sizes, "
            f"{' and '.join(map(str, sorted(sizes)))}. Export with a free first axis, or give every array "
            "an extra first axis that counts runs."
        )
    counts = {name: tensor.shape[0] for name, tensor in (batched | stacked).items()}
    if len(set(counts.values())) > 1 or 0 in counts.values():
        listed = ", ".join(f"{name!r} has {count:,}" for name, count in counts.items())
        raise InputError(
            f"{file.label}: the first axis counts samples, and each array needs the same number, at least "
            f"one, but {listed}."
        )
    count = max(counts.values(), default=1)
    return _File(file.label, count, max(sizes, default=None), batched, stacked, settings)


def _array_for(file: Model, session: Session, expected: ModelInput) -> Tensor:
    if expected.name not in file.checkpoint:
        raise InputError(
            f"{file.label} has no array {expected.name!r}: it holds "
            f"{', '.join(map(repr, list(file.checkpoint)[:12])) or 'nothing'}. {session.label} takes "
            f"{', '.join(map(str, session.inputs))}. Save each array under its input's name."
        )
    tensor = file.checkpoint[expected.name]
    # Integers for a float input are most likely pixels that were never scaled, so they are not cast.
    same_kind = any(kind(tensor.dtype) and kind(expected.dtype) for kind in (is_float, is_integer))
    if not (same_kind or tensor.dtype in (expected.dtype, np.dtype(bool))):
        raise _misfit(file, session, expected, tensor)
    return tensor


def _is_setting(tensor: Tensor, expected: ModelInput, inputs: Sequence[ModelInput]) -> bool:
    """Whether this is a scalar, or a vector of a fixed length that is not the batch's, like a noise scale."""
    if tensor.ndim == 0:
        return expected.shape is None
    batch_axes = [each.shape[:1] for each in inputs if each.shape and len(each.shape) > 1]
    return (
        tensor.ndim == 1
        and tensor.shape == expected.shape
        and bool(batch_axes)
        and (tensor.shape not in batch_axes)
    )


def _agree(shape: tuple[int, ...], declared: tuple[int | str, ...]) -> bool:
    return len(shape) == len(declared) and all(
        isinstance(wanted, str) or length == wanted for length, wanted in zip(shape, declared, strict=True)
    )


def _misfit(file: Model, session: Session, expected: ModelInput, tensor: Tensor) -> InputError:
    return InputError(
        f"{file.label}: {expected.name!r} is {tensor.dtype} {list(tensor.shape)}, but {session.label} takes "
        f"{expected}. Save it in that form, with the first axis counting samples."
    )


def _check_values(label: str, expected: ModelInput, values: Array) -> None:
    if is_float(values.dtype) and np.isnan(values).any():
        raise InputError(f"{label}: {expected.name!r} holds NaN. Remove or repair those samples.")
    if is_integer(values.dtype) and (values.astype(expected.dtype) != values).any():
        raise InputError(f"{label}: {expected.name!r} holds values that do not fit in {expected.dtype}.")
