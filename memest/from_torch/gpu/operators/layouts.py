"""Between PyTorch's tensors and the layouts that memest.kernels works on."""

from __future__ import annotations

import torch
from torch import Tensor

from memest.from_torch.gpu.tensors import dtype_name
from memest.kernels.layout import Layout, dense, is_channels_last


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
