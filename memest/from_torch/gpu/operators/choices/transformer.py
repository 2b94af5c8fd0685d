"""The fused forms of nn.MultiheadAttention and nn.TransformerEncoderLayer, which serve inference.

After ATen/native/transformers/{transformer.cpp,cuda/attention.cu}. They are written out here in other operators.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from memest.from_torch.gpu.operators.choices.attention import choose_backend
from memest.from_torch.gpu.operators.choices.registry import Original, Target, choice

aten = torch.ops.aten


class _Affine(NamedTuple):
    weight: Tensor
    bias: Tensor


def _pairs(tensors: Sequence[Tensor]) -> list[_Affine]:
    return [_Affine(*pair) for pair in zip(tensors[::2], tensors[1::2])]


@choice("_native_multi_head_attention")
def multi_head_attention(target: Target, original: Original, x: Tensor, *rest: Any) -> tuple[Tensor, Tensor | None]:
    """Python takes this path only for self-attention, so the key and the value are `x`."""
    _key, _value, _width, heads, *rest_of_call = rest
    return _attend(target, x, heads, _pairs(rest_of_call[:4]), *rest_of_call[4:])


def _attend(
    target: Target,
    x: Tensor,
    heads: int,
    projections: list[_Affine],
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    (batch, length, width), (inward, outward) = x.shape, projections

    def split(rows: Tensor) -> Tensor:
        return rows.view(batch, length, heads, width // heads).transpose(1, 2)

    def projected(attended: Tensor) -> Tensor:
        return functional.linear(attended.transpose(1, 2).reshape(x.shape), outward.weight, outward.bias)

    may_fuse = mask is None and not need_weights and width // heads % 8 == 0
    if may_fuse and choose_backend(target, split(x), split(x), split(x), None, 0.0, False, False) != "math":
        q, k, v = map(split, functional.linear(x, inward.weight, inward.bias).chunk(3, -1))
        return projected(functional.scaled_dot_product_attention(q, k, v)), None

    qkv = x @ inward.weight.t()
    qkv = qkv.new_empty((3, batch, heads, length, width // heads))  # the bias is added as the heads are split
    scores = qkv[0] @ qkv[1].transpose(2, 3)
    if mask is not None:
        scores = aten._masked_softmax(scores, mask.bool(), 3, mask_type)
    # Without a mask, softmax runs in place. The product with the values overwrites the queries.
    weights = scores if need_weights else None
    del scores
    return projected(qkv[0]), weights.sum(1) if weights is not None and average_weights else weights


@choice("_transformer_encoder_layer_fwd")
def encoder_layer(target: Target, original: Original, source: Tensor, width: int, heads: int, *rest: Any) -> Tensor:
    projections, (gelu, norm_first, eps) = _pairs(rest[:4]), rest[4:7]
    first_norm, second_norm, up, down = _pairs(rest[7:15])
    mask, mask_type = (*rest[15:], None, None)[:2]

    def norm(x: Tensor, affine: _Affine) -> Tensor:
        return functional.layer_norm(x, (width,), affine.weight, affine.bias, eps)

    x = norm(source, first_norm) if norm_first else source
    x = _attend(target, x, heads, projections, mask, False, True, mask_type)[0]
    x.add_(source)
    residual = x = x if norm_first else norm(x, first_norm)
    x = norm(x, second_norm) if norm_first else x
    hidden = aten._addmm_activation(up.bias, x.reshape(-1, width), up.weight.t(), use_gelu=gelu)
    x = torch.addmm(down.bias, hidden, down.weight.t()).view(source.shape)
    del hidden
    x.add_(residual)
    return x if norm_first else norm(x, second_norm)


def padded_encoder(
    target: Target, original: Original, encoder: nn.TransformerEncoder, src: Tensor, *args: Any, **kwargs: Any
) -> Any:
    """In inference PyTorch drops the padding, by the mask's values, and then needs no mask. Here every row is kept."""
    if not src.is_cuda or not getattr(encoder, "use_nested_tensor", False):
        return original(encoder, src, *args, **kwargs)
    given = dict(zip(("mask", "src_key_padding_mask", "is_causal"), args)) | kwargs
    needs_gradient = torch.is_grad_enabled() and any(x.requires_grad for x in (src, *encoder.layers[0].parameters()))
    is_inference = not (encoder.layers[0].training or needs_gradient or torch.is_autocast_enabled("cuda"))
    is_padded = given.get("src_key_padding_mask") is not None and given.get("mask") is None and src.dim() == 3
    if is_inference and is_padded and torch.backends.mha.get_fastpath_enabled():
        return original(encoder, src.clone())
    encoder.use_nested_tensor = False  # its test of the mask has no meta kernel
    try:
        return original(encoder, src, *args, **kwargs)
    finally:
        encoder.use_nested_tensor = True
