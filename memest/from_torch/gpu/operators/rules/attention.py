"""The fused attention kernels."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from memest.from_torch.gpu.operators.choices.attention import describe
from memest.from_torch.gpu.operators.kernel import Kernel
from memest.from_torch.gpu.operators.layouts import layout_of, tensor_of
from memest.from_torch.gpu.operators.rules.registry import rule
from memest.kernels.attention import Backend
from memest.kernels.fused_attention import attention_backward, attention_forward
from memest.kernels.layout import dense


def _nothing(dtype: str = "float32") -> Tensor:
    return tensor_of(dense((0,), dtype))


@rule("_scaled_dot_product_cudnn_attention")
def cudnn(kernel: Kernel, q: Tensor, k: Tensor, v: Tensor, mask: Any, for_backward: bool, *_: Any, **__: Any) -> Any:
    problem = replace(describe(q, k, v), needs_gradient=for_backward)
    output, log_sums, random_state = attention_forward(kernel, problem, "cudnn", layout_of(q))
    return output, log_sums, None, None, problem.queries, problem.keys, *random_state, None


@rule("_scaled_dot_product_flash_attention")
def flash(kernel: Kernel, q: Tensor, k: Tensor, v: Tensor, dropout: float = 0.0, *_: Any, **__: Any) -> Any:
    problem = replace(describe(q, k, v), dropout=dropout)
    output, log_sums, random_state = attention_forward(kernel, problem, "flash", layout_of(q))
    return output, log_sums, None, None, problem.queries, problem.keys, *random_state, _nothing()


@rule("_scaled_dot_product_efficient_attention")
def efficient(
    kernel: Kernel, q: Tensor, k: Tensor, v: Tensor, mask: Any, for_backward: bool, *_: Any, **__: Any
) -> Any:
    """Its random state stays on the host."""
    problem = replace(describe(q, k, v), needs_gradient=for_backward)
    output, log_sums, _state = attention_forward(kernel, problem, "efficient", layout_of(q))
    return output, _nothing() if log_sums is None else log_sums, _nothing("int64"), _nothing("int64")


def _gradients(
    kernel: Kernel, backend: Backend, dy: Tensor, y: Tensor, operands: Sequence[Tensor], of_mask: bool = False
) -> list[Tensor]:
    problem = replace(describe(*operands), needs_gradient=True, mask_needs_gradient=of_mask)
    return attention_backward(kernel, problem, backend, layout_of(dy), layout_of(y), [*map(layout_of, operands)])


@rule("_scaled_dot_product_cudnn_attention_backward")
def cudnn_gradients(kernel: Kernel, dy: Tensor, q: Tensor, k: Tensor, v: Tensor, y: Tensor, *_: Any, **__: Any) -> Any:
    return tuple(_gradients(kernel, "cudnn", dy, y, (q, k, v)))


@rule("_scaled_dot_product_flash_attention_backward")
def flash_gradients(kernel: Kernel, dy: Tensor, q: Tensor, k: Tensor, v: Tensor, y: Tensor, *_: Any, **__: Any) -> Any:
    return tuple(_gradients(kernel, "flash", dy, y, (q, k, v)))


@rule("_scaled_dot_product_efficient_attention_backward")
def efficient_gradients(
    kernel: Kernel, dy: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Any, y: Tensor, *rest: Any, **_: Any
) -> Any:
    of_mask = mask is not None and rest[4][3]
    results = _gradients(kernel, "efficient", dy, y, (q, k, v), of_mask)
    return *results[:3], results[3][..., : k.shape[2]] if of_mask else None
