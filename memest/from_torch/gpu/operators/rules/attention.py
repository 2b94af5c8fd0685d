"""The fused attention kernels."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from memest.from_torch.gpu.operators.choices.attention import describe
from memest.from_torch.gpu.operators.kernel import Kernel
from memest.from_torch.gpu.operators.layouts import layout_of, tensor_of
from memest.from_torch.gpu.operators.rules.registry import copies, meta_results, rule
from memest.kernels.attention import Attention, Backend, attention_forward_scratch
from memest.kernels.fused_attention import attention_backward, attention_forward, run_attention_backward
from memest.kernels.layout import dense
from memest.kernels.memory import briefly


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
    in_order = kernel.switches.strictly_deterministic
    problem = replace(describe(*operands), needs_gradient=True, mask_needs_gradient=of_mask, deterministic=in_order)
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


def _describe_by_length(q: Tensor, k: Tensor, v: Tensor) -> Attention:
    """The kernels' own entry points take [batch, length, heads, head size], or sequences that are joined into one."""
    return describe(*((x if x.dim() == 4 else x[None]).transpose(1, 2) for x in (q, k, v)))


@rule("_flash_attention_forward", "_efficient_attention_forward")
def by_length(kernel: Kernel, q: Tensor, k: Tensor, v: Tensor, *_: Any, **__: Any) -> Any:
    results, backend = meta_results(kernel), "flash" if "flash" in kernel.op.__name__ else "efficient"
    if q.dim() == 4:
        problem, multiprocessors = _describe_by_length(q, k, v), kernel.gpu.multiprocessors or 132
        briefly(kernel, *attention_forward_scratch(problem, backend, multiprocessors))  # type: ignore[arg-type]
    return results


@rule("_flash_attention_backward")
def flash_gradients_by_length(kernel: Kernel, dy: Tensor, q: Tensor, k: Tensor, v: Tensor, *rest: Any, **_: Any) -> Any:
    """Each of the joined sequences is given room to be padded to a whole tile."""
    (y, _log_sums, starts), problem = rest[:3], _describe_by_length(q, k, v)
    padding = 128 * (len(starts) - 1) if q.dim() == 3 else 0
    problem = replace(problem, queries=problem.queries + padding, deterministic=kernel.switches.strictly_deterministic)
    with copies(kernel, dy, y):
        results = meta_results(kernel)
        run_attention_backward(kernel, problem, "flash")
    return results


@rule("_efficient_attention_backward")
def efficient_gradients_by_length(
    kernel: Kernel, dy: Tensor, q: Tensor, k: Tensor, v: Tensor, *rest: Any, **_: Any
) -> Any:
    """Each of the joined sequences has the tiles of the longest."""
    (_mask, _y, starts, _key_starts, queries, keys), problem = rest[:6], _describe_by_length(q, k, v)
    if starts is not None:
        problem = replace(problem, batch=len(starts) - 1, queries=queries, keys=keys)
    with copies(kernel, dy):
        results = meta_results(kernel)
        run_attention_backward(kernel, problem, "efficient")
    return results
