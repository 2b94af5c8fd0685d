"""Distances between rows, after ATen/native/Distance.cpp and cuda/DistanceKernel.cu."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from memest.from_torch.gpu.operators.kernel import Kernel
from memest.from_torch.gpu.operators.layouts import dense_like
from memest.from_torch.gpu.operators.rules.registry import copies, inner_calls, meta_results, rule
from memest.kernels.layout import dense
from memest.kernels.memory import holding
from memest.kernels.reduction import run_reduction


@rule("_cdist_forward")
def distances(kernel: Kernel, a: Tensor, b: Tensor, *_: Any) -> Any:
    batch = kernel.run().shape[:-2]
    with copies(kernel, *(x.expand(*batch, *x.shape[-2:]) for x in (a, b))):
        return meta_results(kernel)


@rule("_cdist_backward")
def distances_gradient(kernel: Kernel, dy: Tensor, a: Tensor, b: Tensor, p: float, y: Tensor) -> Tensor:
    """It writes each pair's share of the gradient, for every column, and then sums over the rows of `b`."""
    batch = y.shape[:-2]
    a, b = (x.expand(*batch, *x.shape[-2:]) for x in (a, b))
    with copies(kernel, a, b, y, dy):
        result = kernel.empty(dense_like(a))
        shares = dense((batch.numel(), b.shape[-2], *a.shape[-2:]), dense_like(a).dtype)
        with holding(kernel, a.nbytes * b.shape[-2] * (p != 0)):
            run_reduction(kernel, shares, (1,))
    return result


@rule("_pdist_backward")
def pairwise_gradient(kernel: Kernel, dy: Tensor, x: Tensor, p: float, y: Tensor) -> Tensor:
    result = meta_results(kernel)
    if p and y.numel():
        with inner_calls(kernel):
            shares = x.new_empty((len(x) - 1, *x.shape))
        run_reduction(kernel, dense_like(shares), (0,))
    return result  # type: ignore[no-any-return]
