"""A sparse tensor as its dense parts, and the table of sparse kernels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from memest.from_torch.gpu.private import without_dispatch_modes
from memest.registry import Registry

aten = torch.ops.aten
BY_ROWS = (torch.sparse_csr, torch.sparse_bsr)

# By name. A kernel takes a LiveMemory and the operator's arguments, and returns NotImplemented for other forms.
SPARSE_KERNELS = Registry()
sparse_kernel = SPARSE_KERNELS.register


def is_sparse(x: Any) -> bool:
    """In any layout. `Tensor.is_sparse` means COO."""
    return isinstance(x, Tensor) and x.layout != torch.strided


def parts_of(x: Tensor) -> list[Tensor]:
    """The indices, or the compressed and the plain ones, and then the values."""
    with without_dispatch_modes():
        if x.is_sparse:
            return [aten._indices(x), aten._values(x)]
        if x.layout in BY_ROWS:
            return [x.crow_indices(), x.col_indices(), x.values()]
        return [x.ccol_indices(), x.row_indices(), x.values()]


def values_of(x: Tensor) -> Tensor:
    return parts_of(x)[-1]


def count_of(x: Tensor) -> int:
    """How many places are stored."""
    return parts_of(x)[-2].shape[-1]


def is_coalesced(x: Tensor) -> bool:
    return not x.is_sparse or x.is_coalesced() or count_of(x) < 2


def built(layout: torch.layout, shape: Sequence[int], parts: Sequence[Tensor], coalesced: bool = True) -> Tensor:
    values = parts[-1]
    options = {"dtype": values.dtype, "layout": layout, "device": values.device}
    with without_dispatch_modes():
        if layout != torch.sparse_coo:
            return aten._sparse_compressed_tensor_unsafe(*parts, shape, **options)  # type: ignore[no-any-return]
        ranks = len(parts[0]), values.dim() - 1
        return aten._sparse_coo_tensor_with_dims_and_tensors(*ranks, shape, *parts, **options, is_coalesced=coalesced)  # type: ignore[no-any-return]


def with_values(x: Tensor, values: Tensor) -> Tensor:
    """A tensor with a copy of these indices."""
    return built(x.layout, x.shape, [*(each.clone() for each in parts_of(x)[:-1]), values], is_coalesced(x))


def replace_contents(x: Tensor, other: Tensor) -> Tensor:
    """PyTorch can't swap a compressed tensor's parts, so one keeps its old size."""
    if x.is_sparse:
        with without_dispatch_modes():
            x.data = other
    return x
