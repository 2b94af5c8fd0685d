"""What cuDNN's LSTM, GRU and plain RNN allocate, as recorded on an H100 with torch 2.11 and cuDNN 9.19.

Sequences are time-major here. With batch_first the caller passes transposed layouts, which are then copied.
"""

from __future__ import annotations

from typing import Generic, Literal, NamedTuple

from memest.hardware.gpu import Gpu
from memest.kernels.dtypes import element_size
from memest.kernels.layout import Layout, dense, size_of
from memest.kernels.memory import Memory, Result, copy_size, holding

Cell = Literal["RNN", "GRU", "LSTM"]

_DROPOUT_STATE_PER_MULTIPROCESSOR = 49_152
_MATMUL_WORKSPACE = 8 << 20  # for each layer and direction
_MOST_STEPS_AT_ONCE = 256
_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}

# The rest count values per hidden unit. Pairs are for one direction and for two.
_RESERVED = {"RNN": 1, "GRU": 6, "LSTM": 5}
_FORWARD_STATES = {"RNN": (3, 10), "GRU": (5, 14), "LSTM": (10, 24)}
_PERSISTENT_FORWARD_STATES = {"RNN": (4, 10), "GRU": (4, 10), "LSTM": (8, 18)}
_BACKWARD_STATES = {"RNN": (5, 14), "GRU": (5, 14), "LSTM": (11, 26)}
_PERSISTENT_BACKWARD = {"RNN": 9, "GRU": 14, "LSTM": 12}


class Recurrent(NamedTuple):
    """A whole nn.LSTM, nn.GRU or nn.RNN: all its layers run in one call."""

    cell: Cell
    batch: int
    steps: int
    input_size: int
    hidden_size: int
    layers: int = 1
    directions: int = 1
    dropout: bool = False
    dtype: str = "float32"
    projected_size: int = 0


class Recurred(NamedTuple, Generic[Result]):
    output: Result
    final_states: list[Result]  # the hidden state, and an LSTM's cell state
    flat_weights: Result | None  # a copy, made only if the weights aren't in one buffer
    reserve: Result | None  # kept for backward


def recurrent_forward(
    memory: Memory[Result],
    rnn: Recurrent,
    x: Layout,
    y: Layout,
    states: list[Layout],
    flatten: Layout | None,
    training: bool,
) -> Recurred[Result]:
    _use_libraries(memory)
    with holding(memory, copy_size(x)):
        output, final_states = memory.empty(y), [memory.empty(state) for state in states]
        flat_weights = flatten and memory.empty(flatten)
        with holding(memory, recurrent_workspace(rnn, "forward" if training else "inference")):
            reserve = memory.empty(dense((recurrent_reserve(rnn),), "uint8")) if training else None
    return Recurred(output, final_states, flat_weights, reserve)


def recurrent_backward(
    memory: Memory[Result], rnn: Recurrent, x: Layout, dy: Layout, states: list[Layout], flat: Layout | None, zeros: int
) -> tuple[Result, list[Result], Result | None]:
    """The gradients of the input, of the first states, and of all the weights in one buffer if `flat` is given.

    `zeros` is how many of the final states have no gradient, for which zeros stand in.
    """
    _use_libraries(memory)
    workspace = recurrent_workspace(rnn, "backward")
    with holding(memory, *map(size_of, states[:zeros])):
        with holding(memory, copy_size(x), copy_size(dy)):
            of_x, of_states = memory.empty(dense(x.shape, x.dtype)), [memory.empty(state) for state in states]
            memory.scratch(workspace)
        if flat is None:
            return of_x, of_states, None
        with holding(memory, copy_size(x)):
            of_weights = memory.empty(flat)
            memory.scratch(workspace)
    return of_x, of_states, of_weights


def _use_libraries(memory: Memory[object]) -> None:
    """cuDNN's RNN has a cuBLAS handle of its own, which takes no workspace from PyTorch."""
    memory.use_library("cudnn")
    memory.use_library("cublas")


def dropout_state_size(gpu: Gpu) -> int:
    """Random-number states, which the process's first call with dropout allocates for good."""
    return _DROPOUT_STATE_PER_MULTIPROCESSOR * (gpu.multiprocessors or 132)


def recurrent_reserve(rnn: Recurrent) -> int:
    """What a training forward keeps for backward: each layer's gates, the outputs between layers and their masks."""
    outputs = rnn.steps * rnn.batch * rnn.hidden_size * rnn.directions
    masks = (rnn.layers - 1) * rnn.directions * outputs // 8 if rnn.dropout else 0
    values = outputs * (rnn.layers * (_RESERVED[rnn.cell] + 1) - 1)
    if rnn.projected_size:  # each layer's output before and after the projection
        values += rnn.layers * outputs // rnn.hidden_size * (rnn.hidden_size + rnn.projected_size)
    return 256 + values * element_size(rnn.dtype) + masks


def recurrent_workspace(
    rnn: Recurrent, phase: Literal["inference", "forward", "backward"], may_persist: bool = True
) -> int:
    """The backward phase asks for this twice in turn: for the data gradient and for the weights'."""
    # use_rnn_persist_small_h in RNN.cpp
    forward_limit, backward_limit = (384, 256) if rnn.cell == "RNN" else (192, 128)
    limit = backward_limit if phase == "backward" else forward_limit
    persistent = may_persist and rnn.dtype != "bfloat16" and rnn.hidden_size <= limit
    values = _forward_values(rnn, persistent)
    if phase != "inference":  # one size serves both passes
        dropped = rnn.steps * rnn.hidden_size if rnn.dropout and rnn.directions == 1 else 0
        values = max(values + dropped, _backward_values(rnn, persistent))
    inputs = rnn.input_size + rnn.hidden_size + (rnn.layers - 1) * (rnn.directions + 1) * rnn.hidden_size
    weights = rnn.directions * _GATES[rnn.cell] * rnn.hidden_size * inputs
    fixed = rnn.layers * rnn.directions * _MATMUL_WORKSPACE + 256 + 8 * rnn.batch
    return fixed + element_size(rnn.dtype) * (weights + rnn.batch * values)


def _forward_values(rnn: Recurrent, persistent: bool) -> int:
    """Per batch element: a copy of the input, then gates, outputs and states."""
    if persistent:
        gate_steps = (rnn.directions + 4) * rnn.steps
    else:
        gate_steps = min(rnn.steps, _MOST_STEPS_AT_ONCE) if rnn.directions == 1 else 2 * rnn.steps
    outputs = rnn.steps * (1 if rnn.directions == 1 else 6)
    states = (_PERSISTENT_FORWARD_STATES if persistent else _FORWARD_STATES)[rnn.cell][rnn.directions - 1]
    return rnn.steps * rnn.input_size + rnn.hidden_size * (
        _GATES[rnn.cell] * gate_steps + outputs + rnn.layers * states
    )


def _backward_values(rnn: Recurrent, persistent: bool) -> int:
    inputs = 2 * rnn.input_size + rnn.directions**2 * max(rnn.input_size, rnn.hidden_size)
    gradients = rnn.steps * rnn.directions * (3 if rnn.layers == 1 else 4)
    states = _BACKWARD_STATES[rnn.cell][rnn.directions - 1]
    if persistent:
        gradients += rnn.steps * _PERSISTENT_BACKWARD[rnn.cell]
        states += rnn.directions == 1
    elif rnn.directions == 1 and rnn.layers > 1:
        gradients = 2 * rnn.steps + min(rnn.steps, 16 * (rnn.layers - 1))  # layers overlap, in chunks of about 16 steps
    return rnn.steps * inputs + rnn.hidden_size * (gradients + rnn.layers * states)
