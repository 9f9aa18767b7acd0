"""Audio files as a model's input, through its own feature extractor."""

import io
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from weightsmith.core.dtypes import Array
from weightsmith.core.errors import InputError, first_line
from weightsmith.core.extras import require_extra
from weightsmith.core.notes import note
from weightsmith.core.progress import announced
from weightsmith.core.tensor import Tensor
from weightsmith.core.units import plural, some_of
from weightsmith.formats.configs import PREPROCESSOR, PROCESSOR
from weightsmith.onnx.runtime.sessions import Session
from weightsmith.sources.pretrained import folders_around
from weightsmith.sources.source import Source
from weightsmith.storage.spill import Spill

# The last four are listed so that they are named as unreadable, and not passed over.
SUFFIXES = (".wav", ".flac", ".mp3", ".ogg", ".opus", ".aif", ".aiff", ".m4a", ".aac", ".wma", ".webm")
_LONGEST, _SHORTEST = 30, 0.1  # seconds in one sample


def extractor_settings(session: Session) -> Mapping[str, Any] | None:
    """Return those of the model's feature extractor, if it hears."""
    found = (
        fields
        for files in (folders_around(session.file) if session.file else ())
        for fields in (files.fields(PROCESSOR).get("feature_extractor"), files.fields(PREPROCESSOR))
    )
    return next((each for each in found if isinstance(each, dict) and "sampling_rate" in each), None)


def audio_tensors(source: Source, paths: list[str], session: Session) -> list[tuple[str, dict[str, Tensor]]]:
    """Return the inputs for each piece of the files, with the path that it is from."""
    require_extra("onnx", "Reading audio", "soundfile", "soxr")
    extractor, names, spill = _extractor(session), [each.name for each in session.inputs], Spill()
    rate, masks = extractor.sampling_rate, "attention_mask" in names
    seconds = min(getattr(extractor, "chunk_length", None) or _LONGEST, _LONGEST)
    samples, unreadable = list[tuple[str, dict[str, Tensor]]](), []
    for path in announced("Reading audio", paths, len(paths)):
        if not (pieces := list(_pieces(source, path, rate, seconds))):
            unreadable.append(path)
        for piece in pieces:
            made = extractor(piece, sampling_rate=rate, return_tensors="np", return_attention_mask=masks)
            samples.append((path, {name: spill.keep(np.ascontiguousarray(x)) for name, x in made.items()}))
    if not samples:
        raise InputError(f"No audio in {source.label} can be read: {some_of(unreadable)}. Give WAV or FLAC.")
    note(
        f"{plural(len(paths) - len(unreadable), 'audio file')} gave {plural(len(samples), 'sample')} of up "
        f"to {seconds:g} s, in mono at {rate:,} Hz, through {type(extractor).__name__}."
    )
    if unreadable:
        note(f"Left out, as audio that is empty or cannot be read: {some_of(unreadable, 20)}.")
    return samples


def _extractor(session: Session) -> Any:
    if (settings := extractor_settings(session)) is None:
        raise InputError(
            f"{session.label} has no feature extractor for audio in a {PREPROCESSOR} beside it. Export with "
            "-o NAME/, which brings the model's own, or save its inputs with numpy.savez."
        )
    require_extra("torch", "Preparing audio", "transformers")
    import transformers

    name = str(settings.get("feature_extractor_type"))
    try:
        kind = getattr(transformers, name)
        if not issubclass(kind, transformers.SequenceFeatureExtractor):
            raise TypeError("it is not one for audio")
        return kind.from_dict(dict(settings))
    except (AttributeError, ImportError, TypeError, ValueError) as error:
        raise InputError(
            f"The feature extractor {name} cannot be made: {first_line(error)}. Save the model's inputs with "
            "numpy.savez instead."
        ) from None


def _pieces(source: Source, path: str, rate: int, seconds: float) -> Iterator[Array]:
    import soundfile
    import soxr

    try:
        blob = source.tree.blob(path)
        channels, own_rate = soundfile.read(io.BytesIO(blob.read_bytes()), dtype="float32", always_2d=True)
    except (InputError, soundfile.SoundFileError):
        return
    if len(channels) >= _SHORTEST * own_rate and np.isfinite(channels).all():
        sound = soxr.resample(channels.mean(axis=1), own_rate, rate)
        yield from np.array_split(sound, -(-len(sound) // int(seconds * rate)))
