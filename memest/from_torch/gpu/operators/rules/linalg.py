"""Factorisations and solvers, after ATen/native/{BatchLinearAlgebra,LinearAlgebra}.cpp and cuda/linalg/."""

from __future__ import annotations

from math import prod
from typing import Any

import torch
from torch import Tensor

from memest.from_torch.gpu.operators.kernel import Kernel
from memest.from_torch.gpu.operators.layouts import dense_like
from memest.from_torch.gpu.operators.rules.registry import copies, meta_results, rule
from memest.from_torch.gpu.operators.rules.scatter import scatter_in_order
from memest.from_torch.gpu.tensors import broadcast_shapes, tensors_in
from memest.kernels import solver
from memest.kernels.cublas import use_cublas
from memest.kernels.memory import briefly, holding

_POINTER = 8  # a batched routine is given the address of each matrix
_MAX_SIDE_PIVOTED_IN_PLACE = 16


def _batch(x: Tensor) -> int:
    return prod(x.shape[:-2])


def _broadcast_bytes(matrix: Tensor, result: Tensor) -> int:
    return max(_batch(matrix), _batch(result)) * prod(matrix.shape[-2:]) * matrix.element_size()


def _workspace(kernel: Kernel, x: Tensor, elements: int) -> None:
    kernel.scratch(elements * x.element_size() if x.numel() else 0)


@rule("linalg_cholesky_ex", "linalg_lu_factor_ex")
def in_the_result(kernel: Kernel, x: Tensor, **_: Any) -> Any:
    results = meta_results(kernel)
    kernel.scratch(_POINTER * _batch(x))
    return results


@rule("linalg_ldl_factor_ex")
def ldl(kernel: Kernel, x: Tensor, **_: Any) -> Any:
    results = meta_results(kernel)
    _workspace(kernel, x, 64 * x.shape[-1])
    return results


@rule("_linalg_det", "_linalg_slogdet")
def determinant(kernel: Kernel, x: Tensor) -> Any:
    """Its sign comes from counting the pivots that moved."""
    results, pivots = meta_results(kernel), _batch(x) * x.shape[-1]
    briefly(kernel, 4 * _batch(x), x.element_size() * _batch(x), pivots, 8 * pivots, 8 * _batch(x))
    return results


@rule("linalg_lu")
def unpacked_lu(kernel: Kernel, x: Tensor, **_: Any) -> Any:
    results, rows = meta_results(kernel), _batch(x) * x.shape[-2]
    briefly(kernel, x.nbytes, 4 * rows, 8 * rows)
    return results


@rule("lu_unpack")
def unpack_lu(kernel: Kernel, x: Tensor, pivots: Tensor, of_data: bool = True, of_pivots: bool = True) -> Any:
    results = meta_results(kernel)
    with copies(kernel, pivots):
        kernel.scratch(8 * _batch(x) * x.shape[-2] * of_pivots)
    return results


def _solve_with_lu(kernel: Kernel, side: int, result: Tensor, is_adjoint: bool = False) -> None:
    """The pivots become a permutation, which scatters a copy of the right-hand sides."""
    use_cublas(kernel)
    if side <= _MAX_SIDE_PIVOTED_IN_PLACE and (not is_adjoint or result.shape[-1] == 1):
        briefly(kernel, *[_POINTER * _batch(result)] * 2)
        return
    with holding(kernel, *[8 * side * _batch(result)] * 2, result.nbytes):
        scatter_in_order(kernel, result, -2, result.new_empty((*result.shape[:-1], 1)).expand_as(result), result)


@rule("_linalg_solve_ex")
def solve(kernel: Kernel, a: Tensor, b: Tensor, **_: Any) -> Any:
    results = meta_results(kernel)
    is_vector = b.dim() == 1 or b.shape == a.shape[:-1]
    # A matrix that is stored by rows is factorised transposed.
    _solve_with_lu(kernel, a.shape[-1], results[0][..., None] if is_vector else results[0], a.is_contiguous())
    return results


@rule("linalg_inv_ex")
def inverse(kernel: Kernel, a: Tensor, **_: Any) -> Any:
    results = meta_results(kernel)
    with holding(kernel, a.nbytes, 4 * _batch(a) * a.shape[-1]):
        _solve_with_lu(kernel, a.shape[-1], results[0])
    return results


@rule("linalg_lu_solve")
def lu_solve(kernel: Kernel, lu: Tensor, pivots: Tensor, b: Tensor, *, adjoint: bool = False, **_: Any) -> Any:
    result = meta_results(kernel)
    is_ready = lu.mT.is_contiguous() and _batch(lu) == _batch(result)
    with holding(kernel, _broadcast_bytes(lu, result) * (not is_ready)):
        _solve_with_lu(kernel, lu.shape[-1], result, adjoint)
    return result


@rule("linalg_solve_triangular")
def triangular_solve(kernel: Kernel, a: Tensor, b: Tensor, **_: Any) -> Any:
    result = meta_results(kernel)
    is_ready = (a.is_contiguous() or a.mT.is_contiguous()) and _batch(a) == _batch(result)
    with holding(kernel, _broadcast_bytes(a, result) * (not is_ready), *[_POINTER * _batch(result)] * 2):
        use_cublas(kernel)
    return result


@rule("cholesky_solve")
def cholesky_solve(kernel: Kernel, b: Tensor, factor: Tensor, *_: Any) -> Any:
    result = meta_results(kernel)
    kernel.scratch(_broadcast_bytes(factor, result))
    return result


@rule("cholesky_inverse", "linalg_ldl_solve")
def on_a_copy_of_the_factor(kernel: Kernel, factor: Tensor, *rest: Any, **_: Any) -> Any:
    result = meta_results(kernel)
    briefly(kernel, _broadcast_bytes(factor, result), *(3 * each.nbytes for each in tensors_in(rest)[:1]))  # pivots
    return result


@rule("_linalg_svd")
def svd(kernel: Kernel, x: Tensor, full: bool = False, with_vectors: bool = True, **_: Any) -> Any:
    """Jacobi's method finds the vectors, whether or not they are wanted."""
    results, (rows, columns) = meta_results(kernel), x.shape[-2:]
    at_once = _batch(x) if max(rows, columns) <= solver.MAX_BATCHED_SIDE else 1
    vectors = at_once * min(rows, columns) * (rows + columns) * x.element_size() * (not with_vectors)
    with holding(kernel, vectors, x.nbytes):
        _workspace(kernel, x, solver.svd_workspace(_batch(x), rows, columns))
    return results


@rule("_linalg_eigh")
def eigh(kernel: Kernel, x: Tensor, triangle: str = "L", with_vectors: bool = True) -> Any:
    results = meta_results(kernel)
    with holding(kernel, x.nbytes * (not with_vectors)):
        is_float32, version = x.dtype == torch.float32, kernel.options.torch_version
        _workspace(kernel, x, solver.eigh_workspace(_batch(x), x.shape[-1], is_float32, version))
    return results


@rule("linalg_eig", "_linalg_eigvals")
def eig(kernel: Kernel, x: Tensor) -> Any:
    """It works on a copy, and real vectors are then made complex."""
    results = meta_results(kernel)
    with holding(kernel, x.nbytes, x.nbytes * (not x.is_complex())):
        _workspace(kernel, x, x.shape[-1] ** 2 + 65536)
    return results


@rule("linalg_qr")
def qr(kernel: Kernel, x: Tensor, mode: str = "reduced") -> Any:
    """The reflectors are found in Q or in R, if one of them has the input's shape."""
    (q, r), (rows, columns) = meta_results(kernel), x.shape[-2:]
    with holding(kernel, x.nbytes * (x.shape not in (q.shape, r.shape))):
        _workspace(kernel, x, solver.qr_workspace(_batch(x), rows, columns))
        _workspace(kernel, x, solver.q_workspace(*q.shape[-2:]) if q.numel() else 0)
    return q, r


@rule("geqrf")
def reflectors(kernel: Kernel, x: Tensor) -> Any:
    """It has no meta kernel."""
    results = x.new_empty(x.mT.shape).mT, x.new_empty((*x.shape[:-2], min(x.shape[-2:])))
    kernel.allocate(*results)
    _workspace(kernel, x, solver.qr_workspace(_batch(x), *x.shape[-2:]))
    return results


@rule("linalg_householder_product")
def product_of_reflectors(kernel: Kernel, x: Tensor, scales: Tensor) -> Any:
    result = meta_results(kernel)
    _workspace(kernel, x, solver.q_workspace(*x.shape[-2:]))
    return result


@rule("ormqr")
def reflect(kernel: Kernel, x: Tensor, scales: Tensor, other: Tensor, left: bool = True, *_: Any) -> Any:
    result = meta_results(kernel)
    with holding(kernel, x.nbytes):
        _workspace(
            kernel, x, solver.reflection_workspace(x.shape[-2], scales.shape[-1], other.shape[-1 if left else -2])
        )
    return result


@rule("linalg_lstsq")
def least_squares(kernel: Kernel, a: Tensor, b: Tensor, *_: Any, **__: Any) -> Any:
    """By QR, in a buffer that first holds the right-hand sides. It has no meta kernel."""
    (rows, columns), is_vector = a.shape[-2:], b.dim() == 1 or b.shape == a.shape[:-1]
    sides = b[..., None] if is_vector else b
    batch, count = broadcast_shapes(a.shape[:-2], sides.shape[:-2]), sides.shape[-1]
    buffer = a.new_empty((*batch, count, max(rows, columns))).mT
    residuals = a.new_empty((*batch, count) if rows > columns else 0, dtype=a.dtype.to_real())
    kernel.allocate(buffer, residuals)
    with holding(kernel, _broadcast_bytes(a, buffer) * (1 + (rows < columns)), sides.nbytes * (prod(batch) > 1)):
        _workspace(kernel, a, solver.qr_workspace(prod(batch), rows, min(rows, columns)))
        _workspace(kernel, a, solver.reflection_workspace(max(rows, columns), min(rows, columns), count))
    briefly(kernel, *[sides.nbytes * (rows > columns)] * 2)
    solution = buffer[..., :columns, 0] if is_vector else buffer[..., :columns, :]
    return solution, residuals, a.new_empty(0, dtype=torch.int64), a.new_empty(0, dtype=a.dtype.to_real())


@rule("linalg_matrix_exp")
def matrix_exponential(kernel: Kernel, x: Tensor) -> Tensor:
    """A polynomial of degree 18, from five powers of the scaled matrix and five combinations of those."""
    if x.shape[-1] < 2:
        return kernel.empty(dense_like(x))
    use_cublas(kernel)
    with copies(kernel, x):
        briefly(kernel, *[x.nbytes] * (3 if _batch(x) == 1 else 1), 5 * x.nbytes, 5 * x.nbytes)
        return kernel.empty(dense_like(x))
