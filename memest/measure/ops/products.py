"""Matrix products and attention."""

from __future__ import annotations

from contextlib import nullcontext

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from memest.measure.ops.registry import Call, fitted, operator, repeated


@operator("Linear")
def linear(call: Call, x: Tensor, weight: Tensor, bias: Tensor | None = None, *, transposed: bool = False) -> Tensor:
    return F.linear(x, weight.t() if transposed else weight, bias)


@operator("Gemm")
def gemm(
    call: Call,
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    a, b = a.t() if transA else a, b.t() if transB else b
    if c is not None:
        return torch.addmm(repeated(c, call.shape), a, b, alpha=alpha, beta=beta)
    return a @ b if alpha == 1 else (a @ b).mul_(alpha)


@operator("MatMul")
def matmul(call: Call, a: Tensor, b: Tensor, *, autocast: bool = True) -> Tensor:
    with nullcontext() if autocast else torch.autocast(a.device.type, enabled=False):
        return a @ b


@operator("Einsum")
def einsum(call: Call, *operands: Tensor, equation: str) -> Tensor:
    return torch.einsum(equation, *operands)


@operator("Attention")
def attention(
    call: Call,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    *,
    scale: float | None = None,
    causal: bool = False,
    dropout: float = 0.0,
    eager: bool = False,
) -> Tensor:
    if mask is not None:
        mask = repeated(mask, (*call.shape[:-1], k.shape[-2]))
        if mask.dtype == torch.bool and mask.dim() == 4:  # the export drops the broadcast to a row for each query
            mask = fitted(mask, (*mask.shape[:2], q.shape[-2], mask.shape[-1]))
        if causal:  # torch takes one or the other
            future = mask.new_ones((q.shape[-2], k.shape[-2]), dtype=torch.bool).triu_(1)
            mask, causal = torch.where(future, False if mask.dtype == torch.bool else -torch.inf, mask), False
    grouped = k.dim() > 2 and k.shape[-3] != q.shape[-3]
    with sdpa_kernel(SDPBackend.MATH) if eager else nullcontext():
        return F.scaled_dot_product_attention(
            q, k, v, mask, dropout if call.training else 0.0, causal, scale=scale, enable_gqa=grouped
        )


@operator("RotaryEmbedding")
def rotary_embedding(
    call: Call,
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    at: Tensor | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
) -> Tensor:
    heads = x if x.dim() == 4 else torch.unflatten(x, -1, (num_heads, -1))
    cos, sin = ((table if at is None else table[at]).unsqueeze(1 if x.dim() == 4 else 2) for table in (cos, sin))
    turned, rest = heads.tensor_split([2 * cos.shape[-1]], -1)
    a, b = (turned[..., ::2], turned[..., 1::2]) if interleaved else turned.chunk(2, -1)
    pair = [a * cos - b * sin, a * sin + b * cos]
    return torch.cat([*([torch.stack(pair, -1).flatten(-2)] if interleaved else pair), rest], -1).reshape(x.shape)


@operator("AddBatchedProduct")
def add_batched_product(
    call: Call, a: Tensor, b: Tensor, addend: Tensor, *, alpha: float = 1, beta: float = 1
) -> Tensor:
    return torch.baddbmm(addend, a, b, beta=beta, alpha=alpha)


@operator("AddProduct")
def add_product(call: Call, a: Tensor, b: Tensor, addend: Tensor, *, alpha: float = 1) -> Tensor:
    return torch.addcmul(addend, a, b, value=alpha)
