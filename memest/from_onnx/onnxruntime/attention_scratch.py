"""What ONNX Runtime's four attention kernels take from the arena besides their outputs."""

from __future__ import annotations

from math import prod
from typing import Any

from memest.from_onnx.graph import Tensor
from memest.from_onnx.onnxruntime.scratch_rules import rule, width

AMPERE = (8, 0)
SHORTEST_FUSED_FP32 = 256  # kDefaultMinSeqLenForEfficientAttentionFp32


def _heads_workspace(y: Tensor, heads: int, keys: int, masked: bool) -> int:
    """The scores and their softmax, where no fused kernel serves."""
    fused = not masked and (width(y) == 2 or max(y.shape[1], keys) >= SHORTEST_FUSED_FP32)
    return 0 if fused else 2 * prod(y.shape[:2]) * heads * keys * width(y)


@rule("com.microsoft.Attention")
def _projected_attention(
    y: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    *rest: Any,
    num_heads: int,
    unidirectional: int = 0,
    **_: Any,
) -> list[int]:
    projected, keys = prod(x.shape[:2]) * weight.shape[1] * width(x), x.shape[1] + (past.shape[3] if past else 0)
    return [projected, projected + _heads_workspace(y, num_heads, keys, bool(mask or past or unidirectional))]


@rule("com.microsoft.MultiHeadAttention")
def _multi_head_attention(y: Tensor, query: Tensor, *rest: Tensor | None, num_heads: int, **_: Any) -> list[int]:
    key, value, bias, mask, _bias, past = (*rest, *[None] * 6)[:6]
    keys = ((key or query).shape[2 if key and len(key.shape) == 4 else 1]) + (past.shape[2] if past else 0)
    scores = _heads_workspace(y, num_heads, keys, mask is not None)
    copied = sum(each.bytes for each in (query, key, value) if each) if scores or past or bias else 0
    return [copied + scores]


@rule("com.microsoft.GroupQueryAttention")
def _grouped_attention(
    y: Tensor,
    query: Tensor,
    key: Tensor | None,
    *rest: Any,
    outputs: list[Tensor],
    capability: tuple[int, int],
    num_heads: int,
    kv_num_heads: int,
    do_rotary: int = 0,
    **_: Any,
) -> list[int]:
    """The lengths, and a copy of the queries if they must be rotated or unpacked (group_query_attention.cc).

    The memory-efficient kernel, which runs where flash attention can't, needs both caches with all the query heads.
    """
    lengths, head_size = 12 * y.shape[0], y.shape[-1] // num_heads
    if _has_flash_attention(y, head_size, capability):
        return [lengths, y.bytes * (do_rotary or not key), 256]
    keys = outputs[1].shape[2] if len(outputs) > 1 else y.shape[1]
    if head_size % 8 or (y.dtype == "bfloat16" and capability < AMPERE):
        return [lengths, 2 * y.bytes + 8 * prod(y.shape[:2]) * num_heads * keys]  # the scores and their softmax
    expanded = y.bytes // y.shape[1] * keys * (num_heads != kv_num_heads)
    accumulator = 4 * prod(y.shape) * (head_size > 128 and width(y) == 2)
    rotated = (y.bytes + y.bytes // num_heads * kv_num_heads) * do_rotary
    return [lengths, expanded, expanded, accumulator, rotated if key else query.bytes]


def _has_flash_attention(y: Tensor, head_size: int, capability: tuple[int, int]) -> bool:
    return capability >= AMPERE and width(y) == 2 and head_size % 8 == 0 and head_size <= 256


@rule("Attention")
def _standard_attention(
    y: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *rest: Tensor | None,
    capability: tuple[int, int],
    q_num_heads: int = 0,
    **_: Any,
) -> list[int]:
    mask, past = (*rest, None, None)[:2]
    heads, keys = q_num_heads or query.shape[1], key.shape[-2] + (past.shape[2] if past else 0)
    rows = query.shape[0] * heads * query.shape[-2]
    repeats = query.bytes // query.shape[-2] * key.shape[-2] // key.bytes
    if (mask and keys % 4) or (repeats > 1 and width(y) == 4):
        return [8 * rows * keys]  # the scores and their softmax, in fp32
    transposed = [query.bytes, y.bytes] * (len(query.shape) == 4)
    flash = not mask and (repeats == 1 or _has_flash_attention(y, prod(query.shape) // rows, capability))
    return [4 * rows, *transposed] if flash else [*transposed, *[key.bytes * repeats] * 2 * (repeats > 1)]
