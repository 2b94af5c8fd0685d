"""nn.LSTMCell and nn.GRUCell on CUDA, after ATen/native/cuda/RNN.cu and their entries in derivatives.yaml."""

from __future__ import annotations

from memest.from_onnx.pytorch.autograd import Gradients, Wanted, record_many
from memest.from_onnx.pytorch.device import Tensor
from memest.from_onnx.pytorch.methods import swap_last_two, to_low_precision
from memest.from_onnx.pytorch.ops.products import product
from memest.from_onnx.pytorch.ops.registry import Call, rule
from memest.kernels.layout import dense

_KEPT_GATES = {"LSTMCell": 4, "GRUCell": 5}


@rule(*_KEPT_GATES)
def cell(
    call: Call, x: Tensor, h: Tensor, c: Tensor | None, *parameters: Tensor | None, transposed: bool = False
) -> Gradients:
    """Two products, and one kernel. It saves their results and a workspace with the gates."""
    x, h, c = to_low_precision(x), to_low_precision(h), to_low_precision(c)
    *weights, bias_ih, bias_hh = map(to_low_precision, parameters)
    device, (batch, hidden), is_lstm = call.device, call.shape, c is not None
    state, gates = dense((batch, hidden), x.dtype), dense((batch, (3 + is_lstm) * hidden), x.dtype)
    of_input, of_state = (
        product(operand, weight if transposed else swap_last_two(weight), gates.shape)
        for operand, weight in zip((x, h), filter(None, weights))
    )

    def backward(_: Wanted, *grads: Tensor | None) -> Gradients:
        of_gates = device.empty(gates)
        return [of_gates, of_gates if is_lstm else of_gates.new(gates), of_gates.new(state), of_gates, of_gates]

    workspace = x.new(dense((batch, _KEPT_GATES[call.layer.op] * hidden), x.dtype))
    outputs = [x.new(state) for _ in call.layer.outputs]
    saved = (of_input, of_state, c or h, workspace, *outputs[1:])
    record_many(outputs, (of_input, of_state, c or h, bias_ih, bias_hh), backward, saved)
    return outputs
