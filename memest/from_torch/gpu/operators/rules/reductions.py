"""Reductions and scans, after ATen/native/ReduceOps.cpp and cuda/Reduce.cuh."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from memest.from_torch.gpu.operators.kernel import Kernel
from memest.from_torch.gpu.operators.layouts import dense_like, layout_of
from memest.from_torch.gpu.operators.rules.registry import copies, inner_calls, meta_results, rule
from memest.from_torch.gpu.tensors import dtype_name
from memest.kernels.layout import is_dense, like, size_of, viewed
from memest.kernels.memory import briefly, copy_size, holding
from memest.kernels.reduction import run_reduction

_WELFORD_BYTES = 16  # a running mean, sum of squares and two counts
_VALUE_AND_INDEX_BYTES = 16


def axes_of(x: Tensor, dims: int | Sequence[int] | None) -> tuple[int, ...]:
    """No axis means all of them."""
    dims = [dims] if isinstance(dims, int) else dims or range(x.dim())
    return tuple(sorted(dim % max(1, x.dim()) for dim in dims))


def _reduce(
    kernel: Kernel, x: Tensor, dims: Any, dtype: torch.dtype | None = None, accumulator: int = 0, vector: int = 0
) -> Any:
    """The input is read as `dtype`. The kernel converts half precision to fp32; any other change takes a copy."""
    results = meta_results(kernel)
    converts = dtype not in (None, x.dtype) and not (
        x.dtype in (torch.float16, torch.bfloat16) and dtype == torch.float32
    )
    source = like(layout_of(x), dtype_name(dtype)) if dtype and converts else layout_of(x)
    with holding(kernel, size_of(source) * converts):
        run_reduction(kernel, source, axes_of(x, dims), accumulator, vector)
    return results


@rule("sum", "sum.dim_IntList", "mean", "mean.dim", "nansum", "prod", "prod.dim_int")
def total(kernel: Kernel, x: Tensor, dims: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    """Integers and bools are summed as int64."""
    return _reduce(kernel, x, dims, dtype or (x.dtype if x.is_floating_point() or x.is_complex() else torch.int64))


@rule("linalg_vector_norm", "norm.ScalarOpt_dim", "norm.ScalarOpt_dim_dtype")
def norm(
    kernel: Kernel, x: Tensor, order: float = 2, dims: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Any:
    return _reduce(kernel, x, dims, dtype, vector=4)


@rule("amax", "amin", "any", "any.dim", "any.dims", "all", "all.dim", "all.dims")
def extreme(kernel: Kernel, x: Tensor, dims: Any = None, keepdim: bool = False) -> Any:
    return _reduce(kernel, x, dims, accumulator=x.element_size(), vector=4)


@rule("hash_tensor")
def hashed(kernel: Kernel, x: Tensor, dims: Any = None, **_: Any) -> Any:
    return _reduce(kernel, x, dims, accumulator=8, vector=4)


@rule("max", "min")
def extreme_of_all(kernel: Kernel, x: Tensor) -> Any:
    result = meta_results(kernel)
    with copies(kernel, x):
        run_reduction(kernel, dense_like(x), axes_of(x, None), vector=4)
    return result


@rule("aminmax")
def both_extremes(kernel: Kernel, x: Tensor, *, dim: int | None = None, **_: Any) -> Any:
    results = meta_results(kernel)
    with copies(kernel, x if dim is None else None):
        return results


@rule("histc")
def histogram(kernel: Kernel, x: Tensor, bins: int = 100, low: float = 0, high: float = 0) -> Any:
    """Without a range, it takes the least and the greatest element, each from a contiguous copy."""
    result = meta_results(kernel)
    with copies(kernel, x if low == high else None):
        return result


@rule("max.dim", "min.dim", "argmax", "argmin")
def place_of_extreme(kernel: Kernel, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    """Without an axis, the place is that in the flattened tensor."""
    with copies(kernel, x if dim is None and viewed(layout_of(x), (x.numel(),)) is None else None):
        return _reduce(kernel, x, dim, accumulator=_VALUE_AND_INDEX_BYTES, vector=4)


@rule("var.correction", "std.correction", "var_mean.correction", "std_mean.correction")
def spread(kernel: Kernel, x: Tensor, dims: Any = None, **_: Any) -> Any:
    return _reduce(kernel, x, dims, accumulator=_WELFORD_BYTES, vector=2)


@rule("cumsum", "cumprod", "_logcumsumexp", "logcumsumexp")
def scan(kernel: Kernel, x: Tensor, dim: int, *, dtype: Any = None) -> Tensor:
    """The input is cast, and then made contiguous."""
    result = kernel.empty(dense_like(x, kernel.run().dtype))
    source = layout_of(x) if x.dtype == result.dtype else like(layout_of(x), dtype_name(result.dtype))
    is_one_row = x.dim() > 0 and x.numel() == x.shape[dim]
    briefly(
        kernel, size_of(source) * (x.dtype != result.dtype), copy_size(source), is_one_row * (1023 + x.numel() // 256)
    )
    return result


@rule("count_nonzero", "count_nonzero.dim_IntList")
def count_nonzero(kernel: Kernel, x: Tensor, dims: Any = None) -> Tensor:
    with inner_calls(kernel):
        return (x != 0).sum(axes_of(x, dims) if x.dim() else None)


@rule("renorm", "renorm_")
def renormalise(kernel: Kernel, x: Tensor, order: float, dim: int, most: float) -> Any:
    result = meta_results(kernel)
    run_reduction(kernel, layout_of(x), tuple(axis for axis in range(x.dim()) if axis != dim % x.dim()), vector=4)
    return result


@rule("_foreach_norm.Scalar")
def norms(kernel: Kernel, tensors: Sequence[Tensor], order: float = 2, dtype: torch.dtype | None = None) -> Any:
    """Its one kernel takes the usual orders of dense tensors. Others are reduced one by one."""
    if order in (1, 2, float("inf")) and all(is_dense(layout_of(x)) for x in tensors):
        return [x.new_empty((), dtype=(dtype or x.dtype).to_real()) for x in tensors]
    with inner_calls(kernel):
        return [torch.linalg.vector_norm(x, order, dtype=dtype) for x in tensors]


@rule("_foreach_max")
def maxima(kernel: Kernel, tensors: Sequence[Tensor]) -> Any:
    with inner_calls(kernel):
        return [x.new_empty(()) if is_dense(layout_of(x)) else x.max() for x in tensors]
