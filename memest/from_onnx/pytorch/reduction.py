"""Sums and means of the device's tensors."""

from __future__ import annotations

from memest.from_onnx.graph import Shape
from memest.from_onnx.pytorch.device import Tensor
from memest.kernels.layout import dense
from memest.kernels.reduction import run_reduction


def reduce(x: Tensor, axes: Shape, shape: Shape, dtype: str | None = None) -> Tensor:
    result = x.new(dense(shape, dtype or x.dtype))
    run_reduction(x.device, x.layout, axes)
    return result


def sum_to(x: Tensor, shape: Shape) -> Tensor:
    """Undoes a broadcast."""
    padded = (1,) * (len(x.shape) - len(shape)) + shape
    return reduce(x, tuple(axis for axis, (old, new) in enumerate(zip(x.shape, padded)) if old != new), shape)
