"""`--inputs`: an npz keyed by input name, a folder of such files, or a folder of images or audio."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from weightsmith.core.dtypes import Array, is_float, is_integer
from weightsmith.core.errors import InputError
from weightsmith.core.extras import require_extra
from weightsmith.core.fingerprint import hash_sample
from weightsmith.core.notes import note
from weightsmith.core.strided import transpose
from weightsmith.core.tensor import Tensor
from weightsmith.core.units import plural
from weightsmith.formats.registry import read_model
from weightsmith.onnx.runtime import audio
from weightsmith.onnx.runtime.chains import Chain, Runnable
from weightsmith.onnx.runtime.labels import (
    LABELS,
    UNCOUNTED,
    class_folders,
    class_output,
    classes_in,
    classes_of,
    is_classifier,
)
from weightsmith.onnx.runtime.sessions import ModelInput, Session
from weightsmith.sources.inputs import Inputs
from weightsmith.sources.source import open_source


@dataclass(frozen=True)
class Batch:
    """Inputs for one run. The first `count` of its `size` samples are real: the rest fill a fixed batch."""

    feeds: dict[str, Array]
    count: int
    size: int
    is_text: bool = False  # one window of it
    labels: Array | None = None  # the class of each real sample

    def trim(self, values: Any) -> Any:
        """Cut from an output the part that came from filling, where its first axis follows the samples."""
        if self.count == self.size or not getattr(values, "ndim", 0) or len(values) % self.size:
            return values
        return values[: len(values) // self.size * self.count]


class _Arrays(NamedTuple):
    label: str
    tensors: Mapping[str, Tensor]
    paths: Sequence[str] = ()  # of each sample, if it is a file of its own


class _Taker(NamedTuple):
    label: str
    inputs: Sequence[ModelInput]


@dataclass(frozen=True)
class _File:
    label: str
    count: int
    batch_size: int | None  # if the models fix it
    settings: dict[str, Tensor]  # the same for every sample
    batched: dict[str, tuple[Tensor, int]] = field(default_factory=dict)  # with the axis for the samples
    stacked: dict[str, Tensor] = field(default_factory=dict)  # each sample is a whole input

    def samples(self) -> Iterator[list[Array]]:
        """Yield the arrays that make each sample what it is."""
        tensors = [*(tensor for tensor, _ in self.batched.values()), *self.stacked.values()]
        for at in range(self.count):
            yield [_read(each, at, at + 1) for each in tensors] or [t.numpy() for t in self.settings.values()]


class Samples:
    """The samples at a location, checked against the models that are to run on them, and read on demand."""

    def __init__(self, inputs: Inputs, *sessions: Runnable, labelled: bool = False) -> None:
        """If they are to be `labelled`, a classifier's batches have whatever labels the samples come with."""
        files = _open_files(inputs, sessions[0])
        given = {name for file in files for name in file.tensors}
        self._label, self._is_text, self.held_out = str(inputs), inputs.is_text, inputs.held_out
        takers = [_Taker(session.label, session.inputs_from(given)) for session in sessions]
        self._inputs = [each for taker in takers for each in taker.inputs]
        if inputs.is_text and (other := next((i for i in self._inputs if i.name not in given), None)):
            raise InputError(f"{sessions[0].label} takes {other}, which --text cannot give. Use --inputs.")
        self._files = [_fit(file, takers) for file in files]
        self.count = sum(file.count for file in self._files)
        self._labels: list[Array] = []
        used = {each.name for each in self._inputs}
        if labelled and LABELS not in used and isinstance(sessions[0], Session):
            self._labels = self._labels_in(files, sessions[0], inputs.needs_labels)
        used |= {LABELS} if self._labels or not labelled else set()
        for name in () if inputs.made else sorted(given - used):
            note(f"The model has no input named {name!r}, so that array was not used.")
        if any(session.is_random for session in sessions):
            note("The model draws random numbers. Every run that was measured got the same ones.")

    @cached_property
    def hashes(self) -> list[int]:
        """The hash of each sample, in order."""
        return [hash_sample(arrays) for file in self._files for arrays in file.samples()]

    def require_values(self) -> None:
        """Refuse samples that are all zero, on which a model's weights make no difference."""
        arrays = (each for file in self._files for sample in file.samples() for each in sample)
        if self._inputs and not any(each.any() for each in arrays):
            raise InputError(f"{self._label} holds only zeros. Save real inputs of the model.")

    def require_variety(self) -> None:
        """Refuse samples that no choice can rest on: all zero, or copies of one."""
        self.require_values()
        if self.count > 1 and len(set(self.hashes)) == 1:
            raise InputError(
                f"The {self.count:,} samples of {self._label} are all alike. Save different, real inputs."
            )

    def batches(self, size: int = 1) -> Iterator[Batch]:
        """Yield every sample once, `size` at a time unless a model fixes that. A batch never spans files."""
        for number, file in enumerate(self._files):
            step = file.batch_size or size
            for start in range(0, file.count, step):
                stop = min(start + step, file.count)
                rows = np.arange(file.batch_size or stop - start) % (stop - start)
                feeds = {
                    name: np.ascontiguousarray(np.moveaxis(_read(tensor, start, stop)[rows], 0, axis))
                    for name, (tensor, axis) in file.batched.items()
                }
                feeds |= {name: _read(tensor, start, stop)[0, ...] for name, tensor in file.stacked.items()}
                feeds |= {name: tensor.numpy() for name, tensor in file.settings.items()}
                for expected in self._inputs:
                    _check_values(file.label, expected, feeds[expected.name])
                labels = self._labels[number][start:stop] if self._labels else None
                yield Batch(feeds, stop - start, len(rows), self._is_text, labels)

    def _labels_in(self, files: Sequence[_Arrays], session: Session, are_needed: bool) -> list[Array]:
        """Return those of each file. What may well be no labels is only noted, unless they `are_needed`."""
        paths = [path for file in files for path in file.paths]
        if not any("/" in path for path in paths) and not any(LABELS in file.tensors for file in files):
            return []
        outputs = session.run((batch := next(self.batches())).feeds)
        if (output := class_output(outputs, batch.size)) is None:
            return []
        try:
            labels = self._classes(files, paths, outputs[output].shape[1], session)
        except InputError as error:
            if are_needed or (paths and is_classifier(output, outputs[output], session.file)):
                raise
            note(f"Accuracy was not counted. {error}")
            return []
        if not labels.size:
            return []
        classes = defaultdict[int, set[int]](set)
        for key, label in zip(self.hashes, labels.tolist(), strict=False):
            classes[key] |= {label} - {UNCOUNTED}
        if unsure := [at for at, key in enumerate(self.hashes) if len(classes[key]) > 1]:
            such = paths[unsure[0]] if paths else f"number {unsure[0]:,}"
            note(f"Accuracy leaves out {len(unsure):,} samples with copies in other classes, such as {such}.")
            labels[unsure] = UNCOUNTED
        # A copy of a sample, or a further piece of a recording, would make the count look surer than it is.
        is_new = np.ones(len(labels), bool)
        for keys in filter(None, ([str(each) for each in self.hashes], paths)):
            is_new &= np.isin(range(len(keys)), np.unique(keys, return_index=True)[1])
        if not is_new.all():
            counted = plural(int((is_new & (labels != UNCOUNTED)).sum()), "sample")
            note(f"Accuracy counts {counted}: each once, and a recording by its start.")
        ends = np.cumsum([file.count for file in self._files])
        return np.split(np.where(is_new, labels, UNCOUNTED), ends[:-1])

    def _classes(self, files: Sequence[_Arrays], paths: list[str], classes: int, session: Session) -> Array:
        if paths:
            if "" in (folders := class_folders(paths)):
                note(f"Accuracy was not counted, as {paths[folders.index('')]} lies in no folder of a class.")
                return np.empty(0)
            known = classes_of(set(folders), classes, session.file, self._label)
            return np.array([known[each] for each in folders if known])
        if lacking := [file.label for file in files if LABELS not in file.tensors]:
            raise InputError(f"{lacking[0]} has no {LABELS!r}, as other files do.")
        pairs = zip(files, self._files, strict=True)
        return np.concatenate(
            [classes_in(x.tensors[LABELS].numpy(), y.count, classes, x.label) for x, y in pairs]
        )


def _open_files(inputs: Inputs, model: Runnable) -> list[_Arrays]:
    if inputs.made:
        return [_Arrays(str(inputs), each) for each in inputs.made]
    source = open_source(inputs.location)
    paths = [path for path in source.paths() if path.lower().endswith(".npz")]
    if source.entry or paths:
        files = [source.model()] if source.entry else [read_model(source.tree, path) for path in paths]
        if inputs.has_image_options:
            note("The --image options were not used, since the inputs are arrays.")
        return [_Arrays(file.label, file.checkpoint) for file in files]
    session = model.encoder if isinstance(model, Chain) else model
    visible = [path for path in source.paths() if not re.search(r"(^|/)(\.|__MACOSX/)", path)]
    sounds = [path for path in visible if path.lower().endswith(audio.SUFFIXES)]
    require_extra("onnx", "Reading images", "PIL")
    from weightsmith.onnx.pictures import SUFFIXES
    from weightsmith.onnx.runtime.images import image_tensors

    pictures = [path for path in visible if path.lower().endswith(SUFFIXES)]
    if sounds and (not pictures or audio.extractor_settings(session)):
        return [_Arrays(path, each, [path]) for path, each in audio.audio_tensors(source, sounds, session)]
    if not pictures:
        raise InputError(
            f"{source.label} holds no .npz file, image or audio. Save inputs with numpy.savez, by input name."
        )
    found = image_tensors(source, pictures, session, inputs)
    return [_Arrays(source.label, {session.inputs[0].name: each}, own) for own, each in found]


def _read(tensor: Tensor, start: int, stop: int) -> Array:
    sample = tensor.shape[1:]
    return tensor.read(start * math.prod(sample), stop * math.prod(sample)).reshape(stop - start, *sample)


def _fit(file: _Arrays, takers: Sequence[_Taker]) -> _File:
    # A file that cannot be cut into samples may still be one run's inputs, just as the model takes them.
    try:
        return _split(file, takers)
    except InputError:
        inputs = [(each, _array_for(file, taker, each)) for taker in takers for each in taker.inputs]
        named = {
            (axis, length)
            for each, tensor in inputs
            for axis, length in zip(each.shape or (), tensor.shape, strict=False)
            if isinstance(axis, str) and axis != "?"
        }
        fits = all(each.shape is None or _agree(tensor.shape, each.shape) for each, tensor in inputs)
        if not fits or len(dict(named)) < len(named) or not any(tensor.size for _, tensor in inputs):
            raise
    return _File(file.label, 1, 1, {each.name: tensor for each, tensor in inputs})


def _split(file: _Arrays, takers: Sequence[_Taker]) -> _File:
    batched: dict[str, tuple[Tensor, int]] = {}
    stacked: dict[str, Tensor] = {}
    settings: dict[str, Tensor] = {}
    sizes: set[int] = set()
    for taker in takers:
        for expected in taker.inputs:
            name, tensor = expected.name, _array_for(file, taker, expected)
            axis, shape = _batch_axis(expected, taker.inputs), expected.shape
            if _is_setting(tensor, expected, taker.inputs):
                settings[name] = tensor
            elif shape is None and tensor.ndim > 1:
                batched[name] = tensor, 0
            elif shape is None or _agree(
                tensor.shape[1:], shape
            ):  # one value each is taken for a scalar input
                stacked[name] = tensor
            elif axis and _agree(tensor.shape, shape):
                batched[name] = transpose(tensor, sorted(range(tensor.ndim), key=axis.__ne__)), axis
            elif tensor.ndim and _agree(tensor.shape[1:], shape[:axis] + shape[axis + 1 :]):
                batched[name] = tensor, axis
                sizes |= {length for length in shape[axis : axis + 1] if isinstance(length, int)}
            else:
                raise _misfit(file, taker, expected, tensor)
    sizes |= {1} if stacked else set()
    if len(sizes) > 1:
        raise InputError(
            f"{file.label} cannot be split into batches: the models' inputs fix different batch sizes, "
            f"{' and '.join(map(str, sorted(sizes)))}. Export with a free first axis, or give every array "
            "an extra first axis that counts runs."
        )
    counts = {name: tensor.shape[0] for name, (tensor, _) in batched.items()}
    counts |= {name: tensor.shape[0] for name, tensor in stacked.items()}
    if len(set(counts.values())) > 1 or 0 in counts.values():
        listed = ", ".join(f"{name!r} has {count:,}" for name, count in counts.items())
        raise InputError(
            f"{file.label}: the first axis counts samples, and each array needs the same number, at least "
            f"one, but {listed}."
        )
    count = max(counts.values(), default=1)
    return _File(file.label, count, max(sizes, default=None), settings, batched, stacked)


def _batch_axis(expected: ModelInput, inputs: Sequence[ModelInput]) -> int:
    """Return 0, but for a state such as [layers, batch, width] beside inputs whose first axis is free."""
    shape = expected.shape or ()
    leading = {each.shape[0] for each in inputs if each.shape and isinstance(each.shape[0], str)}
    named = [axis for axis, length in enumerate(shape) if length in leading]
    is_state = named and isinstance(shape[0], int) and (shape[0] > 1 or shape[named[0]] != "?")
    return named[0] if is_state else 0


def _array_for(file: _Arrays, taker: _Taker, expected: ModelInput) -> Tensor:
    if expected.name not in file.tensors:
        raise InputError(
            f"{file.label} has no array {expected.name!r}: it holds "
            f"{', '.join(map(repr, list(file.tensors)[:12])) or 'nothing'}. {taker.label} takes "
            f"{', '.join(map(str, taker.inputs))}. Save each array under its input's name."
        )
    tensor = file.tensors[expected.name]
    # Integers for a float input are most likely pixels that were never scaled, so they are not cast.
    same_kind = any(kind(tensor.dtype) and kind(expected.dtype) for kind in (is_float, is_integer))
    if not (same_kind or tensor.dtype in (expected.dtype, np.dtype(bool))):
        raise _misfit(file, taker, expected, tensor)
    return tensor


def _is_setting(tensor: Tensor, expected: ModelInput, inputs: Sequence[ModelInput]) -> bool:
    """Say whether this is a scalar, or a vector such as noise scales whose length is not the batch's."""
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


def _misfit(file: _Arrays, taker: _Taker, expected: ModelInput, tensor: Tensor) -> InputError:
    return InputError(
        f"{file.label}: {expected.name!r} is {tensor.dtype} {list(tensor.shape)}, but {taker.label} takes "
        f"{expected}. Save it in that form, with the first axis counting samples."
    )


def _check_values(label: str, expected: ModelInput, values: Array) -> None:
    if is_float(values.dtype) and np.isnan(values).any():
        raise InputError(f"{label}: {expected.name!r} holds NaN. Remove or repair those samples.")
    if is_integer(values.dtype) and (values.astype(expected.dtype) != values).any():
        raise InputError(f"{label}: {expected.name!r} holds values that do not fit in {expected.dtype}.")
