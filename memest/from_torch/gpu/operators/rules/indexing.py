"""Lookups by index, and their gradients."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from memest.from_torch.gpu.operators.kernel import Kernel
from memest.from_torch.gpu.operators.layouts import layout_of
from memest.from_torch.gpu.operators.rules.registry import copies, inner_calls, meta_results, rule
from memest.from_torch.gpu.spare_key import run_portable_kernel
from memest.from_torch.gpu.tensors import dtype_name, tensors_in
from memest.kernels.embedding import embedding_backward
from memest.kernels.layout import dense
from memest.kernels.memory import holding


@rule("embedding")
def embedding(kernel: Kernel, table: Tensor, indices: Tensor, *_: Any) -> Any:
    with copies(kernel, indices if indices.dim() > 1 else None):
        return meta_results(kernel)


@rule("embedding_dense_backward")
def embedding_gradient(kernel: Kernel, dy: Tensor, indices: Tensor, rows: int, *_: Any) -> Tensor:
    return embedding_backward(kernel, layout_of(dy), layout_of(indices), rows, kernel.switches.deterministic)


@rule("_embedding_bag_backward")
def embedding_bag_gradient(kernel: Kernel, dy: Tensor, indices: Tensor, *rest: Any) -> Any:
    """Sums and means always sort the indices. A maximum adds each element straight into its row."""
    rows, is_maximum = rest[4], rest[6] == 2
    if is_maximum:
        with copies(kernel, dy):
            return kernel.empty(dense((rows, dy.shape[-1]), dtype_name(dy.dtype)))
    return embedding_backward(kernel, layout_of(dy), layout_of(indices), rows, of_bags=True)


def _broadcast_positions(indices: Sequence[Tensor | None]) -> list[Tensor]:
    """Empty for masks, whose sizes depend on their values."""
    given = [index for index in indices if index is not None]
    if any(index.dtype in (torch.bool, torch.uint8) for index in given):
        return []
    return list(torch.ops.aten.broadcast_tensors(given))


@rule("index.Tensor", "_unsafe_index.Tensor")
def index(kernel: Kernel, x: Tensor, indices: Sequence[Tensor | None]) -> Any:
    """The kernel needs all indices on the GPU, in int64, with the same strides."""
    positions = _broadcast_positions(indices)
    uploads = [each.nbytes for each in indices if each is not None and each.is_cpu and each.dim()]
    uploads += [8 * each.numel() for each in positions if each.dtype == torch.int32]
    differing = positions if len({each.stride() for each in positions}) > 1 else []
    with holding(kernel, *uploads), copies(kernel, *differing):
        return meta_results(kernel)


@rule("roll")
def roll(kernel: Kernel, x: Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> Tensor:
    """One axis at a time, by a recursion that holds each result."""
    with inner_calls(kernel):
        steps = [x]
        for _ in shifts:
            steps.append(torch.empty_like(steps[-1].contiguous()))
    return steps[-1]


@rule("cummax", "cummin", "bucketize.Tensor", "max_unpool2d", "max_unpool3d", "nonzero_static", "_pdist_forward")
@rule("nll_loss_forward", "nll_loss_backward")
def on_contiguous_copies(kernel: Kernel, *args: Any, **_: Any) -> Any:
    results = meta_results(kernel)
    with copies(kernel, *tensors_in(args)):
        return results


@rule("searchsorted.Tensor")
def search(kernel: Kernel, ordered: Tensor, x: Tensor, *, sorter: Tensor | None = None, **_: Any) -> Any:
    return on_contiguous_copies(kernel, ordered, x, sorter)


@rule("_chunk_cat")
def join_chunks(kernel: Kernel, tensors: Sequence[Tensor], dim: int, chunks: int) -> Any:
    """Its own kernel needs all tensors to be contiguous. Otherwise they are padded, reshaped and joined in steps."""
    if all(x.is_contiguous() for x in tensors):
        return meta_results(kernel)
    with inner_calls(kernel):
        return run_portable_kernel(kernel.op, tensors, dim, chunks)


@rule("unfold_backward")
def unfold_gradient(kernel: Kernel, dy: Tensor, shape: Sequence[int], dim: int, size: int, step: int) -> Any:
    """Windows that overlap are summed by place along the axis."""
    result = meta_results(kernel)
    kernel.scratch(8 * shape[dim] if shape and step < size else 0)
    return result


@rule("_padded_dense_to_jagged_forward")
def unpad(kernel: Kernel, x: Tensor, offsets: Sequence[Tensor], total: int | None = None) -> Any:
    """Its meta kernel ignores the total length."""
    if total is None:
        return meta_results(kernel)
    result = kernel.empty(dense((total, *x.shape[1 + len(offsets) :]), dtype_name(x.dtype)))
    kernel.scratch(result.nbytes)
    return result


@rule("view_copy")
def reshaped_copy(kernel: Kernel, x: Tensor, shape: Sequence[int]) -> Any:
    """The meta kernel refuses strides that allow no view."""
    return kernel.run(x.contiguous(), shape)
