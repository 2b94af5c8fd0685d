"""Elementwise operators and losses whose CUDA kernels allocate more than their meta kernels, or less."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from memest.from_torch.gpu.operators.kernel import Kernel
from memest.from_torch.gpu.operators.layouts import dense_like, layout_of
from memest.from_torch.gpu.operators.rules.registry import copies, inner_calls, meta_results, rule
from memest.from_torch.gpu.spare_key import run_portable_kernel
from memest.from_torch.gpu.tensors import META, broadcast_shapes, dtype_name, tensors_in
from memest.kernels.layout import Layout, dense, like, size_of
from memest.kernels.memory import briefly, holding
from memest.kernels.reduction import run_reduction


@rule("logsumexp", "logsumexp.out", "binary_cross_entropy_with_logits")
@rule("dist", "isinf", "linalg_pinv.atol_rtol_tensor", "_unsafe_masked_index")
@rule("_unsafe_masked_index_put_accumulate", "_trilinear")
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


@rule("soft_margin_loss")
def soft_margin_loss(kernel: Kernel, x: Tensor, target: Tensor, reduction: int = 1) -> Any:
    """As with mse_loss, the result keeps the storage of the elementwise losses."""
    result = kernel.empty(like(layout_of(x)))
    return result.as_strided((), ()) if reduction and x.numel() else kernel.run() if reduction else result


@rule("soft_margin_loss_backward")
def soft_margin_gradient(kernel: Kernel, dy: Tensor, x: Tensor, *_: Any) -> Tensor:
    result = kernel.empty(like(layout_of(x)))
    briefly(kernel, x.nbytes, x.nbytes)
    return result


@rule("multi_margin_loss")
def multi_margin_loss(kernel: Kernel, x: Tensor, target: Tensor, *_: Any) -> Any:
    with copies(kernel, x, target):
        return meta_results(kernel)


@rule("multilabel_margin_loss_forward")
def multilabel_margin_loss(kernel: Kernel, x: Tensor, target: Tensor, reduction: int) -> Any:
    with copies(kernel, x, target):
        return x.new_empty(() if reduction else x.shape[:-1]), kernel.empty(dense_like(target, x.dtype))


@rule("multi_margin_loss_backward", "multilabel_margin_loss_backward")
def margin_gradient(kernel: Kernel, dy: Tensor, x: Tensor, target: Tensor, *_: Any) -> Tensor:
    with copies(kernel, x, target):
        return kernel.empty(dense_like(x))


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


@rule("_ctc_loss_backward", "_ctc_loss_backward.Tensor")
def ctc_loss_gradient(kernel: Kernel, dy: Tensor, scores: Tensor, *rest: Any) -> Tensor:
    """The same table in the other direction. A large problem also sums the blanks' halves of the two."""
    paths, (steps, batch, classes) = rest[4], scores.shape
    with holding(kernel, paths.nbytes):
        result = kernel.empty(dense_like(scores))
        if 2 * steps + 24 * batch // 10 + 2 * classes // 10 > 450:
            briefly(kernel, *[paths[..., ::2].nbytes] * 2)
            kernel.scratch(scores.nbytes * any(each is True for each in rest[5:]))  # zero_infinity
    return result


@rule("normal.Tensor_Tensor", "normal.Tensor_float")
def normal(kernel: Kernel, mean: Tensor, deviation: Tensor | float, **_: Any) -> Any:
    """The noise is made apart, unless the deviations are a tensor and the result is contiguous."""
    result = meta_results(kernel)
    kernel.scratch(0 if isinstance(deviation, Tensor) and mean.is_contiguous() else result.nbytes)
    return result


@rule("bernoulli", "bernoulli_.Tensor")
def bernoulli(kernel: Kernel, *tensors: Tensor, **_: Any) -> Any:
    """The kernel reads the probabilities as fp32."""
    result = meta_results(kernel)
    kernel.scratch(4 * tensors[-1].numel() * (tensors[-1].element_size() < 4))
    return result


@rule("_sample_dirichlet")
def dirichlet(kernel: Kernel, x: Tensor, *_: Any, **__: Any) -> Tensor:
    result = kernel.empty(dense_like(x))
    kernel.scratch(x.nbytes // max(1, x.shape[-1]))
    return result


@rule("mvlgamma", "mvlgamma_")
def multivariate_gamma(kernel: Kernel, x: Tensor, terms: int) -> Any:
    """It sums over an axis of shifted copies."""
    with holding(kernel, terms * x.numel() * kernel.run().element_size()):
        result = meta_results(kernel)
        kernel.scratch(x.nbytes * (result is x))
        return result


@rule("masked_fill.Tensor")
def masked_fill(kernel: Kernel, x: Tensor, mask: Tensor, value: Tensor) -> Any:
    """The meta kernel refuses a value on the CPU, which CUDA takes."""
    return kernel.run(x, mask, value.to(x.device))


@rule("ldexp.Tensor")
def times_power_of_two(kernel: Kernel, x: Tensor, exponents: Tensor) -> Any:
    with holding(kernel, exponents.numel() * x.element_size() * exponents.is_floating_point()):
        return meta_results(kernel)


@rule("_dirichlet_grad", "_standard_gamma_grad", "binomial")
def without_a_meta_kernel(kernel: Kernel, *args: Any, **_: Any) -> Tensor:
    return kernel.empty(dense_like(args[0].expand(broadcast_shapes(*(x.shape for x in tensors_in(args))))))


@rule("_efficientzerotensor")
def zeros_without_memory(kernel: Kernel, shape: Sequence[int], *, dtype: Any = None, **_: Any) -> Tensor:
    return torch.empty((), dtype=dtype, device=META).expand(shape)


@rule("_fake_quantize_learnable_per_tensor_affine", "_fake_quantize_learnable_per_channel_affine")
def fake_quantize(kernel: Kernel, x: Tensor, *_: Any) -> Tensor:
    """It also makes the mask that only the other form keeps."""
    result = kernel.empty(like(layout_of(x)))
    kernel.scratch(x.numel())
    return result


@rule("_fake_quantize_learnable_per_tensor_affine_backward", "_fake_quantize_learnable_per_channel_affine_backward")
def fake_quantize_gradients(kernel: Kernel, dy: Tensor, x: Tensor, scales: Tensor, zeros: Tensor, *rest: Any) -> Any:
    """Each element's share of the scale's and of the zero point's gradient is written out, and then summed."""
    results, shares = [kernel.empty(like(layout_of(each))) for each in (x, scales, zeros)], like(layout_of(x))
    is_per_channel = "channel" in kernel.op.__name__
    with holding(kernel, x.nbytes, x.nbytes):
        run_reduction(kernel, shares, tuple(axis for axis in range(x.dim()) if not is_per_channel or axis != rest[0]))
    return tuple(results)
