"""nn.LSTM, nn.GRU and nn.RNN, which keep their weights in one flat buffer for cuDNN, and their cells."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor, nn

from memest.from_onnx.layers import Layer
from memest.measure.ops.registry import Call, operator

_PER_LAYER = 5  # W, R, B, h, c
# Where ONNX has each of torch's gates.
_GATES = {"LSTM": [0, 2, 3, 1], "GRU": [1, 0, 2], "RNN": [0]}


def weight_names(layer: Layer) -> list[str]:
    return [name for index, name in enumerate(layer.inputs[1:]) if name and index % _PER_LAYER < 3]


def recurrent_module(layer: Layer, value_of: Callable[[str], Tensor]) -> nn.RNNBase:
    """The module with the layer's weights, on the CPU. A GRU is always torch's, which resets after the product."""
    stack = [layer.inputs[start : start + 3] for start in range(1, len(layer.inputs), _PER_LAYER)]
    weights = [[value_of(name) for name in names if name] for names in stack]
    (directions, _, width), hidden = weights[0][0].shape, weights[0][1].shape[2]
    activation = layer.attributes.get("activations", ("tanh",))[0].lower()
    module: nn.RNNBase = getattr(nn, layer.op)(
        width,
        hidden,
        num_layers=len(stack),
        bias=all(len(own) == 3 for own in weights),
        dropout=layer.attributes.get("dropout", 0.0),
        bidirectional=directions == 2,
        batch_first=bool(layer.attributes.get("layout")),
        dtype=weights[0][0].dtype,
        **({"nonlinearity": "relu"} if layer.op == "RNN" and activation == "relu" else {}),
    )
    for depth, (inward, across, *biases) in enumerate(weights):
        parts = (inward, across, *(biases[0].chunk(2, 1) if module.bias else ()))
        for name, part in zip(("weight_ih", "weight_hh", "bias_ih", "bias_hh"), parts):
            in_order = torch.unflatten(part, 1, (-1, hidden))[:, _GATES[layer.op]].flatten(1, 2)
            for suffix, values in zip(("", "_reverse"), in_order):
                getattr(module, f"{name}_l{depth}{suffix}").data.copy_(values)
    return module


def without_weights(layer: Layer) -> Layer:
    """The layer as it runs once its module holds the weights: (x, the first layer's h, its c)."""
    return replace(layer, inputs=(layer.inputs[0], *layer.inputs[4:6]))


@operator(*_GATES)
def recurrent(
    call: Call, x: Tensor, h: Tensor | None = None, c: Tensor | None = None, *, direction: str = "", layout: int = 0
) -> list[Tensor | None]:
    module, backwards = cast(nn.RNNBase, call.module), direction == "reverse"
    directions, is_lstm = 1 + module.bidirectional, call.layer.op == "LSTM"

    def whole(state: Tensor | None) -> Tensor:
        """Only a stack's first layer can be given a state."""
        zeros = x.new_zeros(module.num_layers * directions, x.shape[1 - layout], module.hidden_size)
        return zeros if state is None else torch.cat([state.transpose(0, layout), zeros[directions:]])

    initial = None if h is None and c is None else (whole(h), whole(c)) if is_lstm else whole(h)
    y, final = module(x.flip(layout) if backwards else x, initial)
    y = y.flip(layout) if backwards else y
    if call.layer.outputs[0] and len(call.shape) == 4:
        y = y.unflatten(2, (directions, -1))
        y = y if layout else y.transpose(1, 2)
    outputs: list[Tensor | None] = [y]
    for start in range(0, module.num_layers * directions, directions):
        states = final if is_lstm else (final, None)
        outputs += [
            None if state is None else state[start : start + directions].transpose(0, layout) for state in states
        ]
    return outputs


@operator("LSTMCell", "GRUCell")
def cell(
    call: Call, x: Tensor, h: Tensor, c: Tensor | None, *parameters: Tensor | None, transposed: bool = False
) -> Tensor | list[Tensor]:
    weight_ih, weight_hh = (weight.t() if transposed else weight for weight in cast(list[Tensor], parameters[:2]))
    if c is None:
        return torch.gru_cell(x, h, weight_ih, weight_hh, *parameters[2:])
    return list(torch.lstm_cell(x, [h, c], weight_ih, weight_hh, *parameters[2:]))
