"""Making sparse tensors, and changing their layout, order or device."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from memest.from_torch.gpu.dispatching.live_memory import LiveMemory
from memest.from_torch.gpu.dispatching.sparse.parts import (
    built,
    count_of,
    is_coalesced,
    is_sparse,
    parts_of,
    replace_contents,
    sparse_kernel,
    values_of,
    with_values,
)
from memest.from_torch.gpu.private import called_by_autograd, current_node, tree_map_only, without_dispatch_modes
from memest.from_torch.gpu.tensors import META, tensors_in
from memest.kernels.memory import briefly, holding
from memest.kernels.sorting import radix_sort_scratch

aten = torch.ops.aten
_LAYOUTS = {"_to_sparse_csr": torch.sparse_csr, "_to_sparse_csc": torch.sparse_csc}
_CUDA = torch.device("cuda", 0)


@sparse_kernel("_sparse_coo_tensor_with_dims_and_tensors")
def from_parts(
    memory: LiveMemory, sparse: int, dense: int, shape: Sequence[int], *parts: Tensor, **options: Any
) -> Any:
    return built(torch.sparse_coo, shape, parts, bool(options.get("is_coalesced")))


@sparse_kernel("sparse_compressed_tensor")
def from_compressed_parts(memory: LiveMemory, *args: Any, layout: torch.layout, **_: Any) -> Any:
    return built(layout, args[3], args[:3]) if len(args) == 4 else NotImplemented


def _nothing_stored(layout: torch.layout, shape: Sequence[int], dtype: Any, sparse_axes: int) -> Any:
    def empty(*sizes: int, dtype: Any = torch.int64) -> Tensor:
        return torch.zeros(sizes, dtype=dtype, device=META)

    if layout == torch.sparse_coo:
        return built(layout, shape, [empty(sparse_axes, 0), empty(0, *shape[sparse_axes:], dtype=dtype)])
    if len(shape) != 2 or layout not in _LAYOUTS.values():
        return NotImplemented
    return built(layout, shape, [empty(shape[layout == torch.sparse_csc] + 1), empty(0), empty(0, dtype=dtype)])


@sparse_kernel("zeros", "empty")
def zeros(memory: LiveMemory, shape: Sequence[int], *, layout: torch.layout, dtype: Any = None, **_: Any) -> Any:
    return _nothing_stored(layout, shape, dtype, len(shape))


@sparse_kernel("_sparse_coo_tensor_with_dims")
def zeros_of_rank(memory: LiveMemory, sparse: int, dense: int, shape: Sequence[int], **options: Any) -> Any:
    return _nothing_stored(torch.sparse_coo, shape, options.get("dtype"), sparse)


@sparse_kernel("zeros_like", "empty_like", "zero_", "new_zeros", "new_empty")
def zeros_like(memory: LiveMemory, x: Tensor, shape: Sequence[int] | None = None, **options: Any) -> Any:
    layout, dtype = options.get("layout") or x.layout, options.get("dtype") or x.dtype
    if layout == torch.strided:
        return torch.zeros(x.shape if shape is None else shape, dtype=dtype, device=META)
    if shape is not None:
        return _nothing_stored(layout, shape, dtype, len(shape))
    result = _nothing_stored(layout, x.shape, dtype, x.sparse_dim())
    return replace_contents(x, result) if memory.facts.writes else result


@sparse_kernel("_coalesced_")
def mark_coalesced(memory: LiveMemory, x: Tensor, coalesced: bool) -> Any:
    with without_dispatch_modes():
        return aten._coalesced_(x, coalesced)


@sparse_kernel("clone")
def clone(memory: LiveMemory, x: Tensor, **_: Any) -> Tensor:
    """Autograd keeps a first gradient whose parts are contiguous, but under a dispatch mode it always copies one."""
    node, parts = current_node(), parts_of(x)
    is_first_gradient = node is not None and node.name().endswith("AccumulateGrad") and called_by_autograd()
    if is_first_gradient and x.is_sparse and all(each.is_contiguous() for each in parts):
        return built(x.layout, x.shape, parts, is_coalesced(x))
    return with_values(x, parts[-1].clone())


@sparse_kernel("copy_", "copy_sparse_to_sparse_")
def copy(memory: LiveMemory, x: Tensor, source: Tensor, *_: Any) -> Any:
    if x.layout != source.layout:
        return NotImplemented
    return replace_contents(x, moved(memory, source, dtype=x.dtype, device=x.device))


@sparse_kernel("_to_copy")
def moved(memory: LiveMemory, x: Tensor, *, dtype: Any = None, device: Any = None, **_: Any) -> Tensor:
    *indices, values = parts_of(x)
    place = {} if device is None else {"device": device if device.type == "cpu" else _CUDA}
    parts = [*(aten._to_copy(each, **place) for each in indices), aten._to_copy(values, dtype=dtype, **place)]
    return built(x.layout, x.shape, parts, is_coalesced(x))


@sparse_kernel("t", "transpose", "t_", "transpose_")
def transposed(memory: LiveMemory, x: Tensor, first: int = 0, second: int = -1) -> Any:
    """A COO tensor is copied, and two rows of its indices change places."""
    order = list(range(x.dim()))
    order[first], order[second] = order[second], order[first]
    indices, values = parts_of(x)
    if order[len(indices) :] != list(range(len(indices), x.dim())):
        return NotImplemented
    parts = [torch.stack([indices[axis] for axis in order[: len(indices)]]), values.clone()]
    result = built(x.layout, [x.shape[axis] for axis in order], parts, False)
    return replace_contents(x, result) if memory.facts.name.endswith("_") else result


@sparse_kernel("permute", "unsqueeze", "select", "index_select", "narrow_copy", "cat", "stack")
def rearranged(memory: LiveMemory, *args: Any) -> Any:
    """The result's indices are found on the CPU. To select by a list, the kernel sorts the places."""
    operands = tensors_in(args)
    known: dict[int, Any] = {id(x): memory.true_values(parts_of(x)[0] if x.is_sparse else x) for x in operands}
    if any(each is None for each in known.values()) or any(is_sparse(x) and not x.is_sparse for x in operands):
        return NotImplemented

    def on_cpu(x: Tensor) -> Any:
        if not x.is_sparse:
            return known[id(x)]
        return built(x.layout, x.shape, [known[id(x)], torch.zeros(values_of(x).shape, dtype=x.dtype)], False)

    with without_dispatch_modes():
        result = memory.facts.func(*tree_map_only(Tensor, on_cpu, args))
        places = memory.uploaded(parts_of(result)[0].contiguous()) if result.is_sparse else None
    values = memory.like(values_of(result) if result.is_sparse else result)
    if memory.facts.name == "index_select":
        briefly(memory, *[8 * count_of(operands[0])] * 3, radix_sort_scratch(count_of(operands[0]), 8, 8))
    return values if places is None else built(result.layout, result.shape, [places, values], False)


@sparse_kernel("_coalesce")
def coalesced(memory: LiveMemory, x: Tensor) -> Tensor:
    """It sorts the flat places, and sums the values of equal ones."""
    if is_coalesced(x):
        return x if memory.facts.name != "_coalesce" else clone(memory, x)
    (indices, values), count = parts_of(x), count_of(x)
    sizes, known = x.shape[: len(indices)], memory.true_values(indices)
    with holding(memory, *[8 * count] * 3):
        memory.scratch(16 * count)
        if known is None:
            distinct = memory.like(indices, (len(indices), min(count, prod(sizes))))
        else:
            with without_dispatch_modes():
                flat = sum(known[axis] * prod(sizes[axis + 1 :]) for axis in range(len(sizes)))
                places = torch.stack(torch.unravel_index(torch.unique(flat), sizes))
                distinct = memory.uploaded(places)
        return built(x.layout, x.shape, [distinct, memory.like(values, (distinct.shape[1], *values.shape[1:]))])


def as_coo(x: Tensor) -> Tensor:
    """For a matrix in CSR or CSC. It shares the values."""
    if x.is_sparse:
        return x
    compressed, plain, values = parts_of(x)
    by_columns = x.layout == torch.sparse_csc
    indices = aten._convert_indices_from_csr_to_coo(compressed, plain, transpose=by_columns)
    return built(torch.sparse_coo, x.shape, [indices, values], not by_columns)


def is_matrix(x: Tensor) -> bool:
    """Whether it converts between COO, CSR and CSC."""
    return x.dim() == 2 and (not is_sparse(x) or (values_of(x).dim() == 1 and x.sparse_dim() == 2))


def in_layout(memory: LiveMemory, x: Tensor, layout: torch.layout) -> Tensor:
    """A compressed tensor's plain indices are a view, which keeps both rows of the COO indices."""
    if x.layout == layout or layout == torch.sparse_coo:
        return x if x.layout == layout else as_coo(x)
    axis = int(layout == torch.sparse_csc)
    if x.is_sparse:
        indices, values = parts_of(coalesced(memory, _held := transposed(memory, x) if axis else x))
        compressed = aten._convert_indices_from_coo_to_csr(indices[0], x.shape[axis])
        return built(layout, x.shape, [compressed, indices[1], values])
    indices, values = parts_of(as_coo(x))
    order = (indices[axis] * x.shape[1 - axis]).add_(indices[1 - axis]).sort().indices
    indices, values = indices.index_select(1, order), values.index_select(0, order)
    compressed = aten._convert_indices_from_coo_to_csr(indices[axis], x.shape[axis])
    return built(layout, x.shape, [compressed, indices[1 - axis], values])


@sparse_kernel("_to_sparse", *_LAYOUTS)
def to_sparse(memory: LiveMemory, x: Tensor, sparse_axes: int | None = None, **options: Any) -> Any:
    layout = _LAYOUTS.get(memory.facts.name) or options.get("layout") or torch.sparse_coo
    if layout not in (torch.sparse_coo, *_LAYOUTS.values()) or not (is_matrix(x) or layout == torch.sparse_coo):
        return NotImplemented
    if is_sparse(x):
        return in_layout(memory, x, layout) if is_matrix(x) else NotImplemented
    rank = sparse_axes or x.dim() - (options.get("dense_dim") or 0)
    if not rank:
        return NotImplemented
    places = aten.nonzero(x).t()
    if rank < x.dim():  # the distinct places along the sparse axes are found by a sort
        briefly(memory, *[8 * rank * places.shape[1]] * 2)
        places = aten.nonzero(x.flatten(rank).ne(0).any(-1)).t()
    indices = places.clone() if layout == torch.sparse_coo else places
    result = built(torch.sparse_coo, x.shape, [indices, x[tuple(indices)]])
    memory.scratch(values_of(result).nbytes if layout == torch.sparse_coo else 9 * count_of(result))
    return in_layout(memory, result, layout)


@sparse_kernel("_to_dense")
def to_dense(memory: LiveMemory, x: Tensor, *_: Any) -> Tensor:
    """The values are added to zeros, through flat places. Compressed indices are first written out."""
    result, places = memory.like(values_of(x), x.shape), 8 * count_of(x)
    briefly(memory, *[places] * (8 if not x.is_sparse else not is_coalesced(x)))
    return memory.with_values_of(result, _densified, x.layout, x.shape, *parts_of(x))


def _densified(layout: torch.layout, shape: Sequence[int], *parts: Tensor) -> Tensor:
    return built(layout, shape, parts, False).to_dense()
