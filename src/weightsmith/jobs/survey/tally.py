"""The figures of one model at several scales, gathered block by block."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from weightsmith.codecs import golomb
from weightsmith.codecs.blocks import block_layout, encode_block
from weightsmith.core.dtypes import Array
from weightsmith.core.parallel import ordered_map
from weightsmith.core.progress import progress
from weightsmith.core.tensor import Tensor
from weightsmith.formats.model import Model
from weightsmith.jobs.survey.histogram import Histogram, bins_of
from weightsmith.shrink.error import Error, array_error
from weightsmith.shrink.fixed_point import from_integers, to_integers
from weightsmith.steps.selection.select import Selection


@dataclass(frozen=True)
class GolombCode:
    order: int
    signed: Literal["h264", "sign-bit"]


@dataclass(frozen=True, kw_only=True)
class SurveyRow:
    """One model at one scale. NaN and infinity count in `values` and `raw_bytes`, and in nothing below."""

    source: str
    scale: float
    values: int
    raw_bytes: int  # of those values, in their own dtypes
    file_bytes: int
    left_tensors: int  # those that are not rounded, and so not counted
    non_finite: int
    zeros: int  # after rounding
    min_integer: int | None
    max_integer: int | None
    entropy: float  # of the integers' histogram, in bits for each value
    exp_golomb_bits: int
    coder_bits: int
    max_error: float
    rms_error: float
    relative_error: float


@dataclass(frozen=True)
class _Sums:
    """The figures that add up over blocks."""

    error: Error
    zeros: int = 0
    ends: tuple[int, ...] = ()  # the least and the greatest integer, if there is any
    exp_golomb_bits: int = 0
    coder_bits: int = 0

    def __add__(self, other: "_Sums") -> "_Sums":
        ends = self.ends + other.ends
        return _Sums(
            self.error + other.error,
            self.zeros + other.zeros,
            ends and (min(ends), max(ends)),
            self.exp_golomb_bits + other.exp_golomb_bits,
            self.coder_bits + other.coder_bits,
        )


def tally(
    label: str, model: Model, selection: Selection, scales: Sequence[float], code: GolombCode, threads: int
) -> list[tuple[SurveyRow, dict[str, Error]]]:
    """Return a row and each tensor's error for each scale, in one pass. Finite values must fit int32."""
    tensors = {name: model.as_stored(name, model.checkpoint[name]) for name in selection.chosen}
    count = sum(tensor.size for tensor in tensors.values())
    errors = {scale: dict.fromkeys(tensors, Error()) for scale in scales}
    sums = dict.fromkeys(scales, _Sums(Error()))
    work = ((name, *block, scale) for name in tensors for block in _blocks(tensors[name]) for scale in scales)
    with progress(f"Surveying {label}", count * len(scales)) as advance:
        histograms = {scale: Histogram() for scale in scales}
        measured = ordered_map(lambda task: (task[0], *_measure(*task[1:], code)), work, threads)
        for name, scale, part, bins in measured:
            errors[scale][name] += part.error
            sums[scale] += part
            histograms[scale].add(bins)
            advance(part.error.count)
        rows = [
            SurveyRow(
                source=label,
                scale=scale,
                values=count,
                raw_bytes=sum(tensor.nbytes for tensor in tensors.values()),
                file_bytes=model.file_bytes,
                left_tensors=len(selection.left),
                non_finite=count - total.error.count,
                zeros=total.zeros,
                min_integer=min(total.ends, default=None),
                max_integer=max(total.ends, default=None),
                entropy=histograms[scale].entropy(total.error.count),
                exp_golomb_bits=total.exp_golomb_bits,
                coder_bits=total.coder_bits,
                max_error=total.error.max_abs,
                rms_error=total.error.rms,
                relative_error=total.error.relative_error,
            )
            for scale, total in sums.items()
        ]
    return [(row, errors[row.scale]) for row in rows]


def _blocks(tensor: Tensor) -> Iterator[tuple[Array, int]]:
    """Yield the blocks that packing would code, each with the length of its rows."""
    size, row_length = block_layout(tensor.shape)
    for chunk in tensor.chunks(multiple_of=size):
        for start in range(0, chunk.size, size):
            yield chunk[start : start + size], row_length


def _measure(values: Array, row_length: int, scale: float, code: GolombCode) -> tuple[float, _Sums, Array]:
    products = to_integers(values, scale)
    finite = np.isfinite(products)
    products[~finite] = 0  # the coder needs whole rows
    integers = products.astype(np.int32)
    coded = encode_block(integers, row_length)
    if not finite.all():
        values, integers = values[finite], integers[finite]
    bins = bins_of(integers)
    sums = _Sums(
        array_error(values, from_integers(integers, scale, values.dtype)),
        integers.size - int(np.count_nonzero(integers)),
        (int(integers.min()), int(integers.max())) if integers.size else (),
        golomb.bit_length(integers, code.order, code.signed),
        8 * len(coded),
    )
    return scale, sums, bins
