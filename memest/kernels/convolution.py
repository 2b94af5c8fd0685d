"""The workspace that PyTorch asks of the caching allocator for a convolution, as on an H100 with cuDNN 9.19.

Forward allocates y, then a workspace. Backward allocates dx and a workspace, then dw and a workspace. Each workspace is
freed at once. PyTorch's own depthwise kernels take none, and allocate dw before dx.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache

from memest.kernels.convolution_plans import Direction, Problem
from memest.kernels.convolution_trees import measured_model, predict

__all__ = ["Convolution", "Direction", "as_problem", "convolution_workspace", "uses_cudnn"]

_TRANSPOSED: dict[Direction, Direction] = {"forward": "data", "data": "forward", "weight": "weight"}


@dataclass(frozen=True, slots=True)
class Convolution:
    """The tuples have one entry per spatial axis; padding is that of one side."""

    batch: int
    in_channels: int
    out_channels: int
    input: tuple[int, ...]
    output: tuple[int, ...]
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int = 1
    transposed: bool = False
    dtype: str = "float32"
    channels_last: bool = False


def uses_cudnn(conv: Convolution) -> bool:
    """PyTorch has its own kernels, with no workspace, for channels-first depthwise convolutions (Convolution.cpp)."""
    if conv.transposed or conv.channels_last or not conv.groups == conv.in_channels > 1:
        return True
    return conv.dtype == "float16" and _cudnn_is_faster_depthwise(as_problem(conv))


def _cudnn_is_faster_depthwise(p: Problem) -> bool:
    if len(p.input) != 2 or max(p.dilation) > 1 or p.groups < 32 or (p.stride[0] != p.stride[1] and p.input[0] > 1):
        return False
    (height, width), kernel, stride = p.input, p.kernel[1], p.stride[1]
    if height == 1 and stride == 1:
        return True
    if p.kernel not in ((1, 1), (3, 3), (5, 5)) or width < 7 or stride > 2:
        return False
    if stride == 1:
        return True
    if p.batch == 1:
        return kernel > 1 or width <= 28
    if kernel == 1:
        return p.batch <= 16 and p.groups >= 128 and width == 7
    return p.groups >= 512 or (p.groups >= 256 and width >= 28)


def as_problem(conv: Convolution) -> Problem:
    channels = conv.in_channels // conv.groups, conv.out_channels // conv.groups
    c, k = channels[::-1] if conv.transposed else channels
    height = (1,) * (len(conv.input) == 1)
    x, y = (conv.output, conv.input) if conv.transposed else (conv.input, conv.output)
    x, y, kernel, stride, dilation = (height + axes for axes in (x, y, conv.kernel, conv.stride, conv.dilation))
    padding = (0,) * len(height) + conv.padding
    return Problem(
        conv.batch, conv.groups, c, k, x, y, kernel, stride, padding, dilation, conv.dtype, conv.channels_last
    )


@lru_cache(maxsize=4096)
def convolution_workspace(conv: Convolution, direction: Direction) -> int:
    """Bytes for cuDNN's default plan: the forward pass, or the gradient of the input ("data") or of the weights."""
    if not uses_cudnn(conv) or 0 in (conv.batch, conv.in_channels, conv.out_channels, *conv.input, *conv.output):
        return 0
    return predict(measured_model(), as_problem(conv), _TRANSPOSED[direction] if conv.transposed else direction)
