"""Fourier transforms through cuFFT, and factorisations through cuSOLVER."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from memest.from_torch.gpu.operators.kernel import Kernel
from memest.from_torch.gpu.operators.layouts import dense_like, layout_of
from memest.from_torch.gpu.operators.rules.registry import meta_results, rule
from memest.from_torch.gpu.tensors import dtype_name
from memest.kernels.cublas import use_cublas
from memest.kernels.layout import dense, permuted, viewed
from memest.kernels.memory import briefly

_MAX_SINGLE_PASS_LENGTH = 4096


def _needs_workspace(length: int) -> bool:
    """cuFFT does without one for a short axis whose length has no prime factor above 7."""
    rest = length
    for prime in (2, 3, 5, 7):
        while rest > 1 and rest % prime == 0:
            rest //= prime
    return length > _MAX_SINGLE_PASS_LENGTH or rest > 1


@rule("_fft_r2c", "_fft_c2c", "_fft_c2r")
def fourier_transform(kernel: Kernel, x: Tensor, dims: Sequence[int], *_: Any) -> Any:
    """The other axes are flattened into one batch, which may copy. A transform to real values overwrites its input."""
    if x.dtype == torch.bfloat16:
        raise RuntimeError("Unsupported dtype BFloat16: cuFFT needs float32, float64 or float16")
    y = kernel.run()
    if not dims:
        return y
    batch_axes = sorted((axis for axis in range(x.dim()) if axis not in dims), key=lambda axis: -x.stride()[axis])
    order = (*batch_axes, *dims)
    result = kernel.empty(dense(tuple(y.shape), dtype_name(y.dtype), order[::-1]))
    to_real = not y.is_complex()
    source = dense_like(x) if to_real else layout_of(x)
    batched = (prod(x.shape[axis] for axis in batch_axes), *(x.shape[axis] for axis in dims))
    reshaped = x.nbytes * (viewed(permuted(source, order), batched) is None)
    workspace = max(x.nbytes, y.nbytes) * any(_needs_workspace(max(x.shape[axis], y.shape[axis])) for axis in dims)
    briefly(kernel, x.nbytes * to_real, reshaped, workspace)
    return result


@rule("_linalg_svd", "_linalg_eigh", "linalg_qr", "linalg_cholesky_ex")
@rule("linalg_lu_factor_ex", "_linalg_det", "_linalg_slogdet")
def factorisation(kernel: Kernel, x: Tensor, *_: Any, **__: Any) -> Any:
    kernel.assume(
        "A matrix factorisation (torch.linalg) is counted as its results and one copy of its input. "
        "cuSOLVER's own workspace is not known, and can be several times as large."
    )
    results = meta_results(kernel)
    kernel.scratch(x.nbytes)
    return results


@rule("linalg_inv_ex", "_linalg_solve_ex", "linalg_solve_triangular")
def solution(kernel: Kernel, x: Tensor, *_: Any, **__: Any) -> Any:
    """cuBLAS solves the triangular systems."""
    results = factorisation(kernel, x)
    use_cublas(kernel)
    return results
