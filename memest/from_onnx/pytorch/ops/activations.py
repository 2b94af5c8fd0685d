"""Functions of one tensor."""

from __future__ import annotations

from functools import cache

from memest.from_onnx.pytorch.autograd import Backward, Gradients, Wanted, record
from memest.from_onnx.pytorch.device import Tensor
from memest.from_onnx.pytorch.methods import (
    cast,
    in_place,
    packed,
    pointwise,
    to_full_precision,
    to_low_precision,
)
from memest.from_onnx.pytorch.ops.registry import Call, rule
from memest.kernels.layout import dense, like

_FULL_PRECISION = {"Exp", "Log", "Rsqrt", "Reciprocal", "Softplus", "Tan", "Acos", "Asin", "Cosh", "Sinh"}
# A derivative with no kernel of its own is a formula, whose intermediate results stay until it is done.
_BACKWARD_TEMPORARIES = {"Sqrt": 1, "Rsqrt": 2, "Reciprocal": 2, "Erf": 4, "Sin": 1, "Cos": 2, "Abs": 1}


@cache
def formula(temporaries: int) -> Backward:
    def backward(_: Wanted, grad: Tensor) -> Gradients:
        return [pointwise(grad) for _ in range(temporaries + 1)][-1:]

    return backward


def _unary(call: Call, x: Tensor) -> tuple[Tensor, Backward]:
    op = call.layer.op
    return to_full_precision(x) if op in _FULL_PRECISION else x, formula(_BACKWARD_TEMPORARIES.get(op, 0))


@rule("Relu", "Sigmoid", "Tanh", "Exp", "Sqrt", "Rsqrt", "Reciprocal", "Tan")
def saves_output(call: Call, x: Tensor) -> Tensor:
    x, backward = _unary(call, x)
    if call.layer.inplace:
        return in_place(x, (), backward, saved=x)
    y = pointwise(x)
    return record(y, (x,), backward, saved=(y,))


@rule("Clip", "Gelu", "Silu", "Mish", "HardSwish", "HardSigmoid", "Softplus", "Softsign", "Shrink", "Swish")
@rule("Erf", "Log", "Abs", "Sin", "Cos", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Asinh", "Acosh", "Atanh")
def saves_input(call: Call, x: Tensor) -> Tensor:
    x, backward = _unary(call, x)
    if not call.layer.inplace:
        return record(pointwise(x), (x,), backward, saved=(x,))
    # In place, autograd first clones the input that it needs.
    return in_place(x, (), backward, saved=x.edge and pointwise(x))


@rule("LeakyRelu", "Elu", "Selu", "Celu", "ThresholdedRelu")
def saves_whichever_is_left(call: Call, x: Tensor) -> Tensor:
    return saves_output(call, x) if call.layer.inplace else saves_input(call, x)


@rule("Neg", "Floor", "Ceil", "Round", "Sign", "Trilu", "Copy")
def saves_nothing(call: Call, x: Tensor) -> Tensor:
    return record(pointwise(x), (x,), formula(0))


@rule("CustomGelu")
def custom_gelu(call: Call, x: Tensor) -> Tensor:
    """Forward and backward are both formulas, which hold four and five tensors at their fullest."""
    y = [pointwise(x) for _ in range(4)][-1]
    return record(y, (x,), formula(4), saved=(x,))


@rule("PRelu")
def prelu(call: Call, x: Tensor, slope: Tensor) -> Tensor:
    """The slope's gradient is made at full size and then summed."""
    slope, x = to_low_precision(slope), to_low_precision(x)
    return record(pointwise(x), (x, slope), lambda _, grad: [pointwise(grad), pointwise(grad)], saved=(x, slope))


@rule("Dropout")
def dropout(call: Call, x: Tensor) -> Tensor:
    if not call.device.training:
        return x
    mask = x.new(like(x.layout, "bool"))
    return record(pointwise(x), (x,), formula(0), saved=(mask,))


@rule("Softmax", "LogSoftmax")
def softmax(call: Call, x: Tensor, *, through_float32: bool = False, cast_first: bool = False) -> Tensor:
    """Under autocast the result is fp32, which the kernel can make from fp16 but not from bf16."""
    autocast = call.device.autocast
    dtype = "float32" if (autocast or through_float32) and x.dtype != "float64" else x.dtype
    is_direct = x.dtype == "float16" and not cast_first
    y = normalised_exponentials(x if is_direct else cast(x, dtype), dtype, call.layer.op == "LogSoftmax")
    return cast(y, autocast or x.dtype) if through_float32 else y


def normalised_exponentials(x: Tensor, dtype: str, log: bool = False) -> Tensor:
    def backward(wanted: Wanted, grad: Tensor) -> Gradients:
        product = packed(grad if log else pointwise(grad))  # softmax multiplies by its output first
        return [layout and product.new(dense(layout.shape, layout.dtype)) for layout in wanted]

    y = packed(x).new(dense(x.shape, dtype))
    return record(y, (x,), backward, saved=(y,))
