"""Functions of several tensors, with broadcasting."""

from __future__ import annotations

from functools import reduce

from memest.from_onnx.graph import Shape, is_float
from memest.from_onnx.pytorch.autograd import Gradients, Wanted, record
from memest.from_onnx.pytorch.device import Tensor
from memest.from_onnx.pytorch.methods import (
    cast,
    in_place,
    pass_through,
    pointwise,
    promoted,
    to_full_precision,
    to_widest,
)
from memest.from_onnx.pytorch.ops.activations import formula
from memest.from_onnx.pytorch.ops.registry import Call, rule
from memest.kernels.layout import Layout, dense, elementwise, like


def _result(shape: Shape, dtype: str, *operands: Tensor) -> Tensor:
    return operands[0].new(elementwise(shape, promoted(dtype, *operands), *(x.layout for x in operands)))


@rule("Add", "Sum", "Mean")
def add(call: Call, first: Tensor, *others: Tensor) -> Tensor:
    def add_two(a: Tensor, b: Tensor) -> Tensor:
        if call.layer.inplace:
            return in_place(a, (b,), pass_through)
        return record(_result(call.shape, call.dtype, a, b), (a, b), pass_through)

    return reduce(add_two, others, first)


@rule("Sub")
def subtract(call: Call, a: Tensor, b: Tensor) -> Tensor:
    def backward(wanted: Wanted, grad: Tensor) -> Gradients:
        return [grad, wanted[1] and pointwise(grad)]

    if call.layer.inplace:
        return in_place(a, (b,), backward)
    return record(_result(call.shape, call.dtype, a, b), (a, b), backward)


@rule("Mul")
def mul(call: Call, a: Tensor, b: Tensor, *, random_mask: int | None = None) -> Tensor:
    if random_mask is not None:
        x, mask = (a, b) if random_mask else (b, a)
        a, b = x, cast(mask, x.dtype)
    return _scaled_in_place(call, a, b) or multiply(a, b, call.shape, call.dtype)


def _scaled_in_place(call: Call, x: Tensor, factor: Tensor) -> Tensor | None:
    """If the factor needs a gradient, autograd clones x first, which costs as much as a new result."""
    if not call.layer.inplace or factor.edge:
        return None
    return in_place(x, (factor,), lambda _, grad: [pointwise(grad), None], saved=factor)


@rule("AddProduct")
def add_product(call: Call, a: Tensor, b: Tensor, addend: Tensor) -> Tensor:
    """addcmul. The gradient of each factor is grad * (other * value)."""
    a, b, addend = to_widest(a, b, addend)
    layouts = (b.layout, a.layout)

    def backward(wanted: Wanted, grad: Tensor) -> Gradients:
        def product(other: Layout) -> Tensor:
            return grad.new(like(other)).new(like(grad.layout))

        return [*(own and product(other) for own, other in zip(wanted, layouts)), grad]

    return record(_result(call.shape, call.dtype, addend, a, b), (a, b, addend), backward, saved=(a, b))


def multiply(a: Tensor, b: Tensor, shape: Shape, dtype: str) -> Tensor:
    """Each operand is saved only if the other needs a gradient."""
    layouts = (a.layout, b.layout)

    def backward(wanted: Wanted, grad: Tensor) -> Gradients:
        def product(side: int) -> Tensor | None:
            own = wanted[side]
            return own and cast(grad.new(elementwise(shape, grad.dtype, grad.layout, layouts[1 - side])), own.dtype)

        return [product(1), product(0)][::-1]

    return record(_result(shape, dtype, a, b), (a, b), backward, saved=(b.edge and a, a.edge and b))


@rule("Div")
def divide(call: Call, a: Tensor, b: Tensor) -> Tensor:
    def backward(wanted: Wanted, grad: Tensor) -> Gradients:
        of_divisor = formula(3)(wanted, grad)[0] if wanted[1] else None  # -grad * ((a / b) / b)
        return [wanted[0] and pointwise(grad), of_divisor]

    if scaled := _scaled_in_place(call, a, b):
        return scaled
    return record(_result(call.shape, call.dtype, a, b), (a, b), backward, saved=(b.edge and a, b))


@rule("Pow")
def pow_(call: Call, x: Tensor, exponent: Tensor) -> Tensor:
    if exponent.on_host and x.shape == call.shape:
        return power(x)
    x, exponent = to_full_precision(x), to_full_precision(exponent)
    y = _result(call.shape, call.dtype, x, exponent)

    def backward(wanted: Wanted, grad: Tensor) -> Gradients:
        return [layout and formula(3)(wanted, grad)[0] for layout in wanted]

    return record(y, (x, exponent), backward, saved=(x, exponent, exponent.edge and y))


@rule("Square")
def square(call: Call, x: Tensor) -> Tensor:
    return power(x)


def power(x: Tensor) -> Tensor:
    """Its derivative is grad * (n * x ** (n - 1))."""
    x = to_full_precision(x)
    return record(pointwise(x), (x,), formula(2), saved=(x,))


def _each_at_full_size(wanted: Wanted, grad: Tensor) -> Gradients:
    return [layout and pointwise(grad) for layout in wanted]


@rule("Max", "Min", "Mod")
def extreme(call: Call, *operands: Tensor) -> Tensor:
    has_ties = call.layer.op != "Mod" and not any(x.on_host for x in operands)
    backward = _halved_at_ties if has_ties else _each_at_full_size
    return record(_result(call.shape, call.dtype, *operands), operands, backward, saved=operands)


def _halved_at_ties(wanted: Wanted, grad: Tensor) -> Gradients:
    """where(a == b, grad / 2, grad).masked_fill_(a < b, 0)"""

    def gradient() -> Tensor:
        return [grad.new(like(grad.layout, dtype)) for dtype in ("bool", grad.dtype, grad.dtype, "bool")][2]

    return [layout and gradient() for layout in wanted]


@rule("Where")
def where(call: Call, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    y = a.new(elementwise(call.shape, promoted(call.dtype, a, b), condition.layout, a.layout, b.layout))
    return record(y, (a, b), _each_at_full_size, saved=(condition,))


@rule("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "And", "Or", "Xor", "Not", "IsNaN", "IsInf")
@rule("BitwiseAnd", "BitwiseOr", "BitwiseXor", "BitwiseNot", "BitShift")
def compare(call: Call, *operands: Tensor) -> Tensor:
    return _result(call.shape, call.dtype, *operands)


@rule("Cast")
def convert(call: Call, x: Tensor, *, to_float32: bool = False) -> Tensor:
    return cast(x, "float32" if to_float32 else call.dtype)


@rule("ConstantOfShape", "Range", "EyeLike", "OneHot", "Bernoulli", "Multinomial", "Shape", "Size")
@rule("RandomUniform", "RandomNormal", "RandomUniformLike", "RandomNormalLike", "ArgMax", "ArgMin", "NonZero")
def create(call: Call) -> Tensor:
    return call.device.empty(dense(call.shape, call.dtype))


@rule("CumSum")
def cumulative_sum(call: Call, x: Tensor) -> Tensor:
    """Its backward is flip, cumsum, flip."""
    x = to_full_precision(x) if is_float(x.dtype) else x
    return record(pointwise(x), (x,), formula(2))
