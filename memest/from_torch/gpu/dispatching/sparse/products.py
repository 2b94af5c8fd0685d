"""Products with sparse matrices, through cuSPARSE, and the sparse gradient of a bag of embeddings."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from memest.from_torch.gpu.dispatching.live_memory import LiveMemory
from memest.from_torch.gpu.dispatching.sparse.conversions import as_coo, coalesced, in_layout, is_matrix, transposed
from memest.from_torch.gpu.dispatching.sparse.parts import (
    built,
    count_of,
    is_sparse,
    parts_of,
    sparse_kernel,
    values_of,
    with_values,
)
from memest.from_torch.gpu.dispatching.value_scratch import with_scratch
from memest.from_torch.gpu.private import without_dispatch_modes
from memest.kernels.memory import briefly, holding

_BYTES_PER_TERM = 48  # cuSPARSE's two buffers for a product of sparse matrices, as recorded


@sparse_kernel("addmm", "_sparse_addmm", "addmv")
def added_product(memory: LiveMemory, addend: Tensor | None, a: Tensor, b: Tensor, **_: Any) -> Any:
    if is_sparse(a) and is_sparse(b):
        return sparse_product(memory, a, b)
    sparse, dense = (a, b) if is_sparse(a) else (b, a)
    if not is_sparse(sparse) or not is_matrix(sparse):
        return NotImplemented
    matrix = sparse if sparse is a else transposed(memory, sparse) if sparse.is_sparse else sparse.t()
    matrix = matrix if matrix.is_sparse else in_layout(memory, matrix, torch.sparse_csr)
    result = memory.like(dense, (a.shape[0], *b.shape[1:]))
    is_readable = dense.is_contiguous() or (dense.dim() == 2 and dense.t().is_contiguous())
    with holding(memory, result.nbytes * (addend is None), dense.nbytes * (not is_readable)):  # zeros are added to
        if matrix.is_sparse:  # cuSPARSE gets it as CSR with 32-bit indices, and writes the product transposed
            matrix = coalesced(memory, matrix)
            briefly(memory, 4 * (matrix.shape[0] + 1), 4 * count_of(matrix), result.nbytes)
        else:
            memory.scratch(count_of(matrix) // 3)
    return result


@sparse_kernel("mm", "mv")
def product(memory: LiveMemory, a: Tensor, b: Tensor) -> Any:
    return added_product(memory, None, a, b)


@sparse_kernel("bmm")
def batched_product(memory: LiveMemory, a: Tensor, b: Tensor) -> Any:
    if not a.is_sparse or is_sparse(b):
        return NotImplemented
    result = memory.like(b, (*a.shape[:2], b.shape[2]))
    briefly(memory, 8 * count_of(_held := coalesced(memory, a)), result.nbytes, b.nbytes)
    return result


@sparse_kernel("sparse_sampled_addmm")
def sampled_product(memory: LiveMemory, pattern: Tensor, a: Tensor, b: Tensor, **_: Any) -> Tensor:
    return with_values(pattern, memory.like(values_of(pattern)))


@sparse_kernel("_sparse_sparse_matmul")
def sparse_product(memory: LiveMemory, a: Tensor, b: Tensor) -> Any:
    """Its scratch grows with the pairs of values that meet, which only the true indices can tell."""
    if not (is_matrix(a) and is_matrix(b)):
        return NotImplemented
    operands = [coalesced(memory, x) if x.is_sparse else x for x in (a, b)]
    first, second = (memory.true_values(parts_of(as_coo(x))[0]) for x in operands)
    if first is None or second is None:
        return NotImplemented
    with without_dispatch_modes():
        terms = int(second[0].bincount(minlength=b.shape[0])[first[1]].sum())
        patterns = (
            built(torch.sparse_coo, x.shape, [at, at.new_ones(at.shape[1]).float()], False)
            for x, at in ((a, first), (b, second))
        )
        places = torch.sparse.mm(*patterns).coalesce().indices()
    with holding(memory, *(4 * (count_of(x) + x.shape[0]) for x in operands), 4 * (places.shape[1] + a.shape[0])):
        with holding(memory, _BYTES_PER_TERM * terms):
            values = memory.like(values_of(a), places.shape[1:])
        with without_dispatch_modes():
            indices = memory.uploaded(places)
    return in_layout(memory, built(torch.sparse_coo, (a.shape[0], b.shape[1]), [indices, values]), a.layout)


@with_scratch("_embedding_bag_backward")
def embedding_bag_gradient(memory: LiveMemory, dy: Tensor, indices: Tensor, *rest: Any) -> Any:
    """Its inputs are dense. Each index gets the gradient of its bag."""
    rows, is_wanted_sparse = rest[4], rest[7]
    if not is_wanted_sparse:
        return NotImplemented
    values = memory.like(dy, (indices.numel(), dy.shape[1]))
    return built(torch.sparse_coo, (rows, dy.shape[1]), [indices.reshape(1, -1), values], False)
