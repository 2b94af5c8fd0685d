"""Matrix products through cuBLAS, after ATen/native/cuda/Blas.cpp."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from memest.from_torch.gpu.operators.kernel import Kernel
from memest.from_torch.gpu.operators.rules.registry import meta_results, rule
from memest.kernels.cublas import use_cublas
from memest.kernels.memory import holding


def _matrix_copy(x: Tensor) -> int:
    """cuBLAS reads rows or columns that are contiguous and don't overlap. Any other matrix is copied."""
    (rows, columns), (down, across) = x.shape[-2:], x.stride()[-2:]
    by_rows, by_columns = across == 1 and down >= max(1, columns), down == 1 and across >= max(1, rows)
    return 0 if by_rows or by_columns or x.is_contiguous() else x.numel() * x.element_size()


def _multiply(kernel: Kernel, a: Tensor, b: Tensor, lt: bool = False) -> Any:
    if a.dtype != b.dtype:  # the meta kernel lets this pass
        raise RuntimeError(f"mat1 and mat2 must have the same dtype, but got {a.dtype} and {b.dtype}")
    result = meta_results(kernel)
    with holding(kernel, _matrix_copy(b), _matrix_copy(a)):
        if a.numel() and b.numel():
            use_cublas(kernel, lt)
    return result


@rule("mm", "mm.out", "mm.dtype", "bmm", "bmm.out", "bmm.dtype", "_int_mm")
def product(kernel: Kernel, a: Tensor, b: Tensor, *_: Any, **__: Any) -> Any:
    return _multiply(kernel, a, b)


@rule("baddbmm", "baddbmm_", "baddbmm.out", "addbmm", "addmm_")
def added_product(kernel: Kernel, addend: Tensor, a: Tensor, b: Tensor, **_: Any) -> Any:
    return _multiply(kernel, a, b)


@rule("addmm", "addmm.out", "_addmm_activation")
def biased_product(kernel: Kernel, bias: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, **_: Any) -> Any:
    """cuBLASLt adds a bias vector as it writes the product."""
    is_vector = bias.numel() == b.shape[-1] == bias.shape[-1] if bias.dim() else False
    return _multiply(kernel, a, b, lt=is_vector and beta == 1 and bias.is_contiguous() and min(b.shape) > 1)


@rule("_scaled_mm")
def float8_product(kernel: Kernel, *_: Any, **__: Any) -> Any:
    result = meta_results(kernel)
    use_cublas(kernel, lt=True)
    return result


@rule("mv", "addmv", "addmv_", "dot", "vdot")
def vector_product(kernel: Kernel, *operands: Tensor, **_: Any) -> Any:
    result = meta_results(kernel)
    with holding(kernel, *(_matrix_copy(x) for x in operands if x.dim() == 2)):
        use_cublas(kernel)
    return result


@rule("_trilinear")
def bilinear_form(kernel: Kernel, *operands: Any) -> Any:
    """One product for each output feature, through a buffer of about an input's size."""
    result = meta_results(kernel)
    with holding(kernel, operands[0].nbytes):
        use_cublas(kernel)
    return result


@rule("_grouped_mm")
def grouped_product(kernel: Kernel, a: Tensor, b: Tensor, *args: Any, **kwargs: Any) -> Any:
    """CUTLASS serves bf16 on Hopper and the B200. Anything else is a loop of cuBLAS calls into slices of the result."""
    narrow = (x.new_empty_strided(x.shape, x.stride(), dtype=torch.bfloat16) for x in (a, b))  # all that meta takes
    shaped = kernel.op(*narrow, *args[:2], **{name: each for name, each in kwargs.items() if name != "out_dtype"})
    result = a.new_empty_strided(shaped.shape, shaped.stride())
    kernel.allocate(result)
    if a.dtype != torch.bfloat16 or kernel.gpu.capability[0] not in (9, 10):
        use_cublas(kernel)
    return result
