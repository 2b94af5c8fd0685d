"""Elementwise operators and reductions on sparse tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from memest.from_torch.gpu.dispatching.live_memory import LiveMemory
from memest.from_torch.gpu.dispatching.sparse.conversions import as_coo, coalesced, in_layout, is_matrix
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
from memest.kernels.memory import briefly, holding
from memest.kernels.sorting import radix_sort_scratch

_LINEAR = ("mul", "div", "neg")  # they give the same whether or not equal places are summed first


def on_values(memory: LiveMemory, x: Any, *args: Any, **kwargs: Any) -> Any:
    """For an operator that keeps zeros, whose other arguments are numbers."""
    if not is_sparse(x) or any(isinstance(each, Tensor) and each.dim() for each in args):
        return NotImplemented
    source = x if memory.facts.name.rstrip("_") in _LINEAR else coalesced(memory, x)
    values = memory.facts.func(values_of(source), *args, **kwargs)
    return replace_contents(x, source) if memory.facts.writes else with_values(source, values)


@sparse_kernel("threshold_backward")
def on_both_values(memory: LiveMemory, dy: Tensor, x: Tensor, *_: Any) -> Any:
    return with_values(x, memory.like(values_of(x))) if is_sparse(x) else NotImplemented


@sparse_kernel("add", "add_", "sub", "sub_")
def add(memory: LiveMemory, x: Any, other: Any, **_: Any) -> Any:
    """Two COO tensors are only joined, so a sum of gradients grows with each one."""
    in_place = bool(memory.facts.writes)
    if not is_sparse(x) or not is_sparse(other):
        dense, sparse = (other, x) if is_sparse(x) else (x, other)
        result = dense if in_place else memory.like(dense)
        memory.scratch(8 * count_of(sparse) * (sparse.sparse_dim() > 1))
        return memory.without_values(result)
    if x.is_sparse:
        (indices, values), (more_indices, more_values) = parts_of(x), parts_of(other)
        joined = built(
            x.layout, x.shape, [torch.cat((indices, more_indices), 1), torch.cat((values, more_values))], False
        )
        result = coalesced(memory, joined) if count_of(joined) > x.numel() else joined
    else:
        compressed, plain, values = parts_of(x)
        count = count_of(x) if _share_places(memory, x, other) else min(x.numel(), count_of(x) + count_of(other))
        result = built(
            x.layout, x.shape, [compressed.clone(), memory.like(plain, (count,)), memory.like(values, (count,))]
        )
        briefly(memory, 4 * count_of(x), 4 * count_of(other), 4 * count)  # cuSPARSE takes 32-bit indices
    return replace_contents(x, result) if in_place else result


def _share_places(memory: LiveMemory, x: Tensor, other: Tensor) -> bool:
    pairs = ([memory.true_values(each) for each in pair] for pair in zip(parts_of(x)[:-1], parts_of(other)[:-1]))
    return all(first is not None and second is not None and first.equal(second) for first, second in pairs)


def _intersection(memory: LiveMemory, x: Tensor, other: Tensor) -> Tensor:
    """The places of one are looked up among the other's, which are sorted if neither is coalesced."""
    first, second = as_coo(x), as_coo(other)
    kept = (
        max(first, second, key=count_of)
        if not (is_coalesced(x) and is_coalesced(other))
        else min(first, second, key=count_of)
    )
    most = max(count_of(x), count_of(other))
    with holding(memory, 8 * most, 8 * most):
        if not (is_coalesced(x) or is_coalesced(other)):
            briefly(memory, *[8 * most] * 3, radix_sort_scratch(most, 8, 8))
        with holding(memory, 16 * count_of(kept) * (2 - is_coalesced(kept))):
            return with_values(kept, memory.like(values_of(kept)))


@sparse_kernel("mul", "mul_")
def multiply(memory: LiveMemory, x: Any, other: Any) -> Any:
    sparse, factor = (x, other) if is_sparse(x) else (other, x)
    if is_sparse(factor):
        if not (x.is_sparse or is_matrix(x)):
            return NotImplemented
        result = in_layout(memory, _intersection(memory, x, other), x.layout)
    elif isinstance(factor, Tensor) and factor.dim():
        result = masked(memory, factor, sparse)
    else:
        return on_values(memory, sparse, factor)
    return replace_contents(x, result) if memory.facts.writes else result


@sparse_kernel("sparse_mask", "_sparse_mask_projection")
def masked(memory: LiveMemory, x: Tensor, mask: Tensor, *_: Any) -> Any:
    """A dense tensor's values are gathered, and multiplied by ones."""
    if is_sparse(x) and not (x.is_sparse or is_matrix(x)):
        return NotImplemented
    if is_sparse(x):
        with holding(memory, 0 if x.is_sparse else sum(each.nbytes for each in parts_of(x))):
            _intersection(memory, x, mask)
    with holding(memory, 0 if is_sparse(x) else values_of(mask).numel() * x.element_size()):
        return with_values(mask, memory.like(x, values_of(mask).shape))


@sparse_kernel("_sparse_sum", "sum")
def total(memory: LiveMemory, x: Tensor, dims: Sequence[int] | None = None, keepdim: bool = False, **_: Any) -> Any:
    """The indices of the summed axes are dropped, and what is left is coalesced."""
    if not x.is_sparse and not is_matrix(x):
        return NotImplemented
    indices, values = parts_of(as_coo(x))
    summed = {dim % x.dim() for dim in dims or range(x.dim())}
    values = (
        values.sum([1 + dim - len(indices) for dim in summed if dim >= len(indices)])
        if max(summed) >= len(indices)
        else values.clone()
    )
    if not keepdim and summed.issuperset(range(len(indices))):
        return values.sum(0)
    if keepdim and max(summed) >= len(indices):
        return NotImplemented
    rows = [row * 0 if axis in summed else row for axis, row in enumerate(indices) if keepdim or axis not in summed]
    shape = [1 if axis in summed else size for axis, size in enumerate(x.shape) if keepdim or axis not in summed]
    result = coalesced(memory, built(torch.sparse_coo, shape, [torch.stack(rows), values], False))
    return in_layout(memory, result, x.layout) if keepdim else result


@sparse_kernel("_sparse_sum_backward")
def total_gradient(memory: LiveMemory, dy: Tensor, x: Tensor, dims: Sequence[int]) -> Tensor:
    source = coalesced(memory, x)
    values = memory.like(values_of(source))
    briefly(memory, *[8 * count_of(source)] * 2)
    return built(x.layout, x.shape, [parts_of(source)[0].clone(), values], False)


@sparse_kernel("_sparse_softmax", "_sparse_log_softmax")
def softmax(memory: LiveMemory, x: Tensor, *_: Any) -> Tensor:
    """It sorts the places by the row that they are normalised in."""
    source = coalesced(memory, x)
    result = with_values(source, memory.like(values_of(source)))
    briefly(memory, *[8 * count_of(source)] * 3)
    return result


@sparse_kernel("_sparse_softmax_backward_data", "_sparse_log_softmax_backward_data")
def softmax_gradient(memory: LiveMemory, dy: Tensor, y: Tensor, *_: Any) -> Tensor:
    with holding(memory, *[8 * count_of(coalesced(memory, dy))] * 3):
        return softmax(memory, y)
