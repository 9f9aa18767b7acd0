"""Images as a model's input: resized, cropped and normalised as its config or the user says."""

import io
import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from PIL import Image

from weightsmith.core.dtypes import Array, is_float
from weightsmith.core.errors import InputError, UsageError
from weightsmith.core.notes import note
from weightsmith.core.progress import announced
from weightsmith.core.tensor import ComputedTensor, Tensor
from weightsmith.core.units import plural, some_of
from weightsmith.formats.configs import PREPROCESSOR, PROCESSOR
from weightsmith.onnx.pictures import UNREADABLE, read_image
from weightsmith.onnx.runtime.sessions import ModelInput, Session
from weightsmith.sources.inputs import Inputs
from weightsmith.sources.pretrained import folders_around
from weightsmith.sources.source import Source

_STEPS = (
    "do_resize",
    "do_center_crop",
    "do_rescale",
    "do_normalize",
    "do_convert_rgb",
    "do_convert_annotations",
    "do_reduce_labels",
)
_CONVNEXT_WARPS_FROM = 384
_SAY_NORMALISATION = (
    "their normalisation, as in --image-mean 0.485,0.456,0.406 --image-std 0.229,0.224,0.225 "
    "(for values from 0 to 1, give 0 and 1)"
)


@dataclass(frozen=True)
class Preparation:
    """Sizes are a height and a width. An image is stretched to `size`, or else scaled by its shorter side."""

    origin: str
    size: tuple[int, int] | None = None
    shorter_side: int | None = None
    longer_side: int | None = None  # at most
    crop: tuple[int, int] | None = None  # from the centre
    covers_crop: bool = False  # it is scaled until it just does
    resample: Image.Resampling = Image.Resampling.BILINEAR
    factor: float = 1 / 255
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    channels: int = 3
    channels_last: bool = False

    def shape(self, picture: Image.Image) -> tuple[int, ...]:
        sides = self.crop or self._resized(picture)
        return (*sides, self.channels) if self.channels_last else (self.channels, *sides)

    def pixels(self, picture: Image.Image) -> Array:
        height, width = self._resized(picture)
        picture = picture.convert("L" if self.channels == 1 else "RGB").resize((width, height), self.resample)
        if self.crop:
            top, left = (height - self.crop[0]) // 2, (width - self.crop[1]) // 2
            picture = picture.crop((left, top, left + self.crop[1], top + self.crop[0]))
        values = (np.atleast_3d(np.asarray(picture)) * self.factor - (self.mean or 0)) / (self.std or 1)
        return np.ascontiguousarray(values if self.channels_last else values.transpose(2, 0, 1), np.float32)

    def __str__(self) -> str:
        steps = ["RGB" if self.channels == 3 else "grey"]
        steps += ["resized to {}x{}".format(*self.size)] if self.size else []
        steps += [f"shorter side {self.shorter_side}"] if self.shorter_side else []
        steps += [f"longer side at most {self.longer_side}"] if self.longer_side else []
        if self.crop:
            steps.append(f"{'scaled and ' * self.covers_crop}cropped to {self.crop[0]}x{self.crop[1]}")
        steps.append(f"values from 0 to {255 * self.factor:.4g}")
        for verb, numbers in (("less", self.mean), ("over", self.std)):
            steps += [f"{verb} {' '.join(f'{each:g}' for each in numbers)}"] if numbers else []
        return f"by {self.origin}: {', '.join(steps)}"

    def _resized(self, picture: Image.Image) -> tuple[int, int]:
        sides = picture.height, picture.width
        if self.crop and self.covers_crop:
            scale = max(self.crop[0] / sides[0], self.crop[1] / sides[1])
            return round(sides[0] * scale), round(sides[1] * scale)
        if not self.shorter_side:
            return self.size or sides
        scale = min(self.shorter_side / min(sides), (self.longer_side or np.inf) / max(sides))
        height, width = (max(1, int(side * scale + 1e-6)) for side in sides)
        return height, width


def image_tensors(
    source: Source, paths: list[str], session: Session, inputs: Inputs
) -> list[tuple[list[str], Tensor]]:
    """Return a lazy tensor for each shape that the images take, with the paths of those in it."""
    preparation = _preparation_for(session, inputs)
    dtype = np.dtype(np.float32) if is_float(session.inputs[0].dtype) else np.dtype(np.uint8)

    def picture(path: str) -> Image.Image:
        return read_image(io.BytesIO(source.tree.blob(path).read_bytes()))

    def pixels(paths: list[str], size: int, start: int, stop: int) -> Array:
        read = [preparation.pixels(picture(path)) for path in paths[start // size : -(-stop // size)]]
        return np.ravel(read)[start % size :][: stop - start].astype(dtype)

    alike: defaultdict[tuple[int, ...], list[str]] = defaultdict(list)
    unreadable = []
    for path in announced("Reading images", paths, len(paths)):
        try:
            alike[preparation.shape(picture(path))].append(path)
        except (InputError, *UNREADABLE):
            unreadable.append(path)
    if not alike:
        raise InputError(
            f"No image in {source.label} can be read: {some_of(unreadable)}. Give JPEG or PNG files."
        )
    note(f"{plural(len(paths) - len(unreadable), 'image')} prepared {preparation}.")
    if unreadable:
        note(f"Left out, as images that cannot be read: {some_of(unreadable, 20)}.")
    return [
        (own, ComputedTensor(dtype, (len(own), *shape), partial(pixels, own, math.prod(shape))))
        for shape, own in alike.items()
    ]


def _preparation_for(session: Session, inputs: Inputs) -> Preparation:
    # The options outrank the config. Nothing is guessed, since a model runs on wrongly scaled pixels too.
    expected, channels_last = _image_input(session)
    assert expected.shape
    *sides, channels = expected.shape[1:] if channels_last else (*expected.shape[2:], expected.shape[1])
    is_told = inputs.image_size and inputs.image_mean and inputs.image_std
    found = (None if is_told else _configured(session)) or Preparation("")
    origin = " and ".join(filter(None, (found.origin, "the options" * inputs.has_image_options)))
    found = replace(
        found,
        origin=origin or "the model's input",
        mean=inputs.image_mean or found.mean,
        std=inputs.image_std or found.std,
        channels=1 if channels == 1 else 3,
        channels_last=channels_last,
    )
    fixed = (sides[0], sides[1]) if isinstance(sides[0], int) and isinstance(sides[1], int) else None
    is_configured, crop = origin.startswith((PREPROCESSOR, PROCESSOR)), inputs.image_size or fixed
    lacking = [] if crop else ["their size, as in --image-size 224"]
    if is_float(expected.dtype) and not (found.mean and found.std):
        lacking.append(_SAY_NORMALISATION)
    if lacking and not is_configured:
        raise UsageError(
            f"{session.label} has no {PREPROCESSOR} beside it, so say how its images are prepared. "
            f"Give {', and '.join(lacking)}. Or export with -o NAME/, which brings the model's own."
        )
    if inputs.image_size or not is_configured:
        found = replace(found, size=None, shorter_side=None, longer_side=None, crop=crop, covers_crop=True)
    if not is_float(expected.dtype):
        return replace(found, factor=1, mean=None, std=None)
    if max(len(found.mean or ()), len(found.std or ())) > found.channels:
        raise UsageError(f"{session.label} takes grey images, so give one --image-mean and one --image-std.")
    return found


def _image_input(session: Session) -> tuple[ModelInput, bool]:
    """Return the model's one input, and whether its channels come last."""
    shape = session.inputs[0].shape if len(session.inputs) == 1 else None
    if (
        not shape
        or len(shape) != 4
        or not (shape[1] in (1, 3) or shape[3] in (1, 3) or isinstance(shape[1], str))
    ):
        raise InputError(
            f"Images suit a model whose one input has four axes and 1 or 3 channels, but {session.label} "
            f"takes {', '.join(map(str, session.inputs))}. Save its inputs with numpy.savez instead."
        )
    return session.inputs[0], shape[1] not in (1, 3) and shape[3] in (1, 3)


def _configured(session: Session) -> Preparation | None:
    around = folders_around(session.file) if session.file else []
    # As in transformers, the settings within a whole processor's file outrank those in a file of their own.
    found = (
        (name, files.label_of(name), fields)
        for files in around
        for name, fields in (
            (PROCESSOR, files.fields(PROCESSOR).get("image_processor")),
            (PREPROCESSOR, files.fields(PREPROCESSOR)),
        )
        if fields and isinstance(fields, dict)
    )
    name, label, fields = next(found, ("", "", {}))
    if not fields:
        return None
    advice = "Give --image-size, --image-mean and --image-std, or save the inputs with numpy.savez."
    unknown = [
        key
        for key in fields
        if fields[key] and key.startswith(("do_", "size_divis", "keep_aspect")) and key not in _STEPS
    ]
    if unknown:
        raise InputError(f"{label} asks for {unknown[0]}, which is not supported. {advice}")
    try:
        return _parsed(name, fields)
    except (KeyError, TypeError, ValueError, ZeroDivisionError):
        raise InputError(f"{label} gives no size, mean and deviation that can be used. {advice}") from None


def _parsed(origin: str, fields: Mapping[str, Any]) -> Preparation:
    def sides(given: Any) -> tuple[int, int]:
        return (
            (int(given["height"]), int(given["width"])) if isinstance(given, Mapping) else (int(given),) * 2
        )

    def numbers(key: str) -> tuple[float, ...] | None:
        return tuple(map(float, np.ravel(fields[key]))) if fields.get("do_normalize", True) else None

    found = Preparation(
        origin,
        crop=sides(fields["crop_size"]) if fields.get("do_center_crop") else None,
        resample=Image.Resampling(fields.get("resample", Image.Resampling.BILINEAR)),
        factor=float(fields.get("rescale_factor", 1 / 255)) if fields.get("do_rescale", True) else 1,
        mean=numbers("image_mean"),
        std=numbers("image_std"),
    )
    if not fields.get("do_resize", True):
        return found
    size, share = fields["size"], fields.get("crop_pct")
    if not isinstance(size, Mapping):  # older files leave its meaning to the class
        is_side = share or "max_size" in fields or (found.crop and "CLIP" in str(fields))
        size = {"shortest_edge": size, "longest_edge": fields.get("max_size")} if is_side else size
    if not isinstance(size, Mapping) or "shortest_edge" not in size:
        return replace(found, size=sides(size))
    side, longest = int(size["shortest_edge"]), size.get("longest_edge")
    if not share:
        return replace(found, shorter_side=side, longer_side=longest and int(longest))
    if side >= _CONVNEXT_WARPS_FROM:
        return replace(found, size=(side, side))
    return replace(found, shorter_side=int(side / share), crop=(side, side))
