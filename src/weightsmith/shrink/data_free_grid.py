"""Choosing steps with no data: one rule for all models, with one free constant that sets the size.

A step is in proportion to the RMS of the weights that feed one output, so that every output gets the same
relative noise. It is then made finer for a small tensor, where bits are cheap: if every layer's output
mattered equally, the best step would grow with the square root of the layer's size. That holds for
convolutions, whose first layers are both small and sensitive. Among a transformer's matrices the large ones
matter more, so there only the very small, and attention's values, get finer steps.
docs/figures.md has the measurements.
"""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol, TypeVar

import numpy as np

from weightsmith.codecs.blocks import block_layout
from weightsmith.codecs.grid import Grid
from weightsmith.codecs.gridded import RoundedTensor
from weightsmith.core.dtypes import Array, as_float32
from weightsmith.core.log_scales import log_scale_of
from weightsmith.core.parallel import ordered_map
from weightsmith.core.progress import announced
from weightsmith.core.tensor import Tensor


class Named(Protocol):
    @property
    def name(self) -> str: ...


Key = TypeVar("Key", bound=Named)

_SMALL_MATRIX = 1 / 8  # of the typical layer's size
# Noise in attention's values goes straight to the output, where that in queries and keys meets a softmax.
_VALUES = re.compile(r"(^|[./])(v|v_proj|v_lin|to_v|wv|attn_v|project_v|value)[./](weight|kernel)")
_VALUES_STEP = 0.6
_TALL = 8  # rows for each column
_QUIET = 0.5  # of the median column's spread
_FEWEST_FOR_A_SCALE = 8  # values; a scale for fewer costs more than it saves
_NORMAL_ENTROPY = 2.05  # bits, of a normal value in steps of its RMS
_STEP_RANGE = 1e-300, 1e300


@dataclass(frozen=True)
class DataFreeGrid:
    """A tensor, and its grid at a log step of 0. Each one more doubles the steps."""

    tensor: Tensor
    grid: Grid
    relative: float  # that grid's steps over the RMS of the values

    def rounded(self, log_step: float, spill: object = None) -> RoundedTensor:
        step = min(max(self.grid.step * 2**log_step, _STEP_RANGE[0]), _STEP_RANGE[1])
        return RoundedTensor(self.tensor, replace(self.grid, step=step))

    def expected_bits(self, log_step: float) -> float:
        """Estimate the bits of the whole tensor, as if its values were normal."""
        return self.tensor.size * max(0, _NORMAL_ENTROPY - math.log2(self.relative * 2**log_step))


def choose_steps(tensors: Mapping[Key, Tensor], threads: int | None) -> dict[Key, DataFreeGrid]:
    """Choose steps for one model's weights, each laid out as it will be stored."""
    relative = relative_steps([(key.name, tensor) for key, tensor in tensors.items()])
    steps = {}
    grids = zip(tensors.items(), ordered_map(_unit_grid, tensors.values(), threads), strict=True)
    total = sum(tensor.size for tensor in tensors.values())
    measured = announced("Measuring", grids, total, lambda item: item[0][1].size)
    for ((key, tensor), grid), factor in zip(measured, relative, strict=True):
        steps[key] = DataFreeGrid(tensor, replace(grid, step=grid.step * factor), factor)
    return steps


def relative_steps(tensors: Sequence[tuple[str, Tensor]]) -> list[float]:
    """Return the steps of each named weight over the RMS of its values, but for a common factor."""
    typical = _typical_size([tensor.size for _, tensor in tensors])

    def relative(name: str, tensor: Tensor) -> float:
        if _is_convolution(tensor):
            return math.sqrt(tensor.size / typical)
        factor = _VALUES_STEP if _VALUES.search(name) else 1
        return math.sqrt(min(1, tensor.size / (_SMALL_MATRIX * typical))) * factor

    return [relative(name, tensor) for name, tensor in tensors]


def _is_convolution(tensor: Tensor) -> bool:
    # A stack of matrices, as experts are stored, has three axes too, but no short one last.
    if tensor.usage.operators:
        return any(operator.startswith("Conv") for operator in tensor.usage.operators)
    return tensor.ndim > 3 or (tensor.ndim == 3 and tensor.shape[0] > 1 and tensor.shape[-1] < 64)


def _typical_size(sizes: list[int]) -> int:
    """Return the size of the layer with the median weight, leaving out the largest, often a vocabulary."""
    layers = sorted(sizes)[:-1] or sizes or [1]
    return layers[int(np.searchsorted(np.cumsum(layers), sum(layers) / 2))]


def _unit_grid(tensor: Tensor) -> Grid:
    """Return the grid whose steps are the RMS of each output's weights."""
    row_length = block_layout(tensor.shape)[1]
    by_column = tensor.ndim == 2 and tensor.usage.input_axis == 0 and tensor.shape[1] == row_length
    count = tensor.size // row_length if by_column else row_length
    if count < _FEWEST_FOR_A_SCALE:
        norms = [_norms(chunk.reshape(1, -1))[0] for chunk in tensor.chunks()]
        return Grid(row_length, math.hypot(*norms) / math.sqrt(tensor.size) or 1.0)

    matrices = (_as_rows(chunk, row_length) for chunk in tensor.chunks(row_length))
    if by_column:
        scales = np.zeros(row_length)
        for matrix in matrices:
            scales = np.hypot(scales, _norms(matrix.T))
    else:
        scales = np.concatenate([_norms(matrix) for matrix in matrices])
    scales /= math.sqrt(count)
    middle = float(np.median(scales[scales > 0])) if scales.any() else 1.0
    log_scales = log_scale_of(np.where(scales > 0, scales / middle, 1))
    if by_column:
        return Grid(row_length, middle, columns=log_scales)
    return Grid(row_length, middle, rows=log_scales, columns=_quiet_columns(tensor, row_length))


def _quiet_columns(tensor: Tensor, row_length: int) -> Array | None:
    """Return finer log scales for the columns of a tall matrix that barely vary, if it has any.

    Training holds a column still when it meets huge activations, as in some vocabularies tied to a head. The
    row's step would bury it in noise many times its own spread.
    """
    rows = tensor.size // row_length
    if tensor.ndim != 2 or rows < _TALL * row_length:
        return None
    run = min(rows // 8, max(1, (1 << 16) // row_length))
    starts = (part * (rows // 8) * row_length for part in range(8))
    sample = np.concatenate([tensor.read(start, start + run * row_length) for start in starts])
    with np.errstate(all="ignore"):
        spreads = sample.reshape(-1, row_length).astype(np.float64).std(axis=0)
        factors = spreads / (_QUIET * np.median(spreads))
    is_quiet = (factors > 0) & (factors < 1)
    return log_scale_of(np.where(is_quiet, np.maximum(factors, 1 / 64), 1)) if is_quiet.any() else None


def _as_rows(values: Array, row_length: int) -> Array:
    """Return the values as rows. A short last row is filled out with its own values."""
    if short := values.size % row_length:
        values = np.concatenate([values[:-short], np.resize(values[-short:], row_length)])
    return values.reshape(-1, row_length)


def _norms(matrix: Array) -> Array:
    """Return the Euclidean norm of each row's finite values."""
    with np.errstate(all="ignore"):
        narrow = as_float32(matrix)
        norms: Array = np.sqrt(np.einsum("ij,ij->i", narrow, narrow), dtype=np.float64)
        # Rows whose squares overflow or vanish in float32 are done again, scaled first.
        if (doubtful := ~((norms > 1e-15) & (norms < 1e15))).any():
            wide = np.nan_to_num(matrix[doubtful].astype(np.float64), posinf=0, neginf=0)
            peaks = np.abs(wide).max(axis=1, keepdims=True)
            norms[doubtful] = np.minimum(
                peaks[:, 0] * np.linalg.norm(np.nan_to_num(wide / peaks), axis=1), 1e300
            )
    return norms
