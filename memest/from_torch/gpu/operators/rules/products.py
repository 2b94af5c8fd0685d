"""Matrix products through cuBLAS, after ATen/native/cuda/Blas.cpp."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from memest.from_torch.gpu.operators.kernel import Kernel
from memest.from_torch.gpu.operators.rules.registry import meta_results, rule
from memest.from_torch.gpu.tensors import dtype_name
from memest.kernels.cublas import use_cublas
from memest.kernels.layout import dense
from memest.kernels.memory import holding


def _matrix_copy(x: Tensor) -> int:
    """cuBLAS reads rows or columns that are contiguous and don't overlap. Any other matrix is copied."""
    (rows, columns), (down, across) = x.shape[-2:], x.stride()[-2:]
    by_rows, by_columns = across == 1 and down >= max(1, columns), down == 1 and across >= max(1, rows)
    return 0 if by_rows or by_columns or x.is_contiguous() else x.numel() * x.element_size()


def _operand_copy(x: Tensor, result: Tensor) -> int:
    """cuBLAS conjugates only a matrix that it also transposes."""
    is_transposed = x.stride(-1) != 1 and 1 not in result.shape[-2:]
    return x.nbytes if x.is_conj() and not is_transposed else _matrix_copy(x)


def _multiply(kernel: Kernel, a: Tensor, b: Tensor, lt: bool = False, into: Tensor | None = None) -> Any:
    if a.dtype != b.dtype:  # the meta kernel lets this pass
        raise RuntimeError(f"mat1 and mat2 must have the same dtype, but got {a.dtype} and {b.dtype}")
    result = meta_results(kernel) if into is None else into
    with holding(kernel, _operand_copy(b, result), _operand_copy(a, result)):
        if a.numel() and b.numel():
            use_cublas(kernel, lt)
    return result


@rule("mm", "mm.out", "mm.dtype", "bmm", "bmm.out", "bmm.dtype", "_int_mm")
def product(kernel: Kernel, a: Tensor, b: Tensor, *_: Any, **__: Any) -> Any:
    return _multiply(kernel, a, b)


@rule("baddbmm", "baddbmm_", "baddbmm.out", "baddbmm.dtype", "addmm_")
def added_product(kernel: Kernel, addend: Tensor, a: Tensor, b: Tensor, **_: Any) -> Any:
    return _multiply(kernel, a, b)


@rule("mm.dtype_out", "bmm.dtype_out", "addmm.dtype_out", "baddbmm.dtype_out")
def product_into_another_dtype(kernel: Kernel, *args: Any, out: Tensor, **_: Any) -> Any:
    """They have no meta kernels."""
    *_addend, a, b, _dtype = args
    return _multiply(kernel, a, b, into=out.resize_((*a.shape[:-1], b.shape[-1])))


@rule("addmm.dtype")
def added_product_in_another_dtype(kernel: Kernel, addend: Tensor, a: Tensor, b: Tensor, dtype: Any, **_: Any) -> Any:
    return _multiply(kernel, a, b, into=kernel.empty(dense((len(a), b.shape[1]), dtype_name(dtype))))


@rule("addbmm", "addbmm_")
def summed_products(kernel: Kernel, addend: Tensor, a: Tensor, b: Tensor, **_: Any) -> Any:
    """One pair of matrices at a time."""
    shape = a.shape[1], b.shape[2]
    result = addend.resize_(shape) if kernel.op.__name__.startswith("addbmm_") else meta_results(kernel)
    return _multiply(kernel, a[0], b[0], into=result) if len(a) else result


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
