"""Functions of several tensors, with broadcasting."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce

import torch
from torch import Tensor

from memest.measure.ops.registry import Call, operator, repeated

_BINARY: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "Sum": torch.add,
    "Sub": torch.sub,
    "Mul": torch.mul,
    "Max": torch.maximum,
    "Min": torch.minimum,
    "Equal": torch.eq,
    "Less": torch.lt,
    "LessOrEqual": torch.le,
    "Greater": torch.gt,
    "GreaterOrEqual": torch.ge,
    "And": torch.logical_and,
    "Or": torch.logical_or,
    "Xor": torch.logical_xor,
    "BitwiseAnd": torch.bitwise_and,
    "BitwiseOr": torch.bitwise_or,
    "BitwiseXor": torch.bitwise_xor,
}


def _operands(call: Call, *inputs: Tensor) -> list[Tensor]:
    """A host number loses its axes, so that it doesn't raise the result's precision."""
    on_host = (call.network.roles.get(name) == "host" for name in call.layer.inputs)
    return [x.reshape(()) if host and x.numel() == 1 else repeated(x, call.shape) for x, host in zip(inputs, on_host)]


@operator(*_BINARY)
def binary(call: Call, *inputs: Tensor) -> Tensor:
    return reduce(_BINARY[call.layer.op], _operands(call, *inputs))


@operator("Add")
def add(call: Call, a: Tensor, b: Tensor) -> Tensor:
    a, b = _operands(call, a, b)
    return a.add_(b) if call.inplace and a.shape == call.shape else a + b


@operator("Mean")
def mean(call: Call, *inputs: Tensor) -> Tensor:
    return reduce(torch.add, _operands(call, *inputs)) / len(inputs)


@operator("Div")
def divide(call: Call, a: Tensor, b: Tensor) -> Tensor:
    a, b = _operands(call, a, b)
    return a / b if a.is_floating_point() else torch.div(a, b, rounding_mode="trunc")


@operator("Mod")
def modulo(call: Call, a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    a, b = _operands(call, a, b)
    return a.fmod(b) if fmod else a.remainder(b)


@operator("Pow")
def power(call: Call, x: Tensor, exponent: Tensor) -> Tensor:
    on_host = call.network.roles.get(call.layer.inputs[1]) == "host"
    y = x.pow(call.scalar(1, default=exponent) if on_host else exponent)
    return y if x.is_floating_point() else y.to(x.dtype)


@operator("Where")
def where(call: Call, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    condition, a, b = _operands(call, condition, a, b)
    return torch.where(condition, a, b)


@operator("Cast", "CastLike")
def cast(call: Call, x: Tensor, *, to_float32: bool = False) -> Tensor:
    return x.float() if to_float32 else x.to(call.dtype)


@operator("CumSum")
def cumulative_sum(call: Call, x: Tensor, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    axis = call.scalar(1, default=0)
    y = x.flip(axis).cumsum(axis).flip(axis) if reverse else x.cumsum(axis)
    y = y if x.is_floating_point() else y.to(call.dtype)
    return y - x if exclusive else y
