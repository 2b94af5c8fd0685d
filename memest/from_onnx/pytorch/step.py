"""One step of training or inference: gradients set to None, forward, loss, backward, optimizer."""

from __future__ import annotations

from typing import NamedTuple

from memest.from_onnx.graph import DTYPE_BITS
from memest.from_onnx.pytorch.autograd import run_backward
from memest.from_onnx.pytorch.device import Device, Tensor
from memest.from_onnx.pytorch.losses import compute_loss
from memest.from_onnx.pytorch.model import Model
from memest.kernels.cublas import use_cublas
from memest.kernels.layout import dense
from memest.kernels.reduction import run_reduction
from memest.optimizers import OPTIMIZERS, Parameter
from memest.timeline.events import Event


def infer(model: Model, autocast: str | None) -> list[Event]:
    device = model.device
    events = device.new_events()
    device.enter("forward", "activations")
    with device.autocasting(autocast):
        model.forward()
    return events


def train(model: Model, autocast: str | None, loss: str) -> tuple[list[Event], int]:
    """The events of a step, and the bytes of the optimizer's state."""
    device = model.device
    events = device.new_events()
    if device.options.accumulate:  # a pass that leaves its gradients for the next
        _forward_and_backward(model, autocast, loss)
    held = _forward_and_backward(model, autocast, loss)
    state = _optimize(model)
    del held

    # zero_grad opens the next step, so it frees what this one made.
    zero_grad = device.new_events()
    device.enter("forward", "activations")
    for parameter in model.parameters:
        parameter.grad = None
    return zero_grad + events, state


def _forward_and_backward(model: Model, autocast: str | None, kind: str) -> list[Tensor | None]:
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


def _optimize(model: Model) -> int:
    """Runs the optimizer's step, and returns the bytes of its state, which the first step makes."""
    device = model.device
    device.enter("optimizer", "optimizer")
    optimizer = OPTIMIZERS[device.options.optimizer]
    gradients = [parameter.grad for parameter in model.parameters if parameter.grad]
    parameters = [Parameter(grad.shape, DTYPE_BITS[grad.dtype] // 8) for grad in gradients]
    state = [size for parameter in parameters for size in optimizer.state(parameter)]
    for index, size in enumerate(state):
        device.keep(f"state {index}", size, "optimizer")
    if optimizer.multiplies_matrices:
        use_cublas(device)
    optimizer.update(parameters, _Temporaries(device))
    return sum(state)


class _Temporaries(NamedTuple):
    device: Device

    def allocate(self, size: int) -> Tensor:
        return self.device.raw(size)

    def reduce(self, parameter: Parameter, axis: int) -> None:
        run_reduction(self.device, dense(parameter.shape, f"float{8 * parameter.width}"), (axis,), vector=4)
