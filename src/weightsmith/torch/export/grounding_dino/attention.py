"""Multi-scale deformable attention as one node, in the form that each target expects."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import grid_sample

from weightsmith.torch.export.operators import custom_operator

LOWEST_OPSET = 16  # the first with GridSample


def _attend(value: Tensor, shapes: Tensor, starts: Tensor, locations: Tensor, weights: Tensor) -> Tensor:
    """Sample each level's map at each query's points, and sum the samples by weight.

    With N images, S positions, Q queries, M heads of D channels, L levels and P points, the arguments are
    [N,S,M,D], [L,2], [L], [N,Q,M,L,P,2] and [N,Q,M,L,P], and the result is [N,Q,M,D].
    """
    batch, _, heads, channels = value.shape
    shapes, starts = shapes.long(), starts.long()
    maps = value.permute(0, 2, 3, 1).flatten(0, 1)
    grids = (2 * locations - 1).transpose(1, 2).flatten(0, 1)
    weights = weights.transpose(1, 2).flatten(0, 1)
    # Summing level by level holds a quarter of the samples at a time.
    sums = []
    for level in range(len(shapes)):
        height, width, start = shapes[level, 0], shapes[level, 1], starts[level]
        level_map = maps[:, :, start : start + height * width].reshape(-1, channels, height, width)  # type: ignore[call-overload]
        samples = grid_sample(level_map, grids[:, :, level], padding_mode="zeros", align_corners=False)
        sums.append((samples * weights[:, None, :, level]).sum(3))
    return sum(sums[1:], sums[0]).reshape(batch, heads, channels, -1).permute(0, 3, 1, 2)


def _attend_flat(*inputs: Tensor, im2col_step: int) -> Tensor:
    """Attend, and merge the heads. `im2col_step` only batches a CUDA kernel, and changes no result."""
    return _attend(*inputs).flatten(2)


def _attend_versioned(*inputs: Tensor, plugin_version: str) -> Tensor:
    """Attend. `plugin_version` only tells TensorRT which of two equivalent plugins to use."""
    return _attend(*inputs)


_portable = custom_operator("custom::ms_deform_attn")(_attend_flat)
_mmdeploy = custom_operator("mmdeploy::MMCVMultiScaleDeformableAttention", body=False)(_attend_flat)
_tensorrt_plugin = custom_operator("MultiscaleDeformableAttnPlugin_TRT", body=False)
_tensorrt_1 = _tensorrt_plugin(_attend)
_tensorrt_2 = partial(_tensorrt_plugin(_attend_versioned), plugin_version="2")

# By target: the operator, giving [N,Q,M*D], and the dtype in which it takes shapes and starts.
TARGETS: dict[str, tuple[Callable[..., Tensor], torch.dtype]] = {
    "portable": (_portable, torch.int64),
    "tensorrt": (lambda *inputs, im2col_step: _tensorrt_1(*inputs).flatten(2), torch.int32),
    "tensorrt-v2": (lambda *inputs, im2col_step: _tensorrt_2(*inputs).flatten(2), torch.int32),
    "mmdeploy": (_mmdeploy, torch.int32),
}


def deformable_attention(
    target: str,
    value: Tensor,
    shapes: Tensor,
    shapes_list: object,
    starts: Tensor,
    locations: Tensor,
    weights: Tensor,
    im2col_step: int,
) -> Tensor:
    """Run the target's operator on the arguments of transformers' `MultiScaleDeformableAttention`."""
    operator, dtype = TARGETS[target]
    return operator(value, shapes.to(dtype), starts.to(dtype), locations, weights, im2col_step=im2col_step)
