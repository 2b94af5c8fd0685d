"""Between PyTorch's tensors and the layouts that memest.kernels works on."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from memest.from_torch.gpu.tensors import dtype_name
from memest.kernels.layout import Layout, dense, elementwise, formatted, is_channels_last, is_contiguous, is_dense


def layout_of(x: Tensor) -> Layout:
    return Layout(tuple(x.shape), x.stride(), dtype_name(x.dtype))


def dense_like(x: Tensor, dtype: torch.dtype | None = None) -> Layout:
    """The layout of a contiguous tensor of the same shape."""
    return dense(tuple(x.shape), dtype_name(dtype or x.dtype))


def tensor_of(layout: Layout) -> Tensor:
    return torch.empty_strided(layout.shape, layout.strides, dtype=getattr(torch, layout.dtype), device="meta")


def suggested_format(x: Tensor) -> torch.memory_format:
    """Tensor::suggest_memory_format, which Python lacks."""
    if not is_channels_last(layout_of(x)):
        return torch.contiguous_format
    return torch.channels_last if x.dim() == 4 else torch.channels_last_3d


def iterated(result: Tensor, operands: Sequence[object]) -> Tensor:
    """An elementwise result with TensorIterator's strides. An operand that is no tensor is a number.

    Meta kernels may choose others, as on an axis of length 1, where they decide if one image counts as channels-last.
    """
    layouts = [layout_of(x) for x in operands if isinstance(x, Tensor)]
    shape, dtype = tuple(result.shape), dtype_name(result.dtype)
    layout = elementwise(shape, dtype, *layouts)
    if len(layouts) == len(operands) and all(each.shape == shape for each in layouts):
        if all(map(is_contiguous, layouts)):
            layout = dense(shape, dtype)
        elif len(shape) == 4 and all(is_contiguous(each, True) for each in layouts):
            layout = formatted(shape, dtype, True)
        elif is_dense(layouts[0]) and all(each.strides == layouts[0].strides for each in layouts):
            layout = layouts[0]._replace(dtype=dtype)
    return result if layout.strides == result.stride() else tensor_of(layout)
