"""The samples that an ONNX model is run on, and what the user says of those that are images."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from weightsmith.core.errors import UsageError
from weightsmith.core.tensor import Tensor
from weightsmith.storage.locations import Location, label_of

Numbers: TypeAlias = str | float | Iterable[float]

_LONGEST_SIDE = 16_384


@dataclass(frozen=True)
class Inputs:
    """An npz file, or a folder of them or of images. Or else `made` of what lies at the location."""

    location: Location
    image_size: tuple[int, int] | None = None  # the height and the width
    image_mean: tuple[float, ...] | None = None  # of values from 0 to 1: for each channel, or one for all
    image_std: tuple[float, ...] | None = None
    made: Sequence[Mapping[str, Tensor]] = ()  # each as an npz file would hold it
    is_text: bool = False
    needs_labels: bool = False
    held_out: int = 0  # how many of the last that were made are only for evaluation, if that is settled

    @staticmethod
    def of(
        location: Location | None,
        size: Numbers | None,
        mean: Numbers | None,
        std: Numbers | None,
        needs_labels: bool = False,
    ) -> "Inputs | None":
        sides = _parse("--image-size", size, (1, 2), "224 or 480x640, the height first")
        means = _parse("--image-mean", mean, (1, 3), "0.5 or 0.485,0.456,0.406")
        deviations = _parse("--image-std", std, (1, 3), "0.5 or 0.229,0.224,0.225")
        if location is None:
            if sides or means or deviations:
                raise UsageError(
                    "--image-size, --image-mean and --image-std go with a folder of images as --inputs."
                )
            return None
        if sides and not all(side == int(side) and 1 <= side <= _LONGEST_SIDE for side in sides):
            raise UsageError(f"--image-size takes whole numbers from 1 to {_LONGEST_SIDE:,}, not {size!r}.")
        if deviations and min(deviations) <= 0:
            raise UsageError(f"--image-std must be above zero, not {std!r}.")
        if means and max(means) > 1:
            raise UsageError(
                f"--image-mean and --image-std are for values from 0 to 1, so divide {mean!r} by 255."
            )
        return Inputs(
            location,
            (int(sides[0]), int(sides[-1])) if sides else None,
            means,
            deviations,
            needs_labels=needs_labels,
        )

    @property
    def has_image_options(self) -> bool:
        return bool(self.image_size or self.image_mean or self.image_std)

    def __str__(self) -> str:
        return label_of(self.location)


def _parse(flag: str, given: Numbers | None, counts: tuple[int, ...], forms: str) -> tuple[float, ...] | None:
    if given is None:
        return None
    words = re.findall(r"[^][()x\u00d7,\s]+", given.lower()) if isinstance(given, str) else np.ravel(given)  # type: ignore[arg-type]
    try:
        numbers = tuple(map(float, words))
    except (ValueError, TypeError):
        numbers = ()
    if len(numbers) not in counts or not all(map(math.isfinite, numbers)):
        raise UsageError(f"{flag} is written as {forms}, not {given!r}.")
    return numbers
