"""ONNX's sequences, which stand for Python lists. A list holds its tensors and copies none."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from memest.from_onnx.pytorch.autograd import Gradients, Wanted, record
from memest.from_onnx.pytorch.device import Device, Tensor
from memest.from_onnx.pytorch.methods import promoted
from memest.from_onnx.pytorch.ops.registry import Call, rule
from memest.from_onnx.pytorch.ops.views import into_zeros
from memest.kernels.layout import dense


@dataclass(slots=True, eq=False)
class TensorList(Tensor):
    items: tuple[Tensor, ...] = ()


def list_of(device: Device, items: Iterable[Tensor]) -> TensorList:
    return TensorList(device.host, dense((0,), "float32"), items=tuple(items))


def items_of(x: Tensor | None) -> tuple[Tensor, ...]:
    """A plain tensor stands for the list of its own parts."""
    if isinstance(x, TensorList):
        return x.items
    return () if x is None or x.on_host else (x,)


@rule("SequenceConstruct", "SequenceEmpty")
def construct(call: Call, *items: Tensor) -> Tensor:
    return list_of(call.device, items)


@rule("SplitToSequence", "SequenceErase")
def same_items(call: Call, x: Tensor) -> Tensor:
    return list_of(call.device, items_of(x))


@rule("SequenceInsert")
def insert(call: Call, among: Tensor, item: Tensor) -> Tensor:
    return list_of(call.device, (*items_of(among), item))


@rule("SequenceLength")
def length(call: Call) -> Tensor:
    return Tensor(call.device.host, dense((), "int64"))


@rule("SequenceAt")
def item_at(call: Call, among: Tensor) -> Tensor:
    items, (position,) = items_of(among), call.values(1) or (-1,)
    if not items:
        return call.device.empty(dense(call.shape, call.dtype))
    item = items[position if -len(items) <= position < len(items) else -1]
    return item if item.shape == call.shape else record(item.view(dense(call.shape, item.dtype)), (item,), into_zeros)


@rule("ConcatFromSequence")
def join(call: Call, among: Tensor) -> Tensor:
    def backward(wanted: Wanted, grad: Tensor) -> Gradients:
        return [layout and grad.view(dense(layout.shape, grad.dtype)) for layout in wanted]

    items = items_of(among)
    return record(call.device.empty(dense(call.shape, promoted(call.dtype, *items))), items, backward)
