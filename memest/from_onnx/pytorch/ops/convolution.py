"""Convolutions, after ATen/native/Convolution.cpp and cudnn/ConvShared.cpp."""

from __future__ import annotations

from typing import Literal

from memest.from_onnx.graph import Shape
from memest.from_onnx.layers.geometry import padding_of
from memest.from_onnx.pytorch.autograd import Gradients, Wanted, record
from memest.from_onnx.pytorch.device import Device, Tensor
from memest.from_onnx.pytorch.layout import Layout, formatted, is_channels_last, is_contiguous
from memest.from_onnx.pytorch.libraries import use_cudnn
from memest.from_onnx.pytorch.methods import contiguous, packed, to_low_precision
from memest.from_onnx.pytorch.ops.registry import Call, rule
from memest.from_onnx.pytorch.reduction import reduce
from memest.kernels.convolution import Convolution, convolution_workspace, uses_cudnn


@rule("Conv", "ConvTranspose")
def convolution(
    call: Call,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    strides: Shape = (),
    dilations: Shape = (),
    group: int = 1,
) -> Tensor:
    bias, weight, x = to_low_precision(bias), to_low_precision(weight), to_low_precision(x)
    rank, shape, channels_last = len(x.shape) - 2, call.shape, is_channels_last(x.layout)
    if rank == 1:  # it runs as 2-D, on an input that is made contiguous where autograd sees it
        x = contiguous(x)
    plan = Convolution(
        batch=shape[0],
        in_channels=x.shape[1],
        out_channels=shape[1],
        input=x.shape[2:],
        output=shape[2:],
        kernel=weight.shape[2:],
        stride=tuple(strides) or (1,) * rank,
        padding=padding_of(call.layer, call.network)[:rank],
        dilation=tuple(dilations) or (1,) * rank,
        groups=group,
        transposed=call.layer.op == "ConvTranspose",
        dtype=x.dtype if x.dtype in ("float16", "bfloat16") else "float32",
        channels_last=channels_last,
    )
    input_layout, weight_layout = x.layout, weight.layout

    def backward(wanted: Wanted, grad: Tensor) -> Gradients:
        device = grad.device
        copies = [_copy(device, input_layout, channels_last)]
        if plan.transposed or not uses_cudnn(plan):
            copies.append(packed(grad, channels_last))

        def of(layout: Layout | None, direction: Literal["data", "weight"]) -> Tensor | None:
            if layout is None:
                return None
            source = None if len(copies) > 1 else packed(grad, channels_last)
            return _run(device, plan, direction, layout.shape, grad.dtype, weight_layout, source)

        if uses_cudnn(plan):
            results = [of(wanted[0], "data"), of(wanted[1], "weight")]
        else:
            results = [of(wanted[1], "weight"), of(wanted[0], "data")][::-1]
        return [*results, wanted[2] and reduce(grad, (0, *range(2, rank + 2)), shape[1:2])]

    y = _run(call.device, plan, "forward", shape, x.dtype, weight_layout, packed(x, channels_last))
    return record(y, (x, weight, bias), backward, saved=(x, weight))


def _copy(device: Device, layout: Layout, channels_last: bool) -> Tensor | None:
    if is_contiguous(layout, channels_last):
        return None
    return device.empty(formatted(layout.shape, layout.dtype, channels_last), "workspace")


def _run(
    device: Device,
    plan: Convolution,
    direction: Literal["forward", "data", "weight"],
    shape: Shape,
    dtype: str,
    weight: Layout,
    source: Tensor | None,
) -> Tensor:
    """One kernel call. `source` and a re-laid weight stay alive during it."""
    result = device.empty(formatted(shape, dtype, plan.channels_last))
    if uses_cudnn(plan):
        use_cudnn(device)
        relaid = direction != "weight" and _copy(device, weight, plan.channels_last)
        size, limit = convolution_workspace(plan, direction), device.options.workspace_limit
        # Past the limit, or out of memory, cuDNN falls back to a plan that needs next to nothing.
        device.scratch(size if limit is None or size <= limit else 0, optional=True)
        del relaid
    return result
