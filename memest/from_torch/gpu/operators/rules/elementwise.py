"""Elementwise operators and losses whose CUDA kernels allocate more than their meta kernels, or less."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from memest.from_torch.gpu.operators.kernel import Kernel
from memest.from_torch.gpu.operators.layouts import dense_like, layout_of
from memest.from_torch.gpu.operators.rules.registry import inner_calls, meta_results, rule
from memest.from_torch.gpu.spare_key import run_portable_kernel
from memest.from_torch.gpu.tensors import dtype_name
from memest.kernels.layout import Layout, dense, like, size_of
from memest.kernels.memory import briefly, holding
from memest.kernels.reduction import run_reduction


@rule("logsumexp", "logsumexp.out", "binary_cross_entropy_with_logits", "soft_margin_loss")
@rule("_euclidean_dist", "affine_grid_generator", "_pack_padded_sequence")
def written_in_other_operators(kernel: Kernel, *args: Any, **kwargs: Any) -> Any:
    with inner_calls(kernel):
        return run_portable_kernel(kernel.op, *args, **kwargs)


@rule("native_dropout")
def dropout(kernel: Kernel, x: Tensor, *_: Any) -> Any:
    mask = kernel.empty(like(layout_of(x), "bool"))
    return kernel.empty(like(layout_of(x))), mask


@rule("silu_backward", "log_sigmoid_backward")
def one_kernel(kernel: Kernel, dy: Tensor, x: Tensor, *_: Any) -> Tensor:
    return dy * x


@rule("log_sigmoid_forward")
def log_sigmoid(kernel: Kernel, x: Tensor) -> Any:
    """Only the CPU's kernel fills a buffer for backward."""
    return torch.empty_like(x), x.new_empty(0)


@rule("abs", "angle")
def magnitude(kernel: Kernel, x: Tensor) -> Any:
    """Of a complex tensor, it is computed as complex and then copied."""
    result = meta_results(kernel)
    kernel.scratch(x.nbytes * x.is_complex())
    return result


def _reduced(kernel: Kernel, errors: Layout) -> None:
    run_reduction(kernel, errors, tuple(range(len(errors.shape))))


@rule("mse_loss", "smooth_l1_loss")
def loss_that_keeps_a_buffer(kernel: Kernel, x: Tensor, target: Tensor, reduction: int = 1, *_: Any) -> Tensor:
    """The result is made at the size of the elementwise errors and then shrunk, which frees nothing."""
    errors = layout_of(x - target)
    result = kernel.empty(errors)
    if not reduction or not result.numel():
        return kernel.run() if reduction else result
    with holding(kernel, size_of(errors)):
        _reduced(kernel, errors)
    return result.as_strided((), ())


@rule("mse_loss_backward", "smooth_l1_loss_backward", "huber_loss_backward")
def loss_gradient(kernel: Kernel, dy: Tensor, x: Tensor, target: Tensor, *_: Any) -> Tensor:
    return kernel.empty(dense_like(x - target, x.dtype))


@rule("binary_cross_entropy")
def binary_cross_entropy(kernel: Kernel, x: Tensor, target: Tensor, weight: Any = None, reduction: int = 1) -> Any:
    """As with mse_loss, the result keeps the storage of the elementwise losses."""
    if not reduction or not x.numel() or x.shape != target.shape:
        return kernel.run()
    result = kernel.empty(like(layout_of(x)))
    with holding(kernel, x.element_size()):
        _reduced(kernel, layout_of(result))
    return result.as_strided((), ())


@rule("huber_loss")
def huber_loss(kernel: Kernel, x: Tensor, target: Tensor, reduction: int = 1, *_: Any) -> Tensor:
    with inner_calls(kernel):
        return (x - target).mean() if reduction else x - target


@rule("_ctc_loss")
def ctc_loss(
    kernel: Kernel, scores: Tensor, labels: Tensor, lengths: Any, label_lengths: Sequence[int], *_: Any
) -> Any:
    """It keeps the probability of each step at each label and at each blank around them."""
    (steps, batch, _classes), dtype = scores.shape, dtype_name(scores.dtype)
    paths = kernel.empty(dense((batch, steps, 2 * max(label_lengths, default=0) + 1), dtype))
    return kernel.empty(dense((batch,), dtype)), paths


@rule("_ctc_loss_backward")
def ctc_loss_gradient(kernel: Kernel, dy: Tensor, scores: Tensor, *rest: Any) -> Tensor:
    """The same table in the other direction, and the blanks' halves of the two, summed."""
    paths = rest[4]
    with holding(kernel, paths.nbytes):
        result = kernel.empty(dense_like(scores))
        briefly(kernel, *[paths[..., ::2].nbytes] * 2)
    return result
