"""Matrix products, after ATen/native/Linear.cpp and LinearAlgebra.cpp."""

from __future__ import annotations

from math import prod

from memest.from_onnx.graph import Shape
from memest.from_onnx.pytorch.autograd import Gradients, Wanted, record
from memest.from_onnx.pytorch.device import Tensor
from memest.from_onnx.pytorch.methods import (
    expand,
    pass_through,
    pointwise,
    reshape,
    swap_last_two,
    to_low_precision,
)
from memest.from_onnx.pytorch.ops.registry import Call, rule
from memest.kernels.cublas import use_cublas
from memest.kernels.layout import Layout, dense, is_contiguous, viewed


def product(a: Tensor, b: Tensor, shape: Shape, bias: Tensor | None = None, scales_bias: bool = False) -> Tensor:
    """mm, addmm or bmm. Each operand is saved only if the other needs a gradient."""

    def backward(wanted: Wanted, grad: Tensor) -> Gradients:
        def of(layout: Layout | None) -> Tensor | None:
            if layout is None:
                return None
            # A column-major operand, such as Linear's weight.t(), gets a column-major gradient.
            flipped = len(shape) == 2 and layout.strides == (1, layout.shape[0])
            result = grad.new(layout if flipped else dense(layout.shape, grad.dtype))
            use_cublas(grad.device)
            return result

        if not fused:
            return [of(wanted[1]), of(wanted[0])][::-1]
        return [of(wanted[0]), of(wanted[1]), wanted[2] and pointwise(grad) if scales_bias else grad]

    y, fused = a.new(dense(shape, a.dtype)), bias is not None
    use_cublas(a.device, lt=fused and len(shape) == 2)
    return record(y, (a, b, bias) if fused else (a, b), backward, saved=(b.edge and a, a.edge and b))


def _rows(x: Tensor) -> Tensor:
    return x if len(x.shape) == 2 else reshape(x, (prod(x.shape[:-1]), x.shape[-1]))


@rule("Linear")
def linear(
    call: Call,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    transposed: bool = False,
    any_strides: bool = False,
) -> Tensor:
    x = x.view(dense(x.shape, x.dtype)) if any_strides else x
    bias, weight, x = to_low_precision(bias), to_low_precision(weight), to_low_precision(x)
    weight = weight if transposed else swap_last_two(weight)
    shape = (prod(x.shape[:-1]), weight.shape[1])
    if len(x.shape) == 2:
        return product(x, weight, shape, bias)
    fused = is_contiguous(x.layout)
    y = reshape(product(_rows(x), weight, shape, bias if fused else None), call.shape)
    return y if fused or bias is None else record(Tensor(y.storage, y.layout), (y, bias), pass_through)


@rule("Gemm")
def gemm(call: Call, a: Tensor, b: Tensor, c: Tensor | None = None, *, transA: int = 0, transB: int = 0) -> Tensor:
    b, a, c = to_low_precision(b), to_low_precision(a), to_low_precision(c)
    return product(swap_last_two(a) if transA else a, swap_last_two(b) if transB else b, call.shape, c)


@rule("MatMul")
def matmul(call: Call, a: Tensor, b: Tensor, *, autocast: bool = True) -> Tensor:
    if autocast:
        b, a = to_low_precision(b), to_low_precision(a)
    if len(a.shape) == 1 or len(b.shape) == 1:
        return product(a, b, call.shape)
    return multiply_matrices(a, b, call.shape)


def multiply_matrices(a: Tensor, b: Tensor, shape: Shape) -> Tensor:
    """Batch axes are flattened by reshape, which copies split heads and broadcast operands."""
    if len(b.shape) == 2 and (b.edge or viewed(a.layout, (prod(a.shape[:-1]), a.shape[-1]))):
        return reshape(product(_rows(a), b, (prod(shape[:-1]), shape[-1])), shape)
    batch = shape[:-2]
    # `a` and `b` keep their names, because PyTorch holds them beside their copies.
    left, right = (reshape(expand(x, (*batch, *x.shape[-2:])), (prod(batch), *x.shape[-2:])) for x in (a, b))
    return reshape(product(left, right, (prod(batch), *shape[-2:])), shape)


@rule("AddBatchedProduct")
def add_batched_product(call: Call, a: Tensor, b: Tensor, addend: Tensor, *, beta: float = 1) -> Tensor:
    b, a, addend = to_low_precision(b), to_low_precision(a), to_low_precision(addend)
    return product(a, b, call.shape, addend, scales_bias=beta != 1)
