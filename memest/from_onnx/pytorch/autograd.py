"""The tape and the backward pass, after torch/csrc/autograd/{engine,input_buffer}.cpp and accumulate_grad.h."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from sys import getrefcount

from memest.from_onnx.pytorch.device import Node, Tensor
from memest.from_onnx.pytorch.reduction import sum_to
from memest.kernels.layout import Layout, elementwise, is_dense, like, same_strides

# The layout of each input that needs a gradient, else None.
Wanted = Sequence[Layout | None]
Gradients = Sequence[Tensor | None]
# (wanted, the gradient of each output) -> the gradient of each input, before broadcasts are summed
Backward = Callable[..., Gradients]

_PROBE = [object()]
_ONE_OWNER = getrefcount(_PROBE[0])


def require_grad(parameter: Tensor) -> Node:
    leaf = Node(None, (), (parameter.layout,), [], [None], -1)
    parameter.edge = (leaf, 0)
    return leaf


def fresh_gradients(wanted: Wanted, grad: Tensor) -> Gradients:
    """What most backward kernels do: one new tensor for each input."""
    return [layout and grad.new(like(layout)) for layout in wanted]


def record(
    output: Tensor, inputs: Sequence[Tensor | None], backward: Backward = fresh_gradients, saved: Gradients = ()
) -> Tensor:
    record_many((output,), inputs, backward, saved)
    return output


def record_many(
    outputs: Sequence[Tensor], inputs: Sequence[Tensor | None], backward: Backward, saved: Gradients
) -> None:
    device = outputs[0].storage.device
    if not device.training or not any(edges := tuple([x.edge if x else None for x in inputs])):
        return
    wanted = tuple([x.layout if x and x.edge else None for x in inputs])
    kept = [x.storage for x in saved if x and x.storage is not device.host]
    node = Node(backward, edges, wanted, [] if device.discards_saved else kept, [None] * len(outputs), device.layer)
    node.saves = bool(kept)
    for edge in edges:
        if edge:
            edge[0].readers += 1
    for slot, output in enumerate(outputs):
        output.edge = (node, slot)
    device.tape.append(node)


def run_backward(loss: Tensor) -> None:
    """The node made last runs first, so the tape is simply unwound."""
    device = loss.device
    seed = loss.new(loss.layout)
    if loss.edge:
        loss.edge[0].gradients[loss.edge[1]] = seed
    while device.tape:
        node = device.tape.pop()
        device.layer = node.layer
        results = _evaluate(node)
        node.gradients.clear()
        node.saved.clear()
        node.recompute = None
        for index, edge in enumerate(node.edges):
            if edge:
                _accumulate(edge[0].gradients, edge[1], results, index)
        for edge in node.edges:
            if edge and edge[0].backward is None:
                _arrive_at_parameter(edge[0])
        node.edges = ()  # or the loss would keep the whole tape in the host's memory


def _evaluate(node: Node) -> list[Tensor | None]:
    if node.backward is None or not any(node.gradients):
        return [None] * len(node.edges)
    if node.recompute:
        node.recompute()
    results = list(node.backward(node.wanted, *node.gradients))
    for index, layout in enumerate(node.wanted):
        grad = results[index] if layout else None
        if grad and layout and grad.layout is not layout:
            if grad.shape != layout.shape:
                results[index] = grad = sum_to(grad, layout.shape)
            if grad.dtype != layout.dtype:
                grad = grad.new(like(grad.layout, layout.dtype))
        results[index] = grad
    return results


def _accumulate(buffer: list[Tensor | None], slot: int, results: list[Tensor | None], index: int) -> None:
    """A second gradient is added in place only if nothing else can see the first."""
    alone = getrefcount(buffer[slot]) == _ONE_OWNER
    old, new, results[index] = buffer[slot], results[index], None
    if old is None or new is None:
        buffer[slot] = old or new
    elif not (alone and not old.is_view and getrefcount(old.storage) == _ONE_OWNER and is_dense(old.layout)):
        buffer[slot] = old.new(elementwise(old.shape, old.dtype, old.layout, new.layout))


def _arrive_at_parameter(leaf: Node) -> None:
    """An empty .grad adopts a gradient that is laid out like the parameter; a filled one is added to in place."""
    leaf.readers -= 1
    if leaf.readers:
        return
    grad, leaf.gradients[0], layout = leaf.gradients[0], None, leaf.wanted[0]
    if grad and layout and not leaf.grad:
        leaf.grad = grad if same_strides(grad.layout, layout) else grad.new(layout)
