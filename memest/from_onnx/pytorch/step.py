"""One step of training or inference: gradients set to None, forward, loss, backward, optimizer."""

from __future__ import annotations

from typing import NamedTuple

from memest.from_onnx.graph import DTYPE_BITS
from memest.from_onnx.pytorch.autograd import run_backward
from memest.from_onnx.pytorch.device import Device, Tensor
from memest.from_onnx.pytorch.losses import compute_loss
from memest.from_onnx.pytorch.placed_network import PlacedNetwork
from memest.kernels.cublas import use_cublas
from memest.kernels.layout import dense
from memest.kernels.reduction import run_reduction
from memest.optimizers import Optimizer, Parameter
from memest.timeline.events import Event


class Passes(NamedTuple):
    """A step without the optimizer's update, so that one run serves every optimizer."""

    device: Device
    setup: list[Event]
    before_update: list[Event]
    after_update: list[Event]
    trained: list[Parameter]
    loss: str | None


def infer(model: PlacedNetwork, autocast: str | None) -> Passes:
    device = model.device
    setup, events = device.events, device.new_events()
    device.enter("forward", "activations")
    with device.autocasting(autocast):
        model.forward()
    device.new_events()  # the weights are never freed
    return Passes(device, setup, events, [], [], None)


def train(model: PlacedNetwork, autocast: str | None, loss: str) -> Passes:
    device = model.device
    setup, events = device.events, device.new_events()
    if device.options.accumulate:  # a pass that leaves its gradients for the next
        _forward_and_backward(model, autocast, loss)
    held = _forward_and_backward(model, autocast, loss)
    layouts = [parameter.grad.layout for parameter in model.parameters if parameter.grad]

    end_of_step = device.new_events()
    device.enter("optimizer", "optimizer")
    del held

    # zero_grad opens the next step, so it frees what this one made.
    zero_grad = device.new_events()
    device.enter("forward", "activations")
    for parameter in model.parameters:
        parameter.grad = None
    device.new_events()  # the weights are never freed
    trained = [Parameter(layout.shape, DTYPE_BITS[layout.dtype] // 8) for layout in layouts]
    return Passes(device, setup, zero_grad + events, end_of_step, trained, loss)


def _forward_and_backward(model: PlacedNetwork, autocast: str | None, kind: str) -> list[Tensor | None]:
    """Returns the outputs and the loss, which the training loop holds to the end of the step."""
    device = model.device
    device.enter("forward", "activations")
    with device.autocasting(autocast):
        outputs = model.forward()
        device.enter("loss", "activations")
        loss = compute_loss(outputs, kind)
    if kind == "causal-lm":  # the loop calls `model(...).loss`, and so lets go of the logits
        outputs.clear()
    if loss:
        device.enter("backward", "gradients")
        run_backward(loss)
    return [*outputs, loss]


def optimize(device: Device, optimizer: Optimizer, parameters: list[Parameter]) -> tuple[list[Event], int]:
    """The events of the optimizer's update, and the bytes of its state, which the first step makes."""
    events = device.new_events()
    device.enter("optimizer", "optimizer")
    state = [size for parameter in parameters for size in optimizer.state(parameter)]
    for index, size in enumerate(state):
        device.keep(f"state {index}", size, "optimizer")
    if optimizer.multiplies_matrices:
        use_cublas(device)
    optimizer.update(parameters, _Temporaries(device))
    return events, sum(state)


class _Temporaries(NamedTuple):
    device: Device

    def allocate(self, size: int) -> Tensor:
        return self.device.raw(size)

    def reduce(self, parameter: Parameter, axis: int) -> None:
        run_reduction(self.device, dense(parameter.shape, f"float{8 * parameter.width}"), (axis,), vector=4)
