"""One step in torch: gradients set to None, forward, loss, backward, optimizer, with the output held to the end."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from memest.errors import MeasureError
from memest.from_onnx.precision import autocast_dtype
from memest.measure.probe import Probe, tensors_in
from memest.measure.request import Arguments
from memest.optimizers import OPTIMIZERS
from memest.options import Options


class MeasuredStep:
    def __init__(
        self, model: nn.Module, arguments: Arguments, options: Options, loss: str | None, device: str, probe: Probe
    ) -> None:
        self._model, self._arguments, self._loss, self._probe = model, arguments, loss, probe
        self._passes = 2 if options.accumulate else 1
        low = autocast_dtype(options.precision)
        self._autocast = partial(torch.autocast, device, getattr(torch, low) if low else None, enabled=bool(low))
        model.train(options.mode != "infer")
        self._optimizer = OPTIMIZERS[options.optimizer].build(model.parameters()) if model.training else None
        averaged = (*model.parameters(), *model.buffers()) if options.ema and model.training else ()
        self._average = [tensor.detach().clone() for tensor in averaged]
        self._scaler = torch.amp.GradScaler(device, enabled=model.training and low == "float16")
        self._target: Tensor | None = None

    def __call__(self) -> None:
        if not self._model.training:
            with torch.inference_mode(), self._autocast():
                self._forward()
            return
        self._model.zero_grad(set_to_none=True)
        for _ in range(self._passes - 1):
            self._forward_and_backward()
        held = self._forward_and_backward()
        self._probe.enter(None, "optimizer")
        if self._optimizer:
            # Not scaler.step, which skips a step that overflowed, and with it the optimizer's state.
            self._scaler.unscale_(self._optimizer)
            self._optimizer.step()
            self._scaler.update()
        del held

    def _forward(self) -> object:
        self._probe.enter(None, "forward")
        return self._model(*self._arguments.positional, **self._arguments.keywords)

    def _forward_and_backward(self) -> tuple[object, Tensor]:
        with self._autocast():
            output = self._forward()
            self._probe.enter(None, "loss")
            loss = self._loss_of([y for y in tensors_in(output) if y.requires_grad])
        if self._loss == "causal-lm":
            output = None  # as in `model(...).loss`, nothing else holds the logits
        self._probe.enter(None, "backward")
        torch.autograd.backward(self._scaler.scale(loss))
        return output, loss

    def _loss_of(self, outputs: list[Tensor]) -> Tensor:
        """The chosen loss on the first output, plus the mean of any others."""
        if not outputs:
            raise MeasureError("No output has a gradient, so there is nothing to train. Pass --mode infer.")
        y = outputs[0]
        if self._loss == "cross-entropy" and y.dim() > 1:
            logits = y.flatten(0, 1) if y.dim() == 3 else y  # a sequence has its classes last
            loss = F.cross_entropy(logits, y.new_zeros((logits.shape[0], *logits.shape[2:]), dtype=torch.int64))
        elif self._loss == "causal-lm" and y.dim() > 1:
            logits = y.float().flatten(0, -2)
            loss = F.cross_entropy(logits, y.new_zeros(len(logits), dtype=torch.int64))
        elif self._loss == "mse":
            if self._target is None:
                mixed = torch.is_autocast_enabled(y.device.type)
                self._target = torch.zeros_like(y, dtype=torch.float32 if mixed else None)
            loss = F.mse_loss(y, self._target)
        else:
            loss = y.mean()
        return sum((other.mean() for other in outputs[1:]), loss)
