"""Functions of one tensor."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from memest.measure.ops.registry import Call, operator

_SAME_NAME = "Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Floor Log Neg Reciprocal Round Rsqrt Sigmoid"
_SAME_NAME += " Sign Sin Sinh Sqrt Tan Tanh IsNaN Expm1 Log1p"
_METHODS = {op: op.lower() for op in _SAME_NAME.split()} | {"Not": "logical_not", "BitwiseNot": "bitwise_not"}
_WITH_INPLACE: dict[str, Callable[..., Tensor]] = {
    "Relu": F.relu,
    "Silu": F.silu,
    "Mish": F.mish,
    "HardSwish": F.hardswish,
    "Selu": F.selu,
}
_WITH_ALPHA: dict[str, tuple[Callable[..., Tensor], float]] = {
    "LeakyRelu": (F.leaky_relu, 0.01),
    "Elu": (F.elu, 1.0),
    "Celu": (F.celu, 1.0),
}


@operator(*_METHODS)
def method(call: Call, x: Tensor) -> Any:
    return getattr(x, _METHODS[call.layer.op] + "_" * call.inplace)()


@operator(*_WITH_INPLACE)
def activation(call: Call, x: Tensor) -> Tensor:
    return _WITH_INPLACE[call.layer.op](x, inplace=call.inplace)


@operator(*_WITH_ALPHA)
def leaky(call: Call, x: Tensor, *, alpha: float | None = None) -> Tensor:
    function, default = _WITH_ALPHA[call.layer.op]
    return function(x, default if alpha is None else alpha, inplace=call.inplace)


@operator("ThresholdedRelu")
def threshold(call: Call, x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return F.threshold(x, alpha, 0.0, inplace=call.inplace)


@operator("HardSigmoid")
def hard_sigmoid(call: Call, x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    """torch's own is x / 6 + 1 / 2; another slope needs its input rescaled."""
    same = abs(alpha * 6 - 1) < 1e-4 and beta == 0.5
    return F.hardsigmoid(x if same else x * (6 * alpha) + (6 * beta - 3), inplace=call.inplace)


@operator("Swish")
def swish(call: Call, x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return F.silu(x) if alpha == 1 else x * torch.sigmoid(alpha * x)


@operator("Gelu")
def gelu(call: Call, x: Tensor, *, approximate: str = "none") -> Tensor:
    return F.gelu(x, approximate=approximate)


@operator("Softplus", "Softsign")
def soft(call: Call, x: Tensor) -> Any:
    return getattr(F, call.layer.op.lower())(x)


@operator("IsInf")
def is_infinite(call: Call, x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    return x.isinf() if detect_negative and detect_positive else x.isneginf() if detect_negative else x.isposinf()


@operator("Clip")
def clip(call: Call, x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    """Between two known bounds it is ReLU6 or Hardtanh."""
    least, most = call.scalar(1, "min", low), call.scalar(2, "max", high)
    if isinstance(least, float) and isinstance(most, float) and least <= most:
        limits = torch.finfo(x.dtype)
        return F.hardtanh(x, max(least, limits.min), min(most, limits.max), inplace=call.inplace)
    if isinstance(least, Tensor) or isinstance(most, Tensor):
        least, most = low, high
    if least is None and most is None:
        return x
    return x.clamp_(least, most) if call.inplace else x.clamp(least, most)


@operator("PRelu")
def prelu(call: Call, x: Tensor, slope: Tensor) -> Tensor:
    per_channel = x.dim() > 1 and slope.dim() >= x.dim() - 1 and slope.shape[1 - x.dim()] == slope.numel()
    return F.prelu(x, slope.flatten()) if per_channel or slope.numel() == 1 else torch.where(x < 0, x * slope, x)


@operator("Dropout")
def dropout(call: Call, x: Tensor, *, ratio: float = 0.5) -> tuple[Tensor, Tensor | None]:
    y = F.dropout(x, ratio, call.training)
    reads_mask = not set(call.layer.outputs[1:]).isdisjoint(call.network.graph.outputs)
    return y, y == y if reads_mask else None


@operator("Softmax", "LogSoftmax")
def softmax(call: Call, x: Tensor, *, axis: int | None = None) -> Tensor:
    """Before opset 13 it works on all the axes from `axis` on."""
    function = F.softmax if call.layer.op == "Softmax" else F.log_softmax
    if call.network.graph.opset >= 13:
        return function(x, -1 if axis is None else axis)
    return function(x.flatten(1 if axis is None else axis), -1).view_as(x)


@operator("Trilu")
def triangle(call: Call, x: Tensor, *, upper: int = 1) -> Tensor:
    return (torch.triu if upper else torch.tril)(x, call.scalar(1, default=0))


@operator("CustomGelu")
def custom_gelu(call: Call, x: Tensor) -> Tensor:
    """The built-in kernel saves what the author's function does, though it has none of its temporaries."""
    return F.gelu(x, approximate="tanh")


@operator("Square")
def square(call: Call, x: Tensor) -> Tensor:
    return x.square()


@operator("Copy")
def times_one(call: Call, x: Tensor) -> Tensor:
    return x * 1
