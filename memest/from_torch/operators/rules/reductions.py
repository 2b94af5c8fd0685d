"""Sums, means, norms and extremes, after ATen/native/ReduceOps.cpp and cuda/Reduce.cuh."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from memest.from_torch.kernel import Kernel
from memest.from_torch.operators.layouts import dtype_name, layout_of
from memest.from_torch.operators.rules.registry import meta_results, rule
from memest.kernels.layout import like, size_of
from memest.kernels.memory import holding
from memest.kernels.reduction import run_reduction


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
