"""What stands in for an operator that has no rule."""

from __future__ import annotations

from memest.from_onnx.graph import is_float
from memest.from_onnx.pytorch.autograd import Gradients, Wanted, fresh_gradients, record_many
from memest.from_onnx.pytorch.device import Tensor
from memest.from_onnx.pytorch.methods import promoted
from memest.from_onnx.pytorch.ops.registry import Call, rule
from memest.kernels.layout import dense

FALLBACK = "*"


@rule(FALLBACK)
def one_kernel(call: Call, *inputs: Tensor | None) -> list[Tensor | None]:
    """New outputs, with every input and output saved and no scratch."""
    given = [x for x in inputs if x]

    def output(name: str) -> Tensor:
        return call.device.empty(dense(call.network.tensors[name].shape, promoted(call.dtype_of(name), *given)))

    def backward(wanted: Wanted, *grads: Tensor | None) -> Gradients:
        return fresh_gradients(wanted, next(grad for grad in grads if grad))

    outputs = [output(name) if name in call.network.tensors else None for name in call.layer.outputs]
    if floats := [y for y in outputs if y and is_float(y.dtype)]:
        record_many(floats, given, backward, (*given, *floats))
    return outputs
