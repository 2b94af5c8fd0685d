"""nn.LSTM, nn.GRU and nn.RNN on cuDNN. memest.kernels.recurrent makes their allocations."""

from __future__ import annotations

from itertools import chain, repeat
from math import prod
from typing import cast as as_type

from memest.from_onnx.pytorch.autograd import Gradients, Wanted, record_many
from memest.from_onnx.pytorch.device import Tensor
from memest.from_onnx.pytorch.methods import cast, permute, reshape
from memest.from_onnx.pytorch.ops.registry import Call, rule
from memest.kernels.layout import dense
from memest.kernels.recurrent import Cell, Recurrent, dropout_state_size, recurrent_backward, recurrent_forward

_PER_LAYER = 5  # W, R, B, h, c


@rule("LSTM", "GRU", "RNN")
def recurrent(call: Call, x: Tensor, *per_layer: Tensor | None, dropout: float = 0.0, layout: int = 0) -> Gradients:
    device, layers = call.device, len(per_layer) // _PER_LAYER
    weights = [w for index, w in enumerate(per_layer) if w and index % _PER_LAYER < 3]
    given_states = [h for index, h in enumerate(per_layer) if h and index % _PER_LAYER >= 3]
    x = permute(x, (1, 0, 2)) if layout else x
    (steps, batch, width), (directions, _, hidden) = x.shape, weights[1].shape
    dtype = "float16" if device.autocast else weights[0].dtype  # cuDNN's RNN autocasts to fp16 even under bf16
    cell, drops = as_type(Cell, call.layer.op), bool(dropout and device.training)
    rnn = Recurrent(cell, batch, steps, width, hidden, layers, directions, drops, dtype)
    state = dense((layers * directions, batch, hidden), dtype)
    flat = dense((sum(prod(w.shape) for w in weights),), dtype)
    state_count = 2 if cell == "LSTM" else 1

    initial = given_states or [x.new(state) for _ in range(state_count)]
    if drops:
        device.keep("dropout state", dropout_state_size(device.gpu))
    flat_copy = x.new(flat) if device.autocast or dtype == "bfloat16" else None
    x = cast(x, dtype)
    x_layout, y_layout = x.layout, dense((steps, batch, directions * hidden), dtype)
    state_layouts, weight_count = [state] * state_count, len(weights)
    y, finals, _, reserve = recurrent_forward(device, rnn, x_layout, y_layout, state_layouts, None, device.training)

    def backward(wanted: Wanted, of_y: Tensor | None, *_: Tensor | None) -> Gradients:
        of_y = of_y or device.empty(y_layout)
        of_x, of_states, of_weights = recurrent_backward(
            device, rnn, x_layout, of_y.layout, state_layouts, flat, zeros=state_count
        )
        holders = chain([of_weights] * weight_count, repeat(of_states[-1]))
        return [of_x, *(w and holder and holder.view(dense(w.shape, dtype)) for w, holder in zip(wanted[1:], holders))]

    one_layer = dense((directions, batch, hidden), dtype)
    states = [finals[kind].view(one_layer) if kind < state_count else None for _ in range(layers) for kind in (0, 1)]
    outputs = [y, *(h for h in states if h)]
    record_many(outputs, (x, *weights, *given_states), backward, (*initial, x, y, reserve, flat_copy))
    if call.layer.outputs[0] and len(call.shape) == 4:
        y = permute(reshape(y, (steps, batch, directions, hidden)), (1, 0, 2, 3) if layout else (0, 2, 1, 3))
    return [y, *states]
