"""Pooling, resampling, padding and unfolding. Many of these kernels know one layout, and copy to and from it."""

from __future__ import annotations

from math import prod
from typing import Any

from torch import Tensor

from memest.from_torch.gpu.operators.kernel import Kernel
from memest.from_torch.gpu.operators.layouts import dense_like, layout_of
from memest.from_torch.gpu.operators.rules.registry import copies, rule
from memest.from_torch.gpu.tensors import dtype_name, tensors_in
from memest.kernels.layout import dense, formatted, is_channels_last

_MIN_NHWC_CHANNELS = 4


def _is_last(x: Tensor) -> bool:
    return is_channels_last(layout_of(x))


def _results(kernel: Kernel, channels_last: bool) -> Any:
    results = kernel.run()
    made = [kernel.empty(formatted(tuple(x.shape), dtype_name(x.dtype), channels_last)) for x in tensors_in(results)]
    return made[0] if isinstance(results, Tensor) else tuple(made)


@rule("max_pool2d_with_indices", "max_pool3d_with_indices", "avg_pool2d")
def in_either_layout(kernel: Kernel, x: Tensor, *_: Any) -> Any:
    results = _results(kernel, _is_last(x))
    with copies(kernel, x, channels_last=_is_last(x)):
        return results


@rule("_adaptive_avg_pool2d")
def copying_first(kernel: Kernel, x: Tensor, *_: Any) -> Any:
    with copies(kernel, x if x.dim() == 4 else None, channels_last=_is_last(x)):
        return _results(kernel, _is_last(x))


@rule("max_pool2d_with_indices_backward", "avg_pool2d_backward")
def gradient_reading_the_input(kernel: Kernel, dy: Tensor, x: Tensor, *_: Any) -> Any:
    dx = _results(kernel, _is_last(x))
    with copies(kernel, x, dy, channels_last=_is_last(x)):
        return dx


@rule("max_pool3d_with_indices_backward", "_adaptive_avg_pool2d_backward")
def gradient_in_either_layout(kernel: Kernel, dy: Tensor, x: Tensor, *_: Any) -> Any:
    dx = _results(kernel, _is_last(x))
    with copies(kernel, dy, channels_last=_is_last(x)):
        return dx


@rule("avg_pool3d", "reflection_pad1d", "reflection_pad2d", "reflection_pad3d", "fractional_max_pool2d_backward")
@rule("avg_pool3d_backward", "_adaptive_avg_pool3d_backward", "adaptive_max_pool3d_backward")
@rule("reflection_pad1d_backward", "reflection_pad2d_backward", "upsample_bicubic2d_backward")
@rule("upsample_nearest1d", "_upsample_nearest_exact1d", "upsample_nearest1d_backward", "upsample_linear1d_backward")
@rule("_upsample_nearest_exact1d_backward", "upsample_nearest3d_backward", "_upsample_nearest_exact3d_backward")
def channels_first_only(kernel: Kernel, x: Tensor, *_: Any) -> Any:
    results = _results(kernel, False)
    with copies(kernel, x):
        return results


@rule("_adaptive_avg_pool3d", "adaptive_max_pool3d")
def adaptive_volume(kernel: Kernel, x: Tensor, *_: Any) -> Any:
    """Without a batch axis, the kernel reads any strides."""
    return channels_first_only(kernel, x) if x.dim() == 5 else _results(kernel, False)


@rule("adaptive_max_pool2d")
def adaptive_maximum(kernel: Kernel, x: Tensor, *_: Any) -> Any:
    return through_channels_first(kernel, x) if x.dim() == 4 else _results(kernel, False)


@rule("_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa", "upsample_nearest3d")
@rule("_upsample_nearest_exact3d", "upsample_trilinear3d_backward")
def through_channels_first(kernel: Kernel, x: Tensor, *_: Any) -> Any:
    """The results have the input's layout, but are computed in contiguous buffers."""
    results = _results(kernel, _is_last(x))
    with copies(kernel, *tensors_in(results), x):
        return results


@rule("adaptive_max_pool2d_backward")
def adaptive_max_pool_gradient(kernel: Kernel, dy: Tensor, x: Tensor, indices: Tensor) -> Any:
    dx = _results(kernel, _is_last(x))
    with copies(kernel, dy, indices, dx):
        return dx


@rule("_upsample_bilinear2d_aa_backward", "_upsample_bicubic2d_aa_backward")
def antialiased_gradient(kernel: Kernel, dy: Tensor, *_: Any) -> Any:
    dx = _results(kernel, _is_last(dy))
    with copies(kernel, dy):
        return dx


@rule("upsample_nearest2d", "_upsample_nearest_exact2d")
@rule("upsample_nearest2d_backward", "_upsample_nearest_exact2d_backward", "upsample_bilinear2d_backward")
def resize(kernel: Kernel, x: Tensor, *_: Any) -> Any:
    """The channels-last kernels need a few channels. An image of the same size is only copied."""
    if kernel.run().shape == x.shape:
        return _results(kernel, _is_last(x))
    has_kernel = _is_last(x) and x.shape[1] >= _MIN_NHWC_CHANNELS
    return (in_either_layout if has_kernel else through_channels_first)(kernel, x)


@rule("upsample_bilinear2d", "upsample_bicubic2d", "upsample_trilinear3d")
def with_any_strides(kernel: Kernel, x: Tensor, *_: Any) -> Any:
    return _results(kernel, _is_last(x))


@rule("pixel_shuffle", "pixel_unshuffle", "glu_backward")
def contiguous_result(kernel: Kernel, *_: Any) -> Any:
    return _results(kernel, False)


@rule("im2col", "col2im")
def unfold(kernel: Kernel, x: Tensor, *_: Any) -> Any:
    """The result starts at the input's size and is resized. That never shrinks it, so fold's stays too large."""
    shape = tuple(kernel.run().shape)
    start = kernel.empty(dense((x.numel(),), dtype_name(x.dtype)))
    with copies(kernel, x):
        return start[: prod(shape)].view(shape) if prod(shape) <= x.numel() else _results(kernel, False)


@rule("cudnn_grid_sampler_backward")
def grid_sampler_gradients(kernel: Kernel, x: Tensor, grid: Tensor, dy: Tensor) -> Any:
    with copies(kernel, x, grid, dy):
        return kernel.empty(dense_like(x)), kernel.empty(dense_like(grid))


@rule("fractional_max_pool3d_backward")
def fractional_volume_gradient(kernel: Kernel, dy: Tensor, x: Tensor, *_: Any) -> Tensor:
    """It has no meta kernel."""
    with copies(kernel, dy):
        return kernel.empty(dense_like(x))
