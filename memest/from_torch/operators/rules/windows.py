"""Pooling, resampling and padding."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from memest.from_torch.kernel import Kernel
from memest.from_torch.operators.layouts import dtype_name, layout_of
from memest.from_torch.operators.rules.registry import copies, rule
from memest.kernels.layout import formatted, is_channels_last
from memest.kernels.memory import copy_size


def _in_format(kernel: Kernel, channels_last: bool) -> Any:
    results = kernel.run()
    tensors = [results] if isinstance(results, Tensor) else results
    made = [kernel.empty(formatted(tuple(x.shape), dtype_name(x.dtype), channels_last)) for x in tensors]
    return made[0] if isinstance(results, Tensor) else tuple(made)


def _is_last(x: Tensor) -> bool:
    return is_channels_last(layout_of(x))


@rule("max_pool2d_with_indices", "avg_pool2d", "max_pool3d_with_indices", "upsample_nearest2d", "upsample_bilinear2d")
def pool(kernel: Kernel, x: Tensor, *_: Any) -> Any:
    results = _in_format(kernel, _is_last(x))
    kernel.scratch(copy_size(layout_of(x), _is_last(x)))
    return results


@rule("max_pool2d_with_indices_backward", "avg_pool2d_backward", "max_pool3d_with_indices_backward")
def pool_gradient(kernel: Kernel, dy: Tensor, x: Tensor, *_: Any) -> Any:
    dx = _in_format(kernel, _is_last(x))
    with copies(kernel, x, dy, channels_last=_is_last(x)):
        return dx


@rule("upsample_nearest2d_backward", "upsample_bilinear2d_backward")
def resize_gradient(kernel: Kernel, dy: Tensor, *_: Any) -> Any:
    return pool(kernel, dy)
