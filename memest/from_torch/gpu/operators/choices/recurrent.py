"""nn.LSTM, nn.GRU and nn.RNN through cuDNN, and their fused cells. After ATen/native/RNN.cpp and cudnn/RNN.cpp."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from memest.from_torch.gpu.operators.choices.registry import CHOICES, Original, Target, choice
from memest.from_torch.gpu.private import flat_weights, storage_key
from memest.kernels.recurrent import dropout_state_size

aten = torch.ops.aten
MODES = ("rnn_relu", "rnn_tanh", "lstm", "gru")  # in the order of cuDNN's numbers for them
_CUDNN_DTYPES = (torch.float16, torch.float32, torch.float64)  # the ones that Python flattens


def flat_size(weights: Sequence[Tensor]) -> int:
    return sum(weight.numel() for weight in weights)


def views_of(flat: Tensor, weights: Sequence[Tensor]) -> list[Tensor]:
    parts = torch.split(flat[: flat_size(weights)], [weight.numel() for weight in weights])
    return [part.view(weight.shape) for part, weight in zip(parts, weights)]


def flatten_parameters(target: Target, original: Original, module: nn.RNNBase) -> None:
    """Moves the weights into one buffer. Python's own version compares data pointers, which are all 0 here."""
    weights = flat_weights(module)
    if not weights or not all(isinstance(weight, Tensor) and weight.is_cuda for weight in weights):
        original(module)
    elif weights[0].dtype in _CUDNN_DTYPES and torch.backends.cudnn.enabled:
        with torch.no_grad():
            for weight, view in zip(weights, views_of(weights[0].new_zeros(flat_size(weights)), weights)):
                weight.set_(view)


def _sequence(mode: int, target: Target, original: Original, x: Tensor, *rest: Any) -> Any:
    *settings, batch_first = rest
    if torch.backends.cudnn.enabled:
        return _run_cudnn(mode, target, x, [], batch_first, *settings)
    if not _has_fused_cell(mode, settings[0]):
        return original(x, *rest)
    output, *states = _run_cells(mode, x.transpose(0, 1) if batch_first else x, [], *settings)
    return output.transpose(0, 1) if batch_first else output, *states


def _packed(mode: int, target: Target, original: Original, x: Tensor, batch_sizes: Tensor, *settings: Any) -> Any:
    if torch.backends.cudnn.enabled:
        return _run_cudnn(mode, target, x, batch_sizes.tolist(), False, *settings)
    if not _has_fused_cell(mode, settings[0]):
        return original(x, batch_sizes, *settings)
    return _run_cells(mode, x, batch_sizes.tolist(), *settings)


for _mode, _name in enumerate(MODES):
    CHOICES[f"{_name}.input"], CHOICES[f"{_name}.data"] = partial(_sequence, _mode), partial(_packed, _mode)


def _run_cudnn(
    mode: int,
    target: Target,
    x: Tensor,
    batch_sizes: list[int],
    batch_first: bool,
    state: Tensor | list[Tensor],
    weights: list[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
) -> tuple[Tensor, ...]:
    states = list(state) if isinstance(state, list | tuple) else [state]
    flat = None
    if len({storage_key(weight) for weight in weights}) == 1:
        flat = weights[0].detach().as_strided((flat_size(weights),), (1,), 0)
    if train and dropout and "dropout state" not in target.kept:
        target.kept["dropout state"] = x.new_empty(dropout_state_size(target.gpu), dtype=torch.uint8)
    if torch.is_autocast_enabled("cuda") and x.dtype != torch.float64:
        # cuDNN's RNN autocasts to fp16 even under bf16, and the weights' copy is not cached.
        if weights[0].dtype != torch.float16:
            flat = x.new_zeros(flat_size(weights), dtype=torch.float16)
            weights = [_alias(view).copy_(weight) for view, weight in zip(views_of(flat, weights), weights)]
        states, x = [each.half() for each in reversed(states)][::-1], x.half()
    hidden, projected = states[-1].shape[2], states[0].shape[2]
    per_layer = len(weights) // (layers * (1 + bidirectional))
    sizes = hidden, projected * (projected != hidden), layers, batch_first, dropout, train, bidirectional, batch_sizes
    cell = states[1] if len(states) == 2 else None
    return tuple(aten._cudnn_rnn(x, weights, per_layer, flat, states[0], cell, mode, *sizes, None)[: 1 + len(states)])


def _has_fused_cell(mode: int, state: Any) -> bool:
    """An LSTM with a projection has none."""
    return MODES[mode] == "gru" or (MODES[mode] == "lstm" and state[0].shape == state[1].shape)


def _run_cells(
    mode: int,
    x: Tensor,
    batch_sizes: list[int],
    state: Tensor | list[Tensor],
    weights: list[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
) -> tuple[Tensor, ...]:
    """Without cuDNN, each step is one fused cell. On the meta device it would be several operators."""
    starts, per_cell = list(state) if isinstance(state, list | tuple) else [state], 4 if has_biases else 2
    ends: list[Sequence[Tensor]] = []
    for layer in range(layers):
        steps, directions = list(torch.split(x, batch_sizes) if batch_sizes else x.unbind()), []
        for _ in range(1 + bidirectional):  # the direction changes no size
            held, outputs = [each[len(ends)] for each in starts], []
            parameters = weights[per_cell * len(ends) : per_cell * (len(ends) + 1)]
            for step in steps:
                held = [each[: len(step)] if len(each) > len(step) else each for each in held]
                held = (
                    [*torch.lstm_cell(step, held, *parameters)]
                    if len(held) == 2
                    else [torch.gru_cell(step, held[0], *parameters)]
                )
                outputs.append(held[0])
            ends.append(
                [torch.cat((each, start[0, len(each) :])) if batch_sizes else each for each, start in zip(held, starts)]
            )
            directions.append(torch.cat(outputs) if batch_sizes else torch.stack(outputs))
        x = torch.cat(directions, -1) if bidirectional else directions[0]
        x = torch.dropout(x, dropout, train and layer < layers - 1)
    return x, *(torch.stack(each) for each in zip(*ends))


def _alias(view: Any) -> Any:
    """The same memory, but no view to autograd: writing to a view would make its backward copy the whole buffer."""
    return view.new_empty(0).set_(view)


@choice("lstm_cell")
def lstm_cell(
    target: Target,
    original: Original,
    x: Tensor,
    state: list[Tensor],
    w_ih: Tensor,
    w_hh: Tensor,
    *biases: Tensor | None,
) -> Any:
    return aten._thnn_fused_lstm_cell(functional.linear(x, w_ih), functional.linear(state[0], w_hh), state[1], *biases)[
        :2
    ]


@choice("gru_cell")
def gru_cell(
    target: Target, original: Original, x: Tensor, state: Tensor, w_ih: Tensor, w_hh: Tensor, *biases: Tensor | None
) -> Any:
    return aten._thnn_fused_gru_cell(functional.linear(x, w_ih), functional.linear(state, w_hh), state, *biases)[0]
