"""cuDNN's RNN, and the fused cells."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from memest.from_torch.gpu.operators.choices.recurrent import flat_size, views_of
from memest.from_torch.gpu.operators.kernel import Kernel
from memest.from_torch.gpu.operators.layouts import dense_like, layout_of
from memest.from_torch.gpu.operators.rules.registry import inner_calls, rule
from memest.from_torch.gpu.tensors import dtype_name
from memest.kernels.layout import Layout, dense, size_of
from memest.kernels.memory import holding
from memest.kernels.recurrent import Cell, Recurrent, recurrent_backward, recurrent_forward

_CELLS: tuple[Cell, ...] = ("RNN", "RNN", "LSTM", "GRU")


def _describe(x: Tensor, settings: Sequence[Any]) -> Recurrent:
    """Packed sequences are sized as if each had the mean length."""
    mode, hidden, projected, layers, batch_first, dropout, training, bidirectional, batch_sizes = settings[:9]
    steps, batch = _time_major(x, batch_first).shape[:2]
    if batch_sizes:
        steps, batch = -(-len(x) // batch_sizes[0]), batch_sizes[0]
    sizes = batch, steps, x.shape[-1], hidden, layers, 1 + bidirectional
    return Recurrent(_CELLS[mode], *sizes, bool(dropout and training), dtype_name(x.dtype), projected)


def _time_major(x: Tensor, batch_first: bool) -> Tensor:
    return x.transpose(0, 1) if batch_first and x.dim() == 3 else x


def _states(*tensors: Tensor | None) -> list[Layout]:
    return [dense_like(x) for x in tensors if x is not None]


@rule("_cudnn_rnn")
def recurrent(
    kernel: Kernel,
    x: Tensor,
    weights: list[Tensor],
    per_layer: int,
    flat: Tensor | None,
    h: Tensor,
    c: Tensor | None,
    *settings: Any,
) -> Any:
    rnn, batch_first, training = _describe(x, settings), settings[4], settings[6]
    source = layout_of(_time_major(x, batch_first))
    y = dense((*source.shape[:-1], rnn.directions * h.shape[2]), source.dtype)
    flatten = dense((flat_size(weights),), source.dtype) if flat is None else None
    output, finals, flat_copy, reserve = recurrent_forward(kernel, rnn, source, y, _states(h, c), flatten, training)
    reserve = x.new_empty(0, dtype=torch.uint8) if reserve is None else reserve
    flat = flat_copy if flat is None else flat.detach()
    return _time_major(output, batch_first), *(*finals, x.new_empty(0))[:2], reserve, flat


@rule("_cudnn_rnn_backward")
def recurrent_gradients(
    kernel: Kernel,
    x: Tensor,
    weights: list[Tensor],
    per_layer: int,
    flat: Tensor,
    h: Tensor,
    c: Tensor | None,
    y: Tensor,
    *rest: Any,
) -> Any:
    dy, dh, dc, *settings, wanted = rest
    rnn, batch_first = _describe(x, settings), settings[4]
    if not settings[6]:
        raise RuntimeError("cudnn RNN backward can only be called in training mode")
    of_all = dense((flat_size(weights),), rnn.dtype) if wanted[3] else None
    zeros = (dh is None) + (c is not None and dc is None)
    with holding(kernel, size_of(layout_of(y)) * (dy is None)):
        source = layout_of(_time_major(x, batch_first))
        given = layout_of(_time_major(y.contiguous() if dy is None else dy, batch_first))
        dx, of_states, dw = recurrent_backward(kernel, rnn, source, given, _states(h, c), of_all, zeros)
    return _time_major(dx, batch_first), *(*of_states, None)[:2], [] if dw is None else views_of(dw, weights)


def _rows(state: Tensor, widths: int) -> Layout:
    return dense((state.shape[0], widths * state.shape[1]), dtype_name(state.dtype))


@rule("_thnn_fused_lstm_cell")
def lstm_cell(kernel: Kernel, input_gates: Tensor, hidden_gates: Tensor, c: Tensor, *_: Any) -> Any:
    gates = kernel.empty(_rows(c, 4))
    return kernel.empty(_rows(c, 1)), kernel.empty(_rows(c, 1)), gates


@rule("_thnn_fused_lstm_cell_backward_impl")
def lstm_cell_gradients(
    kernel: Kernel, dh: Any, dc: Any, c: Tensor, new_c: Tensor, gates: Tensor, has_bias: bool
) -> Any:
    of_gates, of_c = kernel.empty(_rows(c, 4)), kernel.empty(_rows(c, 1))
    with inner_calls(kernel):
        return of_gates, of_c, of_gates.sum(0) if has_bias else None


@rule("_thnn_fused_gru_cell")
def gru_cell(kernel: Kernel, input_gates: Tensor, hidden_gates: Tensor, h: Tensor, *_: Any) -> Any:
    gates = kernel.empty(_rows(h, 5))
    return kernel.empty(_rows(h, 1)), gates


@rule("_thnn_fused_gru_cell_backward")
def gru_cell_gradients(kernel: Kernel, dh: Tensor, gates: Tensor, has_bias: bool) -> Any:
    results = [kernel.empty(_rows(dh, widths)) for widths in (3, 3, 1)]
    with inner_calls(kernel):
        return *results, *(gradient.sum(0) if has_bias else None for gradient in results[:2])
