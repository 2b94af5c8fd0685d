"""Batch, instance, layer, group and RMS norm."""

from __future__ import annotations

from math import prod

from memest.from_onnx.graph import Shape
from memest.from_onnx.pytorch.autograd import Gradients, Wanted, record
from memest.from_onnx.pytorch.device import Tensor
from memest.from_onnx.pytorch.methods import (
    cast,
    contiguous,
    packed,
    pass_through,
    pointwise,
    reshape,
    to_full_precision,
)
from memest.from_onnx.pytorch.ops.activations import formula
from memest.from_onnx.pytorch.ops.arithmetic import multiply, power
from memest.from_onnx.pytorch.ops.reductions import summed
from memest.from_onnx.pytorch.ops.registry import Call, rule
from memest.kernels.batch_norm import BatchNorm, batch_norm_backward, batch_norm_forward, uses_cudnn_batch_norm
from memest.kernels.layer_norm import layer_norm_backward, layer_norm_forward
from memest.kernels.layout import dense, is_channels_last


@rule("BatchNorm")
def batch_norm(call: Call, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    channels_last = is_channels_last(x.layout)
    norm = BatchNorm(x.shape, x.dtype, weight.dtype, channels_last, call.device.training)
    cudnn = uses_cudnn_batch_norm(norm)
    x = contiguous(x, channels_last) if cudnn else x
    source = x.layout

    def backward(wanted: Wanted, grad: Tensor) -> Gradients:
        grad = packed(grad, channels_last) if cudnn else grad
        return batch_norm_backward(grad.device, norm, grad.layout, source, tuple(w is not None for w in wanted), cudnn)

    y, *statistics = batch_norm_forward(call.device, norm, source, cudnn)
    return record(y, (x, weight, bias), backward, saved=(x, *statistics))


@rule("Standardize")
def standardize(call: Call, x: Tensor, weight: Tensor) -> Tensor:
    return _normalised(x, (weight,), x.shape[1])


def _normalised(x: Tensor, affine: tuple[Tensor | None, ...], rows: int, statistics: int = 2) -> Tensor:
    source, width = x.layout, prod(x.shape) // max(rows, 1)

    def backward(wanted: Wanted, grad: Tensor) -> Gradients:
        return layer_norm_backward(grad.device, grad.layout, source, width, list(wanted))

    y, *saved = layer_norm_forward(x.device, source, [dense((rows,), "float32")] * statistics)
    return record(y, (x, *affine), backward, saved=(x, *saved))


@rule("InstanceNormalization")
def instance_norm(call: Call, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Batch norm on a contiguous view that has a channel for every sample and channel."""
    call.device.use_library("cudnn")
    return reshape(_normalised(contiguous(x), (weight, bias), prod(x.shape[:2])), x.shape)


@rule("LayerNorm")
def layer_norm(call: Call, x: Tensor, *affine: Tensor | None, axis: int = -1) -> Tensor:
    return _normalised(to_full_precision(x), affine, prod(x.shape[:axis]))


@rule("GroupNorm")
def group_norm(call: Call, x: Tensor, *affine: Tensor | None, groups: int = 1) -> Tensor:
    return _normalised(contiguous(to_full_precision(x)), affine, x.shape[0] * groups)


@rule("RMSNorm")
def rms_norm(
    call: Call, x: Tensor, weight: Tensor | None = None, *, axis: int = -1, fused: bool = True, casts_last: bool = False
) -> Tensor:
    if fused and call.device.options.torch_version >= (2, 12):  # earlier, autocast leaves rms_norm alone
        x = to_full_precision(x)
    if fused and (weight is None or weight.dtype == x.dtype):
        return _normalised(x, (weight,), prod(x.shape[:axis]), statistics=1)
    # As it is usually written: weight * (x * rsqrt(x.pow(2).mean() + eps)).to(dtype), with x raised to fp32.
    shape, dtype, axes = x.shape, x.dtype, tuple(range(len(x.shape))[axis:])
    row_shape: Shape = (*shape[:axis], *(1,) * len(axes))
    x = cast(x, "float64" if dtype == "float64" else "float32")
    variance = summed(power(x), axes, row_shape, mean=True)
    padded = record(pointwise(variance), (variance,), pass_through)
    scale = pointwise(padded)
    x = multiply(x, record(scale, (padded,), formula(2), saved=(scale,)), shape, x.dtype)
    if weight and (fused or casts_last):  # nn.RMSNorm takes these steps for a weight of another dtype
        return cast(multiply(x, weight, shape, x.dtype), dtype)
    return multiply(weight, cast(x, dtype), shape, dtype) if weight else cast(x, dtype)
