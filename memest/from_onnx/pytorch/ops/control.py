"""The layers around a loop's last trip and after a branch, which layers/bodies.py describes."""

from __future__ import annotations

from collections.abc import Sequence

from memest.from_onnx.graph import is_float
from memest.from_onnx.layers.bodies import EARLIER_TRIPS, IF_RESULTS, LOOP_RESULTS
from memest.from_onnx.pytorch.autograd import Gradients, Wanted, record_many, require_grad
from memest.from_onnx.pytorch.device import Node, Storage, Tensor
from memest.from_onnx.pytorch.methods import promoted
from memest.from_onnx.pytorch.ops.registry import Call, rule
from memest.from_onnx.pytorch.ops.sequences import TensorList, items_of, list_of
from memest.kernels.layout import Layout, dense, size_of
from memest.notes import deciding
from memest.timeline.allocator_settings import SMALLEST_BLOCK
from memest.units import round_up


def _layout(call: Call, name: str, source: Tensor | None) -> Layout:
    dtype = call.dtype_of(name)
    return dense(call.network.tensors[name].shape, promoted(dtype, source) if source else dtype)


def _record(outputs: Sequence[Tensor | None], inputs: Sequence[Tensor | None], fed: Sequence[bool]) -> None:
    """Each input that is `fed` gets a new gradient. The first input is saved, so that a checkpoint runs this again."""

    def backward(wanted: Wanted, *grads: Tensor | None) -> Gradients:
        grad = next(grad for grad in grads if grad)
        return [grad.new(dense(x.shape, x.dtype)) if x and is_fed else None for x, is_fed in zip(wanted, fed)]

    if floats := [y for y in outputs if y and is_float(y.dtype) and not y.on_host]:
        record_many(floats, inputs, backward, inputs[:1])


@rule(EARLIER_TRIPS)
def earlier_trips(call: Call, *inputs: Tensor | None, carried: int, scanned: int, has_weights: bool) -> list[Tensor]:
    """Gives the last trip its inputs: what the trip before it returned, and views of the scanned inputs."""
    device, token = call.device, call.device.empty(dense((0,), "float32"))
    outputs = [token]
    for index, name in enumerate(call.layer.outputs[1:]):
        source = inputs[index] if index < carried + scanned else None
        layout = _layout(call, name, source)
        if call.network.tensors[name].is_sequence:  # the earlier trips' items are added when their size is known
            outputs.append(list_of(device, items_of(source)))
        elif index >= carried + scanned:  # the trip's number and the condition are Python values
            outputs.append(Tensor(device.host, layout))
        else:
            outputs.append(source.view(layout) if source and index >= carried else device.empty(layout))
    # What the earlier trips computed from weights needs a gradient, even where the loop's inputs don't.
    weights = token.view(token.layout)
    if has_weights:
        require_grad(weights)
    _record(outputs, (weights, *inputs), (False, *[True] * len(inputs)))
    return outputs


@rule(LOOP_RESULTS)
def loop_results(call: Call, token: Tensor, *inputs: Tensor | None, trips: int, carried: int) -> list[Tensor | None]:
    """Adds what the earlier trips left behind, and stacks the results of all the trips."""
    device, names = call.device, call.layer.outputs
    device.notes.add(
        deciding(
            "The rows of a loop show its last iteration. Each earlier one is assumed to keep as much.", "activations"
        )
    )
    saved: set[Storage] = set()
    if token.edge and not device.discards_saved:
        start = token.edge[0]
        saved = _saved_by_one_trip(call, start, inputs[:carried])
        per_trip = sum(round_up(storage.buffer.size, SMALLEST_BLOCK) for storage in saved)
        start.saved.append(device.raw((trips - 1) * per_trip).storage)
        device.count_as_saved(start.saved)
    listed = [x for name, x in zip(names[carried:], inputs[carried:]) if name and x and x.storage not in saved]
    earlier_results = [device.raw((trips - 1) * size_of(x.layout)) for x in listed]
    stacks = [device.empty(_layout(call, n, x)) if n else None for n, x in zip(names[carried:], inputs[carried:])]
    earlier_results.clear()
    lasts = (_with_earlier_items(x, trips, saved) if isinstance(x, TensorList) else x for x in inputs[:carried])
    outputs = [*(_as_output(call, name, x) for name, x in zip(names, lasts)), *stacks]
    _record(outputs, (token, *inputs), (False, *(index < len(names) for index in range(len(inputs)))))
    return outputs


def _with_earlier_items(results: TensorList, trips: int, saved: set[Storage]) -> TensorList:
    """Each trip is assumed to append one item like the last. Those that backward keeps are counted already."""
    last = [x for x in results.items[-1:] if x.storage not in saved]
    earlier = [x.new(dense((trips - 1, *x.shape), x.dtype)) for x in last]
    return list_of(results.device, (*earlier, *results.items))


def _saved_by_one_trip(call: Call, start: Node, carried: Sequence[Tensor | None]) -> set[Storage]:
    """Without what all trips share: outer tensors, and autocast's copies of the weights."""
    device = call.device
    nodes = [node for node in device.tape if node.layer > start.layer]
    storages = {each for node in nodes for each in node.saved}
    shared = {weight.storage for weight in device.cast_weights.values()}
    own = {each for each in storages - shared if each.layer > start.layer and each.buffer.kind != "weights"}
    # A trip's carried inputs are the results of the trip before, so they count once, as results.
    if any(each.layer == start.layer for each in storages) or any(node.recompute for node in nodes):
        own.update(x.storage for x in carried if x and is_float(x.dtype) and not x.on_host)
    return own


@rule(IF_RESULTS)
def if_results(call: Call, *inputs: Tensor | None, trained: int) -> list[Tensor | None]:
    """Any step may take the other branch, so its weights get gradients and optimizer state too."""
    names = call.layer.outputs
    outputs = [_as_output(call, name, x) for name, x in zip(names, inputs)]
    fed = [index < trained for index in range(len(inputs))]
    _record(outputs, (Tensor(call.device.host, dense((), "bool")), *inputs), (False, *fed))
    return outputs


def _as_output(call: Call, name: str, x: Tensor | None) -> Tensor | None:
    """The body's own result, unless the node's output has another shape."""
    if not name or isinstance(x, TensorList):
        return x
    layout = _layout(call, name, x)
    return x.view(x.layout) if x and x.shape == layout.shape and not x.on_host else call.device.empty(layout)
