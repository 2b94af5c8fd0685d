"""Writes by index, after ATen/native/TensorAdvancedIndexing.cpp and cuda/Indexing.cu.

Their kernels race. To add in a fixed order, and for any write in deterministic mode, PyTorch sorts the places first.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from memest.from_torch.gpu.operators.kernel import Kernel
from memest.from_torch.gpu.operators.layouts import dense_like
from memest.from_torch.gpu.operators.rules.registry import copies, meta_results, rule
from memest.from_torch.gpu.tensors import broadcast_shapes
from memest.kernels.memory import briefly, holding
from memest.kernels.sorting import radix_sort_scratch, scan_scratch

_MASKS = (torch.bool, torch.uint8)


def _write_in_order(kernel: Kernel, target: Tensor, count: int, rows: int, values_copy: int = 0) -> None:
    """index_put_with_sort_kernel, for `count` flat places among `rows`."""
    with copies(kernel, target):
        remainders = kernel.scratch(8 * count)
        with holding(kernel, 8 * count):
            del remainders
            briefly(kernel, values_copy, *[8 * count] * 3, radix_sort_scratch(count, 8, 8, rows.bit_length()))


def _copy_of(x: Tensor) -> int:
    return 0 if x.is_contiguous() else x.nbytes


@rule("index_put", "index_put_", "_index_put_impl_", "_unsafe_index_put")
def index_put(
    kernel: Kernel, x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False, *_: Any
) -> Any:
    """A mask becomes the indices of its true places. This is the backward of x[indices]."""
    result, given = meta_results(kernel), [each for each in indices if each is not None]
    masks = [each for each in given if each.dtype in _MASKS]
    if not given or (len(masks) == len(given) == 1 and values.numel() == 1 and not accumulate):  # a masked fill
        return result
    axes = [is_indexed for each in indices for is_indexed in _axes_of(each)]
    rows = prod(size for size, is_indexed in zip(x.shape, axes) if is_indexed)
    width = x.numel() // max(1, rows)
    if not masks:
        count = broadcast_shapes(*(each.shape for each in given)).numel()
    elif values.dim() > x.dim() - sum(axes) and values.numel() > width:  # there is a row of values for each place
        count = values.numel() // max(1, width)
    else:
        count = min(each.numel() for each in masks)
    is_sorted = accumulate or kernel.switches.deterministic
    if masks:  # their indices last until the flat places have been summed from them
        briefly(kernel, *(8 * count * each.dim() for each in masks), *[8 * count * is_sorted] * min(3, sum(axes) + 1))
    if is_sorted:
        expanded = count * width * x.element_size()
        _write_in_order(kernel, result, count, rows, _copy_of(values) if values.nbytes == expanded else expanded)
    return result


def _axes_of(index: Tensor | None) -> list[bool]:
    return [False] if index is None else [True] * (index.dim() if index.dtype in _MASKS else 1)


@rule("index_add", "index_add_")
def index_add(kernel: Kernel, x: Tensor, dim: int, index: Tensor, source: Tensor, **_: Any) -> Any:
    result = meta_results(kernel)
    if kernel.switches.deterministic and x.dim():
        with holding(kernel, source.nbytes):  # it is multiplied by alpha
            _write_in_order(kernel, result, index.numel(), x.shape[dim])
    return result


@rule("index_copy", "index_copy_")
def index_copy(kernel: Kernel, x: Tensor, dim: int, index: Tensor, source: Tensor) -> Any:
    result = meta_results(kernel)
    if kernel.switches.deterministic and x.dim():
        _write_in_order(kernel, result, index.numel(), x.shape[dim], _copy_of(source))
    return result


def scatter_in_order(kernel: Kernel, result: Tensor, dim: int, index: Tensor, source: Tensor) -> None:
    """An index that is expanded along the other axes picks whole slices. Any other needs a place for each element."""
    if kernel.switches.deterministic and index.dim() and result.dim():
        picks_slices = not any(stride for axis, stride in enumerate(index.stride()) if axis != dim % index.dim())
        count, rows = (index.shape[dim], result.shape[dim]) if picks_slices else (index.numel(), result.numel())
        _write_in_order(kernel, result, count, rows, _copy_of(source.as_strided(index.shape, source.stride())))


@rule("scatter.src", "scatter_.src", "scatter_add", "scatter_add_")
def scatter(kernel: Kernel, x: Tensor, dim: int, index: Tensor, source: Tensor) -> Any:
    result = meta_results(kernel)
    scatter_in_order(kernel, result, dim, index, source)
    return result


@rule("scatter_reduce.two", "scatter_reduce_.two")
def scatter_reduce(kernel: Kernel, x: Tensor, dim: int, index: Tensor, source: Tensor, how: str, **_: Any) -> Any:
    """A mean scatters ones too, to count."""
    result = meta_results(kernel)
    if how in ("sum", "mean"):
        scatter_in_order(kernel, result, dim, index, source)
    if how == "mean":
        with holding(kernel, source.nbytes, result.nbytes):
            scatter_in_order(kernel, result, dim, index, source)
            kernel.scratch(result.numel())
    return result


@rule("index_reduce", "index_reduce_")
def index_reduce(kernel: Kernel, x: Tensor, dim: int, index: Tensor, source: Tensor, how: str, **_: Any) -> Any:
    result = meta_results(kernel)
    if how == "mean":
        with holding(kernel, result.nbytes):
            briefly(kernel, source.nbytes, source.nbytes * kernel.switches.deterministic)
            kernel.scratch(result.numel())
    return result


@rule("masked_scatter", "masked_scatter_")
def masked_scatter(kernel: Kernel, x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    """A running count of the mask, which is first expanded, gives each element's place in the source."""
    is_in_place = kernel.op.__name__.startswith("masked_scatter_")
    result = x if is_in_place else kernel.empty(dense_like(kernel.run(), x.dtype))
    with holding(kernel, 8 * result.numel()), copies(kernel, mask.expand_as(result)):
        kernel.scratch(scan_scratch(result.numel()))
        with copies(kernel, source):
            return result


@rule("masked_scatter_backward")
def masked_scatter_gradient(kernel: Kernel, dy: Tensor, mask: Tensor, source_shape: Sequence[int]) -> Any:
    """It selects by the mask, which has at most as many true places as the source has elements."""
    count = min(dy.numel(), prod(source_shape))
    with holding(kernel, 8 * count * max(1, dy.dim())):
        return meta_results(kernel)


@rule("segment_reduce")
def segment_reduce(kernel: Kernel, x: Tensor, how: str, *, lengths: Tensor | None = None, **rest: Any) -> Any:
    """Lengths are summed into offsets, or offsets are turned into lengths."""
    bounds = rest["offsets"] if lengths is None else lengths
    with copies(kernel, x, bounds), holding(kernel, bounds.nbytes):
        return meta_results(kernel)


@rule("_segment_reduce_backward")
def segment_gradient(kernel: Kernel, dy: Tensor, y: Tensor, x: Tensor, how: str, **rest: Any) -> Any:
    bounds = rest["offsets"] if rest.get("lengths") is None else rest["lengths"]
    with copies(kernel, dy, y, x, bounds), holding(kernel, bounds.nbytes):
        return meta_results(kernel)
