"""Lookups by index."""

from __future__ import annotations

from memest.from_onnx.pytorch.autograd import Gradients, Wanted, record
from memest.from_onnx.pytorch.device import Tensor
from memest.from_onnx.pytorch.methods import cast, to_widest
from memest.from_onnx.pytorch.ops.registry import Call, rule
from memest.from_onnx.pytorch.ops.views import into_zeros
from memest.kernels.embedding import embedding_backward
from memest.kernels.layout import Layout, dense, like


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
    rows, dtype, looked_up = table.shape[0], table.dtype, indices.layout

    def backward(_: Wanted, grad: Tensor) -> Gradients:
        return [embedding_backward(grad.device, grad.layout, looked_up, rows)]

    return record(table.new(dense(call.shape, dtype)), (table,), backward, saved=(indices,))


@rule("GatherND", "Compress")
def index(call: Call, x: Tensor, indices: Tensor) -> Tensor:
    return record(x.new(dense(call.shape, x.dtype)), (x,), into_zeros, saved=(indices,))


@rule("GatherElements")
def gather_elements(call: Call, x: Tensor, indices: Tensor) -> Tensor:
    return record(x.new(dense(call.shape, x.dtype)), (x,), into_zeros, saved=(x, indices))


@rule("ScatterND", "ScatterElements", "Scatter")
def scatter(call: Call, x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    if call.layer.op == "ScatterND" or reduction == "add":  # index_put and scatter_add
        updates, x = to_widest(updates, x)
    return record(x.new(like(x.layout)), (x, updates), saved=(indices,))


@rule("AssignSlice")
def assign_slice(call: Call, x: Tensor, values: Tensor) -> Tensor:
    """It works in place."""

    def backward(wanted: Wanted, grad: Tensor) -> Gradients:
        """CopySlices copies the whole gradient and then the slice of it, and fills the slice from a tensor of zeros."""
        of_whole, of_part, zeros = grad.new(whole), grad.new(part), grad.new(part)
        return [of_whole, wanted[1] and cast(of_part, wanted[1].dtype), zeros][:2]

    whole, part = like(x.layout), dense(values.shape, x.dtype)
    return record(Tensor(x.storage, x.layout, x.is_view), (x, values), backward)


@rule("TopK")
def top_k(call: Call, x: Tensor) -> tuple[Tensor, Tensor]:
    values, indices = x.new(dense(call.shape, x.dtype)), x.new(dense(call.shape, "int64"))
    return record(values, (x,), into_zeros, saved=(indices,)), indices
