"""Packing at a fixed-point scale."""

from weightsmith.codecs.blocks import block_layout
from weightsmith.codecs.grid import GRID_TYPES, Grid
from weightsmith.codecs.gridded import RoundedTensor
from weightsmith.core.tensor import Tensor, map_values
from weightsmith.jobs.pack.packer import Attempt, Packer
from weightsmith.jobs.pack.weights import Weights
from weightsmith.shrink.fixed_point import check_extents, extents_of, quantize_values


def pack_at_scale(packer: Packer, weights: Weights, scale: float) -> Attempt:
    """The archive whose values come back as `quantize` would write them."""
    labelled = {weights.label(key): tensor for key, tensor in weights.chosen.items()}
    check_extents(extents_of(labelled, packer.threads), scale, packer.source.label)
    return packer.write(
        {key: _rounded(tensor, scale) for key, tensor in weights.chosen.items()}, weights.chosen
    )


def _rounded(tensor: Tensor, scale: float) -> Tensor:
    if tensor.dtype in GRID_TYPES:
        return RoundedTensor(tensor, Grid(block_layout(tensor.shape)[1], divisor=scale))
    return map_values(tensor, lambda values: quantize_values(values, scale))  # a byte each, coded as such
