"""Lookups by index."""

from __future__ import annotations

from math import prod

from memest.from_onnx.pytorch.autograd import Gradients, Wanted, record
from memest.from_onnx.pytorch.device import Tensor
from memest.from_onnx.pytorch.layout import Layout, dense, like
from memest.from_onnx.pytorch.methods import packed
from memest.from_onnx.pytorch.ops.registry import Call, rule
from memest.from_onnx.pytorch.ops.views import into_zeros

# From ATen/native/cuda/Embedding.cu and EmbeddingBackwardKernel.cu.
_MOST_UNSORTED_INDICES = 3072
_ROWS_PER_PARTIAL_SUM = 10


@rule("Gather")
def gather(call: Call, x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis %= len(x.shape)
    if indices.on_host and not indices.shape:  # select
        strides = x.layout.strides[:axis] + x.layout.strides[axis + 1 :]
        return record(x.view(Layout(call.shape, strides, x.dtype)), (x,), into_zeros)
    if axis == 0 and len(x.shape) == 2:
        return _embedding(call, x, indices)
    return index(call, x, indices)


def _embedding(call: Call, table: Tensor, indices: Tensor) -> Tensor:
    (rows, width), count, dtype = table.shape, prod(indices.shape), table.dtype

    def backward(_: Wanted, grad: Tensor) -> Gradients:
        grad = packed(grad)
        result = grad.new(dense((rows, width), dtype))
        if count > _MOST_UNSORTED_INDICES:  # sorted, then summed in runs, in fp32
            grad.device.scratch((count // _ROWS_PER_PARTIAL_SUM + min(count, rows)) * width * 4)
        return [result]

    return record(table.new(dense(call.shape, dtype)), (table,), backward, saved=(indices,))


@rule("GatherND", "Compress")
def index(call: Call, x: Tensor, indices: Tensor) -> Tensor:
    return record(x.new(dense(call.shape, x.dtype)), (x,), into_zeros, saved=(indices,))


@rule("GatherElements")
def gather_elements(call: Call, x: Tensor, indices: Tensor) -> Tensor:
    return record(x.new(dense(call.shape, x.dtype)), (x,), into_zeros, saved=(x, indices))


@rule("ScatterND", "ScatterElements", "Scatter")
def scatter(call: Call, x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    return record(x.new(like(x.layout)), (x, updates), saved=(indices,))


@rule("TopK")
def top_k(call: Call, x: Tensor) -> tuple[Tensor, Tensor]:
    values, indices = x.new(dense(call.shape, x.dtype)), x.new(dense(call.shape, "int64"))
    return record(values, (x,), into_zeros, saved=(indices,)), indices
