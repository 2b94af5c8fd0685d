"""Batch, layer, RMS and group norm, and softmax."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from memest.from_torch.gpu.operators.choices.layers import describe_batch_norm
from memest.from_torch.gpu.operators.kernel import Kernel
from memest.from_torch.gpu.operators.layouts import dense_like, layout_of
from memest.from_torch.gpu.operators.rules.registry import copies, meta_results, rule
from memest.from_torch.gpu.tensors import dtype_name
from memest.kernels.batch_norm import batch_norm_backward, batch_norm_forward
from memest.kernels.layer_norm import group_norm_backward, layer_norm_backward, layer_norm_forward
from memest.kernels.layout import Layout, dense, like, size_of
from memest.kernels.memory import briefly, copy_size, holding
from memest.kernels.reduction import run_reduction


@rule("cudnn_batch_norm")
def cudnn_batch_norm(
    kernel: Kernel, x: Tensor, weight: Tensor, bias: Any, mean: Any, variance: Any, training: bool, *_: Any
) -> Any:
    y, *statistics = batch_norm_forward(kernel, describe_batch_norm(x, weight, training), layout_of(x), cudnn=True)
    return y, *(statistics or [weight.new_empty(0), weight.new_empty(0)]), x.new_empty(0, dtype=torch.uint8)


@rule("native_batch_norm", "_native_batch_norm_legit")
def native_batch_norm(
    kernel: Kernel, x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, *_: Any
) -> Any:
    return tuple(batch_norm_forward(kernel, describe_batch_norm(x, weight, training), layout_of(x), cudnn=False))


@rule("_native_batch_norm_legit.no_stats")
def batch_norm_without_statistics(kernel: Kernel, x: Tensor, weight: Any, bias: Any, *rest: Any) -> Any:
    return native_batch_norm(kernel, x, weight, bias, None, None, *rest)


@rule("_batch_norm_with_update")
def batch_norm_with_update(kernel: Kernel, x: Tensor, weight: Any, *_: Any) -> Any:
    results = batch_norm_forward(kernel, describe_batch_norm(x, weight, True), layout_of(x), cudnn=False)
    return *results, x.new_empty(0, dtype=torch.uint8)


@rule("cudnn_batch_norm_backward")
def cudnn_batch_norm_gradients(kernel: Kernel, x: Tensor, dy: Tensor, weight: Tensor, *_: Any) -> Any:
    norm = describe_batch_norm(x, weight, True)
    return tuple(batch_norm_backward(kernel, norm, layout_of(dy), layout_of(x), (True, True, True), cudnn=True))


@rule("native_batch_norm_backward")
def native_batch_norm_gradients(kernel: Kernel, dy: Tensor, x: Tensor, weight: Any, *rest: Any) -> Any:
    *_, saved_deviations, training, _eps, wanted = rest
    norm = describe_batch_norm(x, weight, training)
    after_cudnn = saved_deviations is None or not saved_deviations.numel()
    return tuple(batch_norm_backward(kernel, norm, layout_of(dy), layout_of(x), tuple(wanted), cudnn=after_cudnn))


def _per_channel(kernel: Kernel, x: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    return kernel.empty(dense((x.shape[1],), dtype_name(dtype)))


@rule("batch_norm_stats", "batch_norm_gather_stats", "batch_norm_gather_stats_with_counts")
def shared_statistics(kernel: Kernel, x: Tensor, *_: Any) -> Any:
    """SyncBatchNorm takes batch norm's steps one by one. None of them has a meta kernel."""
    return _per_channel(kernel, x), _per_channel(kernel, x)


@rule("batch_norm_backward_reduce")
def shared_sums(
    kernel: Kernel, dy: Tensor, x: Tensor, mean: Tensor, deviations: Tensor, weight: Any, *wanted: bool
) -> Any:
    sums = [_per_channel(kernel, x) if wanted[0] else None for _ in range(2)]
    dtype = torch.float32 if weight is None else weight.dtype
    return *sums, *(_per_channel(kernel, x, dtype) if wants else None for wants in wanted[1:])


@rule("batch_norm_elemt", "batch_norm_backward_elemt")
def shared_normalisation(kernel: Kernel, x: Tensor, *_: Any) -> Tensor:
    return kernel.empty(like(layout_of(x)))


@rule("native_layer_norm")
def layer_norm(kernel: Kernel, x: Tensor, shape: Sequence[int], weight: Any, bias: Any, eps: float) -> Any:
    rows = x.shape[: x.dim() - len(shape)]
    if tuple(x.shape[len(rows) :]) != tuple(shape):
        return meta_results(kernel)
    statistic = dense((*rows, *[1] * len(shape)), "float64" if x.dtype == torch.float64 else "float32")
    with copies(kernel, weight, bias):
        return tuple(layer_norm_forward(kernel, layout_of(x), [statistic, statistic]))


def _wanted(tensors: Sequence[Tensor | None], mask: Sequence[bool]) -> list[Layout | None]:
    return [layout_of(x) if wants and x is not None else None for x, wants in zip(tensors, mask)]


@rule("native_layer_norm_backward")
def layer_norm_gradients(kernel: Kernel, dy: Tensor, x: Tensor, shape: Sequence[int], *rest: Any) -> Any:
    *_, weight, bias, mask = rest
    with copies(kernel, weight, bias):
        wanted = _wanted((x, weight, bias), mask)
        return tuple(layer_norm_backward(kernel, layout_of(dy), layout_of(x), prod(shape), wanted))


@rule("_fused_rms_norm_backward")
def rms_norm_gradients(kernel: Kernel, dy: Tensor, x: Tensor, shape: Sequence[int], *rest: Any) -> Any:
    _, weight, mask = rest
    with copies(kernel, weight):
        wanted = _wanted((x, weight), mask)
        return tuple(layer_norm_backward(kernel, layout_of(dy), layout_of(x), prod(shape), wanted))


@rule("native_group_norm")
def group_norm(
    kernel: Kernel, x: Tensor, weight: Any, bias: Any, batch: int, channels: int, pixels: int, groups: int, eps: float
) -> Any:
    """The affine step is folded into a scale and a shift for each sample and channel."""
    statistic = dense((batch, groups), dtype_name(x.dtype))
    results = layer_norm_forward(kernel, layout_of(x), [statistic, statistic])
    if pixels > 1 and (weight is not None or bias is not None):
        briefly(kernel, 4 * batch * channels, 4 * batch * channels)
    return tuple(results)


@rule("native_group_norm_backward")
def group_norm_gradients(
    kernel: Kernel, dy: Tensor, x: Tensor, mean: Any, deviations: Any, weight: Any, *rest: Any
) -> Any:
    *_, groups, mask = rest
    return tuple(group_norm_backward(kernel, layout_of(dy), layout_of(x), groups, _wanted((x, weight, weight), mask)))


@rule("_softmax", "_log_softmax")
def softmax(kernel: Kernel, x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    y = kernel.empty(dense_like(x, torch.float32 if half_to_float else x.dtype))
    kernel.scratch(copy_size(layout_of(x)))
    return y


@rule("_masked_softmax")
def masked_softmax(kernel: Kernel, x: Tensor, *_: Any) -> Tensor:
    return softmax(kernel, x, -1, False)


@rule("_safe_softmax")
def safe_softmax(kernel: Kernel, x: Tensor, dim: int, dtype: Any = None) -> Tensor:
    """It then zeroes the rows whose scores are all -inf."""
    y = softmax(kernel, x, dim, False)
    if x.dim():
        with holding(kernel, x.numel(), x.numel() // max(1, x.shape[dim])):
            run_reduction(kernel, like(layout_of(x), "bool"), (dim % x.dim(),), accumulator=1, vector=4)
            kernel.scratch(x.element_size())
    return y


@rule("_log_softmax_backward_data")
def log_softmax_gradient(kernel: Kernel, dy: Tensor, y: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    dx = kernel.empty(dense_like(dy, dtype))
    briefly(kernel, copy_size(layout_of(dy)), copy_size(layout_of(y)))
    return dx


@rule("_softmax_backward_data")
def softmax_gradient(kernel: Kernel, dy: Tensor, y: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    """The kernel is given dy * y, which is laid out like dy."""
    dx = kernel.empty(dense_like(dy, dtype))
    product = layout_of(dy * y)
    briefly(kernel, size_of(product), copy_size(product), copy_size(layout_of(y)))
    return dx


@rule("_masked_softmax_backward")
def masked_softmax_gradient(kernel: Kernel, dy: Tensor, y: Tensor, mask: Tensor, dim: int | None = None) -> Tensor:
    return softmax_gradient(kernel, dy, y, -1, dy.dtype)
