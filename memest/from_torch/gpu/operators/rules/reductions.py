"""Reductions, scans and sorts, after ATen/native/ReduceOps.cpp and cuda/{Reduce.cuh,Sort.cpp}."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from memest.from_torch.gpu.operators.kernel import Kernel
from memest.from_torch.gpu.operators.layouts import dense_like, layout_of
from memest.from_torch.gpu.operators.rules.registry import copies, meta_results, rule
from memest.from_torch.gpu.tensors import dtype_name
from memest.kernels.layout import like, size_of
from memest.kernels.memory import briefly, copy_size, holding
from memest.kernels.reduction import run_reduction
from memest.kernels.sorting import radix_sort_scratch

_WELFORD_BYTES = 16  # a running mean, sum of squares and two counts
_VALUE_AND_INDEX_BYTES = 16
_MAX_LENGTH_SORTED_IN_PLACE = 4096
_MAX_ROWS_SORTED_TOGETHER = 127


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


@rule("sum", "sum.dim_IntList", "mean", "mean.dim", "nansum")
def total(kernel: Kernel, x: Tensor, dims: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    """Integers and bools are summed as int64."""
    return _reduce(kernel, x, dims, dtype or (x.dtype if x.is_floating_point() or x.is_complex() else torch.int64))


@rule("linalg_vector_norm")
def norm(
    kernel: Kernel, x: Tensor, order: float = 2, dims: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Any:
    return _reduce(kernel, x, dims, dtype, vector=4)


@rule("amax", "amin", "any", "any.dim", "any.dims", "all", "all.dim", "all.dims")
def extreme(kernel: Kernel, x: Tensor, dims: Any = None, keepdim: bool = False) -> Any:
    return _reduce(kernel, x, dims, accumulator=x.element_size(), vector=4)


@rule("max", "min")
def extreme_of_all(kernel: Kernel, x: Tensor) -> Any:
    result = meta_results(kernel)
    with copies(kernel, x):
        run_reduction(kernel, dense_like(x), axes_of(x, None), vector=4)
    return result


@rule("max.dim", "min.dim", "argmax", "argmin")
def place_of_extreme(kernel: Kernel, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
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


@rule("sort", "sort.stable")
def sort(kernel: Kernel, x: Tensor, dim: int = -1, descending: bool = False, **_: Any) -> Any:
    """Short rows are sorted in place. Long ones go to CUB, on copies that have the sorted axis last."""
    results = meta_results(kernel)
    length, count, key = x.shape[dim] if x.dim() else 1, x.numel(), x.element_size()
    if length <= _MAX_LENGTH_SORTED_IN_PLACE:
        kernel.scratch(8 * length)
        return results
    rearranged = () if x.stride(dim) == 1 else (key * count, key * count, 8 * count)
    by_row = (8 * count, key * count) if 1 < count // length <= _MAX_ROWS_SORTED_TOGETHER else ()
    briefly(kernel, *rearranged, 8 * count, *by_row, radix_sort_scratch(count, key, 8))
    return results


@rule("topk", "kthvalue", "median.dim")
def select(kernel: Kernel, x: Tensor, *_: Any) -> Any:
    """Its digit counts, at most half a byte for each element, are left out."""
    results = meta_results(kernel)
    with copies(kernel, x):
        return results


@rule("multinomial")
def sample(kernel: Kernel, weights: Tensor, count: int, replacement: bool = False, **_: Any) -> Any:
    """It divides the weights by noise and takes the largest, or else searches their normalised running sums."""
    result = meta_results(kernel)
    briefly(kernel, *[weights.nbytes] * (3 if replacement and count > 1 else 1))
    return result


@rule("randperm", "randperm.generator")
def shuffle(kernel: Kernel, count: int, **_: Any) -> Any:
    """It sorts the numbers by random keys."""
    result = meta_results(kernel)
    briefly(kernel, result.nbytes, 8 * count, 8 * count, radix_sort_scratch(count, 8, result.element_size(), 40))
    return result


@rule("isin.Tensor_Tensor")
def is_among(kernel: Kernel, x: Tensor, candidates: Tensor, **_: Any) -> Any:
    """A few candidates are compared with every element. More are sorted along with the elements."""
    result, count = meta_results(kernel), x.numel() + candidates.numel()
    if candidates.numel() < 10 * x.numel() ** 0.145:
        briefly(kernel, x.numel() * candidates.numel(), x.numel())
    else:
        key = x.element_size()
        briefly(kernel, key * count, key * count, 8 * count, 8 * count, radix_sort_scratch(count, key, 8))
    return result
