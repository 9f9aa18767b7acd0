"""An image and a caption as the inputs of an exported GroundingDINO, and its outputs as labelled boxes."""

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from weightsmith.core.dtypes import Array
from weightsmith.core.errors import InputError, UsageError
from weightsmith.core.extras import require_extra
from weightsmith.onnx.grounding_dino.captions import SEPARATORS, load_tokenizer, text_inputs
from weightsmith.storage.locations import Location

if TYPE_CHECKING:
    from PIL.Image import Image

# As in training: ImageNet's statistics, a short side of 800 and a long side of at most 1333.
_MEAN = np.array([0.485, 0.456, 0.406], np.float32)
_DEVIATION = np.array([0.229, 0.224, 0.225], np.float32)
_SHORT_SIDE, _LONG_SIDE = 800, 1333
_MOST_TOKENS = 256


@dataclass(frozen=True)
class Detection:
    label: str  # the phrase of the caption that fits best
    score: float
    box: tuple[float, float, float, float]  # left, top, right and bottom, in the original image's pixels


@dataclass(frozen=True)
class Query:
    """One image and one caption, ready for the graph."""

    inputs: dict[str, Array]
    phrases: dict[int, str]  # by token, for the tokens that are words
    image_size: tuple[int, int]  # the original's height and width

    def detections(self, logits: Array, boxes: Array, *, threshold: float = 0.35) -> list[Detection]:
        """Return the boxes whose best word scores above `threshold`, best first."""
        if logits.ndim != 3 or boxes.shape != (1, logits.shape[1], 4) or logits.shape[2] <= max(self.phrases):
            raise InputError(
                f"The outputs are {logits.shape} and {boxes.shape}, not one image's logits and boxes. "
                "Pass them in that order."
            )
        tokens = list(self.phrases)
        by_word = logits[0][:, tokens].astype(np.float64)
        scores = np.exp(-np.logaddexp(0, -by_word.max(axis=1)))  # the sigmoid, without overflow
        centres, extents = boxes[0, :, :2], boxes[0, :, 2:]
        height, width = self.image_size
        corners = np.hstack([centres - extents / 2, centres + extents / 2]).clip(0, 1)
        corners = corners * [width, height, width, height]
        return [
            Detection(self.phrases[tokens[by_word[q].argmax()]], float(scores[q]), tuple(corners[q].tolist()))
            for q in np.argsort(-scores, kind="stable")
            if scores[q] > threshold
        ]


def prepare(
    image: "Location | Image | Array",
    caption: str,
    *,
    tokenizer: Location = "hf://google-bert/bert-base-uncased",
    size: tuple[int, int] | None = None,
) -> Query:
    """Return a query for the phrases of `caption`, such as "car . traffic light .", in an image.

    The image is a file, a Pillow image, or an RGB array of uint8. `size` is the height and width to resize
    it to, for a graph with a fixed shape.
    """
    caption = caption.strip().lower()
    caption += "" if caption.endswith((".", "?")) else " ."
    encoded = load_tokenizer(os.fspath(tokenizer)).encode(caption)
    if len(encoded.ids) > _MOST_TOKENS:
        raise UsageError(f"The caption has {len(encoded.ids)} tokens, over {_MOST_TOKENS}. Split it up.")
    phrases: dict[int, str] = {}
    start = 0
    for stop in np.flatnonzero(np.isin(encoded.ids, SEPARATORS)).tolist():
        if stop > start:
            phrase = caption[encoded.offsets[start][0] : encoded.offsets[stop - 1][1]]
            phrases |= dict.fromkeys(range(start, stop), phrase)
        start = stop + 1
    if not phrases:
        raise UsageError('The caption names nothing to look for. Write, for example, "car . person ."')
    pixels, original = _pixels(image, size)
    return Query({"img": pixels, **text_inputs([encoded.ids])}, phrases, original)


def _pixels(image: "Location | Image | Array", size: tuple[int, int] | None) -> tuple[Array, tuple[int, int]]:
    require_extra("onnx", "Reading an image", "PIL")
    from PIL import Image

    from weightsmith.onnx.pictures import UNREADABLE, read_image

    try:
        if isinstance(image, str | os.PathLike):
            picture = read_image(image)
        else:
            picture = (Image.fromarray(image) if isinstance(image, np.ndarray) else image).convert("RGB")
    except (*UNREADABLE, TypeError) as error:
        raise InputError(
            f"The image cannot be read: {error}. Give a file, or RGB values as uint8."
        ) from error
    original = picture.height, picture.width
    scale = min(_SHORT_SIDE / min(original), _LONG_SIDE / max(original))
    height, width = size or (max(1, round(side * scale)) for side in original)
    resized = np.asarray(picture.resize((width, height), Image.Resampling.BILINEAR), np.float32)
    return np.ascontiguousarray(((resized / 255 - _MEAN) / _DEVIATION).transpose(2, 0, 1)[None]), original
