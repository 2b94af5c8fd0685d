"""scaled_dot_product_attention, after ATen/native/transformers/attention.cpp."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend

from memest.from_torch.gpu.operators.choices.registry import Original, Target, choice
from memest.from_torch.gpu.operators.kernel import Switches
from memest.from_torch.gpu.private import read_switches
from memest.from_torch.gpu.spare_key import attention_priorities
from memest.from_torch.gpu.tensors import dtype_name
from memest.kernels.attention import Attention, Backend, attention_backend, fuses_rank, fuses_shared_key_head

aten = torch.ops.aten
_SWITCHES: Any = torch.backends.cuda
_ALIGNMENT = 8
_BACKENDS: dict[int, Backend] = {
    SDPBackend.FLASH_ATTENTION.value: "flash",
    SDPBackend.EFFICIENT_ATTENTION.value: "efficient",
    SDPBackend.MATH.value: "math",
    SDPBackend.CUDNN_ATTENTION.value: "cudnn",
}


def describe(q: Tensor, k: Tensor, v: Tensor) -> Attention:
    batch, heads, queries, size = q.shape
    attention = Attention(batch, heads, k.shape[1], queries, k.shape[2], size, dtype_name(q.dtype))
    return attention if v.shape[3] == size else replace(attention, value_size=v.shape[3])


@choice("scaled_dot_product_attention")
def attention(
    target: Target,
    original: Original,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    is_invalid = not q.dtype == k.dtype == v.dtype or min(q.dim(), k.dim(), v.dim()) < 2
    if is_invalid or not (q.numel() and v.numel()):  # PyTorch has the error message, or the empty result
        return original(q, k, v, mask, dropout, causal, scale=scale, enable_gqa=enable_gqa)
    if q.dim() == k.dim() == v.dim() == 3 and fuses_rank(3, target.torch_version):
        mask = mask.unsqueeze(0) if mask is not None and mask.dim() == 3 else mask
        batched = q.unsqueeze(0), k.unsqueeze(0), v.unsqueeze(0)
        return attention(target, original, *batched, mask, dropout, causal, enable_gqa=enable_gqa).squeeze(0)

    backend = choose_backend(target, q, k, v, mask, dropout, causal, enable_gqa)
    mask = _additive(mask, q.dtype)
    if backend == "math":
        if not _SWITCHES.math_sdp_enabled():
            raise RuntimeError(
                "No available kernel. On this GPU, none of the attention kernels that are switched on "
                f"takes a {q.dtype} query of shape {list(q.shape)} with these keys and this mask."
            )
        return _math(q, k, v, mask, dropout, causal, enable_gqa)
    for_backward = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in (q, k, v, mask))
    if backend == "cudnn":
        output = aten._scaled_dot_product_cudnn_attention(q, k, v, mask, for_backward, dropout, causal)[0]
    elif backend == "flash":
        output = aten._scaled_dot_product_flash_attention(*map(_padded_heads, (q, k, v)), dropout, causal)[0]
        output = output if output.shape[3] == v.shape[3] else output[..., : v.shape[3]]
    else:
        mask = None if mask is None else _aligned_rows(mask).expand(*q.shape[:3], k.shape[2])
        output = aten._scaled_dot_product_efficient_attention(q, k, v, mask, for_backward, dropout, causal)[0]
    return output


def can_use(target: Target, backend: str, original: Original, call: Any, debug: bool = False) -> Any:
    """For torch.backends.cuda.can_use_flash_attention and its kin, which nested tensors and causal biases ask."""
    if not call.query.is_cuda:
        return original(call, debug)
    q, k, v = (x.values()[None] if x.is_nested else x for x in (call.query, call.key, call.value))
    return backend == choose_backend(
        target, q, k, v, call.attn_mask, call.dropout, call.is_causal, call.enable_gqa, backend
    )


def choose_backend(
    target: Target,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    dropout: float,
    causal: bool,
    grouped: bool,
    only: str | None = None,
) -> Backend:
    grouped = grouped or (k.dim() == 4 and k.shape[1] == 1 and fuses_shared_key_head(target.torch_version))
    if not _is_fusable(q, k, v, mask, grouped):
        return "math"
    needs_gradient = torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v))
    problem = replace(
        describe(q, k, v),
        mask=mask is not None,
        causal=causal,
        dropout=dropout,
        needs_gradient=needs_gradient,
        mask_needs_gradient=mask is not None and mask.requires_grad,
        deterministic=Switches(*read_switches()).strictly_deterministic,
    )
    enabled = {
        "flash": _SWITCHES.flash_sdp_enabled(),
        "efficient": _SWITCHES.mem_efficient_sdp_enabled(),
        "math": _SWITCHES.math_sdp_enabled(),
        "cudnn": _SWITCHES.cudnn_sdp_enabled(),
    }
    order = (_BACKENDS[number] for number in attention_priorities() if number in _BACKENDS)
    allowed = tuple(backend for backend in order if enabled[backend] and only in (None, backend))
    return attention_backend(problem, target.gpu.capability, target.torch_version, allowed)


def _is_fusable(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, grouped: bool) -> bool:
    """The fused kernels don't broadcast the batch, nor the heads unless they are `grouped`."""
    if any(x.dim() != 4 or x.stride(-1) != 1 for x in (q, k, v)):
        return False
    if not q.shape[0] == k.shape[0] == v.shape[0] or k.shape[1:3] != v.shape[1:3] or q.shape[3] != k.shape[3]:
        return False
    if q.shape[1] % k.shape[1] if grouped else q.shape[1] != k.shape[1]:
        return False
    return mask is None or (mask.dim() > 0 and mask.stride(-1) == 1)


def _additive(mask: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    if mask is None or mask.dtype != torch.bool:
        return mask
    return torch.where(mask, 0.0, mask.new_full((), -math.inf, dtype=dtype))


def _padded_heads(x: Tensor) -> Tensor:
    return functional.pad(x, (0, -x.shape[-1] % _ALIGNMENT)) if x.shape[-1] % _ALIGNMENT else x


def _aligned_rows(mask: Tensor) -> Tensor:
    if all(stride % _ALIGNMENT == 0 for stride in mask.stride()[:-1]):
        return mask
    keys = mask.shape[-1]
    return functional.pad(mask, (0, _ALIGNMENT - keys % _ALIGNMENT))[..., :keys]


def _math(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float, causal: bool, grouped: bool) -> Tensor:
    """PyTorch's own version adds the mask out of place under a dispatch mode, which would cost a score matrix.

    The variables hold their tensors as long as C++ does. The scale changes no size, so any will do.
    """
    dtype = q.dtype
    if dtype in (torch.float16, torch.bfloat16) and not _SWITCHES.fp16_bf16_reduction_math_sdp_allowed():
        q, k, v = q.float(), k.float(), v.float()
    scaled = q * 0.5
    if causal:
        mask = _additive(q.new_ones((q.shape[-2], k.shape[-2]), dtype=torch.bool).tril(), q.dtype)
    keys, values = k, v
    if grouped and not q.shape[-3] == k.shape[-3] == v.shape[-3]:
        keys, values = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scores = scaled @ (keys.transpose(-2, -1) * 0.5)
    if mask is not None:
        scores.add_(mask)
    scores = aten._safe_softmax(scores, -1)
    scores = torch.dropout(scores, dropout, True)
    unused_weights = scores.to(dtype)
    output = (product := scores @ values).to(dtype)
    del product, unused_weights
    return output
