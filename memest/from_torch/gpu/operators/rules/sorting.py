"""Sorts, and what is built on them. After ATen/native/Sorting.cpp and cuda/{Sort.cpp,TensorTopK.cu}."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from memest.from_torch.gpu.operators.kernel import Kernel
from memest.from_torch.gpu.operators.layouts import layout_of
from memest.from_torch.gpu.operators.rules.registry import copies, inner_calls, meta_results, rule
from memest.kernels.layout import is_dense
from memest.kernels.memory import briefly, holding
from memest.kernels.sorting import compares_with_each, radix_sort_scratch, selection_scratch

_MAX_LENGTH_SORTED_IN_PLACE = 4096
_MAX_ROWS_SORTED_TOGETHER = 127
_MAX_LENGTH_OF_FUSED_MODE = 2048


def _length(x: Tensor, dim: int) -> int:
    return x.shape[dim] if x.dim() else 1


@rule("sort", "sort.stable")
def sort(kernel: Kernel, x: Tensor, dim: int = -1, descending: bool = False, **_: Any) -> Any:
    """Short rows are sorted in place. Long ones go to CUB, on copies that have the sorted axis last."""
    results = meta_results(kernel)
    length, count, key = _length(x, dim), x.numel(), x.element_size()
    if length <= _MAX_LENGTH_SORTED_IN_PLACE:
        kernel.scratch(8 * length)
        return results
    source = key * count * (x.stride(dim) != 1 or not is_dense(layout_of(x)))
    rearranged = () if results[0].stride(dim) == 1 else (key * count, 8 * count)
    by_row = (8 * count, key * count) if 1 < count // length <= _MAX_ROWS_SORTED_TOGETHER else ()
    briefly(kernel, source, *rearranged, 8 * count, *by_row, radix_sort_scratch(count, key, 8))
    return results


@rule("topk")
def largest(kernel: Kernel, x: Tensor, k: int, dim: int = -1, largest: bool = True, in_order: bool = True) -> Any:
    """A selection that is too long to sort in place is sorted apart, and its indices are gathered."""
    values, indices = meta_results(kernel)
    if k and x.numel():
        with copies(kernel, x):
            rows = x.numel() // _length(x, dim)
            briefly(kernel, *selection_scratch(rows, _length(x, dim), kernel.gpu.multiprocessors or 132))
    if in_order and k > _MAX_LENGTH_SORTED_IN_PLACE:
        with inner_calls(kernel):
            sorted_apart = values.sort(dim)
            indices.gather(dim, sorted_apart.indices)
    return values, indices


@rule("kthvalue", "median.dim", "nanmedian.dim")
def select(kernel: Kernel, x: Tensor, *_: Any) -> Any:
    results = meta_results(kernel)
    with copies(kernel, x):
        return results


@rule("median", "nanmedian")
def median_of_all(kernel: Kernel, x: Tensor) -> Any:
    with inner_calls(kernel):
        ordered = x.flatten().sort().values
        if kernel.op.__name__.startswith("nan"):
            ordered.isnan().sum()
        return ordered.new_empty(())


@rule("mode")
def commonest(kernel: Kernel, x: Tensor, dim: int = -1, keepdim: bool = False) -> Any:
    """Long rows are sorted one by one, in a copy."""
    results, length = meta_results(kernel), _length(x, dim)
    if length <= _MAX_LENGTH_OF_FUSED_MODE:
        with copies(kernel, x.transpose(dim, -1)):
            return results
    with holding(kernel, x.nbytes, 8 * length):
        kernel.scratch(radix_sort_scratch(length, x.element_size(), 8))
    return results


@rule("multinomial")
def sample(kernel: Kernel, weights: Tensor, count: int, replacement: bool = False, **_: Any) -> Any:
    """It divides the weights by noise and takes the largest, or else searches their normalised running sums."""
    result = meta_results(kernel)
    if replacement and count > 1:
        briefly(kernel, *[weights.nbytes] * 3)
    else:
        with inner_calls(kernel):
            noise = torch.empty_like(weights)
            if count > 1:
                noise.topk(count)
    return result


@rule("randperm", "randperm.generator")
def shuffle(kernel: Kernel, count: int, **_: Any) -> Any:
    """It sorts the numbers by random keys, which are long enough to be distinct nine times in ten."""
    result, bits = meta_results(kernel), min(64, int(count * count / 0.21).bit_length())
    key = 4 if bits <= 32 else 8
    briefly(
        kernel, result.nbytes, key * count, key * count, radix_sort_scratch(count, key, result.element_size(), bits)
    )
    return result


@rule("embedding_renorm_")
def renormalise_rows(kernel: Kernel, table: Tensor, indices: Tensor, *_: Any) -> Tensor:
    """It finds the distinct indices by a sort."""
    count, key = indices.numel(), indices.element_size()
    with copies(kernel, indices), holding(kernel, key * count):
        briefly(kernel, 8 * count, 8 * count, radix_sort_scratch(count, key, 8))
    return table


@rule("isin.Tensor_Tensor")
def is_among(kernel: Kernel, x: Tensor, candidates: Tensor, **_: Any) -> Any:
    """The sort that many candidates take depends on values, so dispatching/value_scratch.py has it."""
    result = meta_results(kernel)
    if compares_with_each(x.numel(), candidates.numel()):
        briefly(kernel, x.numel() * candidates.numel(), x.numel())
    return result
