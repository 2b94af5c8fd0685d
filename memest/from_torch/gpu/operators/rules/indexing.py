"""Lookups by index, and their gradients."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from memest.from_torch.gpu.operators.kernel import Kernel
from memest.from_torch.gpu.operators.layouts import dense_like, layout_of
from memest.from_torch.gpu.operators.rules.registry import copies, inner_calls, meta_results, rule
from memest.kernels.embedding import embedding_backward
from memest.kernels.memory import briefly, holding
from memest.kernels.sorting import radix_sort_scratch, scan_scratch


@rule("embedding")
def embedding(kernel: Kernel, table: Tensor, indices: Tensor, *_: Any) -> Any:
    with copies(kernel, indices if indices.dim() > 1 else None):
        return meta_results(kernel)


@rule("embedding_dense_backward")
def embedding_gradient(kernel: Kernel, dy: Tensor, indices: Tensor, rows: int, *_: Any) -> Tensor:
    return embedding_backward(kernel, layout_of(dy), layout_of(indices), rows)


@rule("_embedding_bag_backward")
def embedding_bag_gradient(kernel: Kernel, dy: Tensor, indices: Tensor, *rest: Any) -> Any:
    rows, is_sparse = rest[4], rest[7]
    return kernel.run() if is_sparse else embedding_backward(kernel, layout_of(dy), layout_of(indices), rows)


def _broadcast_positions(indices: Sequence[Tensor | None]) -> list[Tensor]:
    """Empty for masks, whose sizes depend on their values."""
    given = [index for index in indices if index is not None]
    if any(index.dtype in (torch.bool, torch.uint8) for index in given):
        return []
    return list(torch.ops.aten.broadcast_tensors(given))


@rule("index.Tensor")
def index(kernel: Kernel, x: Tensor, indices: Sequence[Tensor | None]) -> Any:
    """The kernel needs all indices on the GPU, with the same strides."""
    positions = _broadcast_positions(indices)
    uploads = [each.nbytes for each in indices if each is not None and each.is_cpu and each.dim()]
    differing = positions if len({each.stride() for each in positions}) > 1 else []
    with holding(kernel, *uploads), copies(kernel, *differing):
        return meta_results(kernel)


@rule("index_put", "index_put_", "_index_put_impl_")
def index_put(
    kernel: Kernel, x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False, *_: Any
) -> Any:
    """To add without races, it sorts the flat positions. This is the backward of x[indices]."""
    result, positions = meta_results(kernel), _broadcast_positions(indices)
    if accumulate:
        count = positions[0].numel() if positions else len(values) if values.dim() else 1
        rows = prod(size for size, each in zip(x.shape, indices) if each is not None)
        with copies(kernel, result):
            remainders = kernel.scratch(8 * count)
            with holding(kernel, 8 * count):
                del remainders
                with copies(kernel, values):
                    briefly(kernel, *[8 * count] * 3, radix_sort_scratch(count, 8, 8, rows.bit_length()))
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


@rule("roll")
def roll(kernel: Kernel, x: Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> Tensor:
    """One axis at a time."""
    with inner_calls(kernel):
        for _ in shifts:
            x = torch.empty_like(x.contiguous())
    return x
