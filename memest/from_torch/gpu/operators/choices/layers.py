"""Linear, dropout, softmax and the norms."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from memest.from_torch.gpu.operators.choices.registry import CHOICES, Original, Target, choice
from memest.from_torch.gpu.operators.layouts import suggested_format
from memest.from_torch.gpu.private import jit_tracer
from memest.from_torch.gpu.spare_key import is_plain_autograd
from memest.from_torch.gpu.tensors import dtype_name
from memest.kernels.batch_norm import BatchNorm, uses_cudnn_batch_norm

aten = torch.ops.aten


@choice("linear")
def linear(target: Target, original: Original, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    """A bias that addmm can't take is added in place, except under a dispatch mode such as the recorder."""
    if bias is None or x.dim() == 2 or x.is_contiguous() or type(x) is not Tensor:
        return original(x, weight, bias)
    return original(x, weight).add_(bias)


@choice("convolution")
def convolution(target: Target, original: Original, *args: Any) -> Any:
    """torch.jit.trace records only the inner call, which a dispatch mode never gets to."""
    if not jit_tracer():
        return original(*args)
    return aten._convolution(*args, False, False, torch.backends.cudnn.enabled, True)


@choice("dropout")
def dropout(target: Target, original: Original, x: Tensor, p: float, train: bool) -> Any:
    """The fused kernel keeps a mask of bools. Elsewhere the mask has the input's dtype."""
    return aten.native_dropout(x, p, train)[0] if train and 0 < p < 1 and x.numel() else original(x, p, train)


def _softmax_with(kernel: Original) -> Original:
    def softmax(target: Target, original: Original, x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Any:
        """The kernel makes fp32 from fp16 with no copy of the input. It can't do so from bf16."""
        return kernel(x, dim, True) if (x.dtype, dtype) == (torch.float16, torch.float32) else original(x, dim, dtype)

    return softmax


CHOICES.update({"softmax.int": _softmax_with(aten._softmax), "log_softmax.int": _softmax_with(aten._log_softmax)})


def describe_batch_norm(x: Tensor, weight: Tensor | None, training: bool) -> BatchNorm:
    weight_dtype = None if weight is None else dtype_name(weight.dtype)
    channels_last = suggested_format(x) != torch.contiguous_format
    return BatchNorm(tuple(x.shape), dtype_name(x.dtype), weight_dtype, channels_last, training)


@choice("batch_norm")
def batch_norm(
    target: Target,
    original: Original,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Any:
    """Instance norm comes here too."""
    rest = weight, bias, mean, variance, training, momentum, eps
    is_complete = weight is not None and bias is not None and x.numel() and weight.numel() == x.shape[1]
    if cudnn_enabled and is_complete and uses_cudnn_batch_norm(describe_batch_norm(x, weight, training)):
        return aten.cudnn_batch_norm(x.contiguous(memory_format=suggested_format(x)), *rest)[0]
    return original(x, *rest, False)


@choice("group_norm")
def group_norm(target: Target, original: Original, x: Tensor, groups: int, *rest: Any) -> Any:
    """Only the CPU has a channels-last kernel. The weight and the bias must be contiguous too."""
    return original(x.contiguous(), groups, *(each.contiguous() if isinstance(each, Tensor) else each for each in rest))


@choice("rms_norm")
def rms_norm(
    target: Target,
    original: Original,
    x: Tensor,
    shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Any:
    """The fused kernel needs a weight of the input's dtype. Otherwise PyTorch takes separate steps in fp32."""
    fits = tuple(x.shape[-len(shape) :]) == tuple(shape) and (weight is None or weight.dtype == x.dtype)
    if not fits or not is_plain_autograd(x) or x.is_complex() or suggested_format(x) != torch.contiguous_format:
        return original(x, shape, weight, eps)
    return _FusedRmsNorm.apply(x, weight, list(shape))


class _FusedRmsNorm(torch.autograd.Function):
    """Stands in for aten._fused_rms_norm, which falls back to the separate steps on the meta device."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, shape: list[int]) -> Tensor:
        source, _scales = x.contiguous(), None if weight is None else weight.contiguous()
        y = torch.empty_like(source)
        ctx.shape = shape
        ctx.save_for_backward(x, weight, x.new_empty(x.shape[: -len(shape)], dtype=torch.float32))
        return y

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        (dy,), (x, weight, deviations) = gradients, ctx.saved_tensors
        if torch.is_grad_enabled():  # double backward takes a differentiable formula
            return dy * x, None if weight is None else (dy * x).sum_to_size(weight.shape), None
        dx, dw = aten._fused_rms_norm_backward(dy, x, ctx.shape, deviations, weight, ctx.needs_input_grad[:2])
        return dx, dw, None


@choice("mish_backward")
def mish_gradient(target: Target, original: Original, dy: Tensor, x: Tensor) -> Any:
    """CUDA has one kernel for it, as for this stand-in. The meta device would take ten steps."""
    return aten.silu_backward(dy, x)


@choice("cumprod_backward")
def running_product_gradient(target: Target, original: Original, dy: Tensor, x: Tensor, dim: int, y: Tensor) -> Any:
    """An input with a zero takes the costlier way, which before torch 2.14 selects by a mask. Any may have one."""
    if target.torch_version >= (2, 14) or torch.is_grad_enabled() or x.numel() < 2 or x.shape[dim] == 1:
        return original(dy, x, dim, y)
    weighted, is_zero = y * dy, x == 0
    dx, zeros_so_far = torch.empty_like(weighted), is_zero.cumsum(dim)
    before_zero = zeros_so_far == 0
    kept = weighted.masked_fill(after_zero := ~before_zero, 0)
    sums = kept.flip(dim).cumsum(dim).flip(dim)
    selection = zeros_so_far.new_empty((x.numel(), x.dim())), sums.new_empty(x.numel())
    del selection, after_zero
    return dx.copy_(sums)
