"""The scratch of operators that read values. Their results come from `values.data_dependent`.

After ATen/native/cuda/{UniqueCub,Unique,Nonzero,SummaryOps,Repeat}.cu and ATen/native/TensorCompare.cpp.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from memest.from_torch.gpu.dispatching.live_memory import LiveMemory
from memest.from_torch.gpu.operators.kernel import Switches
from memest.from_torch.gpu.operators.layouts import layout_of
from memest.from_torch.gpu.private import read_switches
from memest.from_torch.gpu.tensors import broadcast_shapes
from memest.from_torch.gpu.values.data_dependent import KERNELS
from memest.kernels.memory import briefly, copy_size, holding
from memest.kernels.sorting import compares_with_each, radix_sort_scratch
from memest.registry import Registry

aten = torch.ops.aten

# By name. Each takes a LiveMemory and the operator's arguments, and may return NotImplemented as a value kernel may.
WITH_SCRATCH = Registry()
with_scratch = WITH_SCRATCH.register


def _results(memory: LiveMemory, *args: Any, **kwargs: Any) -> Any:
    return KERNELS[memory.facts.name](memory.dispatch, memory.facts, *args, **kwargs)


def _distinct_in_order(memory: LiveMemory, x: Tensor, with_inverse: bool, with_counts: bool, *args: Any) -> Any:
    """The values and the counts are made for every element, and then shrunk, which frees nothing."""
    briefly(memory, *[4 * x.numel() * with_inverse] * 4)
    results = _results(memory, x, *args)
    for result in (results[0], *results[2:] * with_counts):
        spare = (x.numel() - result.numel()) * result.element_size()
        memory.attach(result.untyped_storage(), spare, memory.dispatch.recorder.kind())
    return results


@with_scratch("_unique", "_unique2")
def unique(memory: LiveMemory, x: Tensor, *flags: bool) -> Any:
    (_, with_inverse, with_counts), count = (*flags, False, False, False)[:3], x.numel()
    places = 8 * count * with_inverse
    with holding(memory, copy_size(layout_of(x)), x.nbytes, places):
        briefly(memory, places, radix_sort_scratch(count, x.element_size(), 8 * with_inverse))
        return _distinct_in_order(memory, x, with_inverse, with_counts, *flags)


@with_scratch("unique_consecutive")
def unique_consecutive(memory: LiveMemory, x: Tensor, *rest: Any) -> Any:
    with_inverse, with_counts, dim = (*rest, None, None, None)[:3]
    if dim is not None:
        return _distinct_slices(memory, x, dim, bool(with_inverse or with_counts), *rest)
    with holding(memory, copy_size(layout_of(x))):
        return _distinct_in_order(memory, x, bool(with_inverse), bool(with_counts), *rest)


@with_scratch("unique_dim")
def unique_slices(memory: LiveMemory, x: Tensor, dim: int, *flags: bool) -> Any:
    return _distinct_slices(memory, x, dim, any(flags[1:]), dim, *flags)


def _distinct_slices(memory: LiveMemory, x: Tensor, dim: int, with_more: bool, *args: Any) -> Any:
    """It sorts the slices' numbers, by comparing the slices in a contiguous copy."""
    numbers = 8 * x.shape[dim] if x.dim() else 8
    with holding(memory, copy_size(layout_of(x.transpose(dim, 0))), numbers):
        memory.scratch(numbers)
        results = _results(memory, x, *args)
        memory.scratch(numbers * with_more)  # the inverse and the counts come from a scan
        return results


@with_scratch("isin")
def is_among(memory: LiveMemory, x: Any, candidates: Any, **options: bool) -> Any:
    """Many candidates are sorted along with the distinct elements. The result is then made in the usual way."""
    if not (isinstance(x, Tensor) and isinstance(candidates, Tensor)):
        return NotImplemented
    if x.numel() and not compares_with_each(x.numel(), candidates.numel()):
        with holding(memory, x.numel()):
            distinct = [x, candidates]
            if not options.get("assume_unique"):
                call = memory.dispatch.call
                distinct[0], _inverse = call(aten._unique.default, x, False, True)
                distinct[1] = call(aten._unique.default, candidates, False)[0]
            count, key = sum(each.numel() for each in distinct), max(each.element_size() for each in distinct)
            with holding(memory, key * count, key * count, 8 * count):
                briefly(memory, 8 * count, radix_sort_scratch(count, key, 8))
                if Switches(*read_switches()).deterministic:  # the marks are put back in order by another sort
                    briefly(memory, count, count, *[8 * count] * 4, radix_sort_scratch(count, 8, 8))
    return NotImplemented


@with_scratch("nonzero")
def nonzero(memory: LiveMemory, x: Tensor) -> Any:
    with holding(memory, copy_size(layout_of(x))):
        return _results(memory, x)


@with_scratch("bincount")
def bincount(memory: LiveMemory, x: Tensor, weights: Tensor | None = None, *rest: Any) -> Any:
    """Weights that aren't fp32 are read as fp64."""
    is_converted = weights is not None and weights.dtype not in (torch.float32, torch.float64)
    copies = (copy_size(layout_of(each)) for each in (x, weights) if each is not None)
    with holding(memory, *copies, 8 * x.numel() * is_converted):
        return _results(memory, x, weights, *rest)


@with_scratch("repeat_interleave")
def repeat_interleave(memory: LiveMemory, repeats: Tensor, **options: Any) -> Any:
    """It holds the running sum of the repeats."""
    with holding(memory, 8 * repeats.numel()):
        if options.get("output_size") is None:
            return _results(memory, repeats)
        memory.scratch(options["output_size"] * repeats.element_size())
        return NotImplemented


@with_scratch("equal")
def equal(memory: LiveMemory, first: Tensor, second: Tensor) -> Any:
    memory.scratch(first.numel() * (first.shape == second.shape))
    return _results(memory, first, second)


@with_scratch("allclose")
def all_close(memory: LiveMemory, first: Tensor, second: Tensor, *args: Any, **kwargs: Any) -> Any:
    """isclose holds the allowed and the actual error while it makes two more such tensors."""
    count = broadcast_shapes(first.shape, second.shape).numel()
    briefly(memory, count, *[count * first.element_size()] * 3, 3 * count)
    return _results(memory, first, second, *args, **kwargs)
