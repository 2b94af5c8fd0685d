"""Convolutions. memest.kernels.convolution makes their allocations."""

from __future__ import annotations

from memest.from_onnx.graph import Shape
from memest.from_onnx.layers.geometry import padding_of
from memest.from_onnx.pytorch.autograd import Gradients, Wanted, record
from memest.from_onnx.pytorch.device import Tensor
from memest.from_onnx.pytorch.methods import to_low_precision
from memest.from_onnx.pytorch.ops.registry import Call, rule
from memest.from_onnx.pytorch.ops.views import pad_with_constant
from memest.kernels.convolution import Convolution, convolution_backward, convolution_forward, runs_channels_last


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
    padded_first: bool = False,
) -> Tensor:
    rank, shape, padding = len(x.shape) - 2, call.shape, padding_of(call.layer, call.network)
    if call.layer.op == "Conv" and (padded_first or padding[:rank] != padding[rank:]):  # PyTorch's own padding is even
        sizes = (size + before + after for size, before, after in zip(x.shape[2:], padding, padding[rank:]))
        x, padding = pad_with_constant(x, (*x.shape[:2], *sizes)), (0,) * rank
    bias, weight, x = to_low_precision(bias), to_low_precision(weight), to_low_precision(x)
    plan = Convolution(
        batch=shape[0],
        in_channels=x.shape[1],
        out_channels=shape[1],
        input=x.shape[2:],
        output=shape[2:],
        kernel=weight.shape[2:],
        stride=tuple(strides) or (1,) * rank,
        padding=padding[:rank],
        dilation=tuple(dilations) or (1,) * rank,
        groups=group,
        transposed=call.layer.op == "ConvTranspose",
        dtype=x.dtype if x.dtype in ("float16", "bfloat16") else "float32",
        channels_last=runs_channels_last(x.layout, weight.layout),
    )
    input_layout, weight_layout = x.layout, weight.layout

    def backward(wanted: Wanted, grad: Tensor) -> Gradients:
        mask = tuple(layout is not None for layout in wanted)
        return convolution_backward(grad.device, plan, grad.layout, input_layout, weight_layout, mask)

    y = convolution_forward(call.device, plan, input_layout, weight_layout)
    return record(y, (x, weight, bias), backward, saved=(x, weight))
