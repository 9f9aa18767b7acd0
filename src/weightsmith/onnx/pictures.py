"""Reading pictures. It needs Pillow, from the onnx extra."""

from typing import Any

import numpy as np
from PIL import Image, ImageOps

SUFFIXES = (
    ".jpg",
    ".jpeg",
    ".png",
    ".bmp",
    ".gif",
    ".webp",
    ".tif",
    ".tiff",
    ".ppm",
    ".pgm",
    ".avif",
    ".heic",
)
UNREADABLE = (OSError, ValueError, SyntaxError, Image.DecompressionBombError)


def read_image(file: Any) -> Image.Image:
    """Read a file or a stream as a viewer shows it, in 8-bit RGB. Raises one of `UNREADABLE`."""
    with Image.open(file) as stored:
        picture = ImageOps.exif_transpose(stored)
        if picture.mode.startswith("I;16"):  # which `convert` would clip
            picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
        return picture.convert("RGB")
