"""scaled_dot_product_attention. memest.kernels.attention picks the back end."""

from __future__ import annotations

from math import prod

from memest.from_onnx.pytorch.autograd import Gradients, Wanted, record
from memest.from_onnx.pytorch.device import Tensor
from memest.from_onnx.pytorch.methods import cast, contiguous, pass_through, pointwise, swap_last_two, to_low_precision
from memest.from_onnx.pytorch.ops.activations import dropout as apply_dropout
from memest.from_onnx.pytorch.ops.activations import formula, normalised_exponentials
from memest.from_onnx.pytorch.ops.products import multiply_matrices
from memest.from_onnx.pytorch.ops.registry import Call, rule
from memest.from_onnx.pytorch.reduction import sum_to
from memest.kernels.attention import Attention, Backend, attention_backend, fuses_rank, fuses_shared_key_head
from memest.kernels.fused_attention import attention_backward, attention_forward
from memest.kernels.layout import Layout, dense
from memest.units import round_up


@rule("Attention")
def attention(
    call: Call,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    *,
    causal: bool = False,
    dropout: float = 0.0,
    eager: bool = False,
    grouped: bool = False,
    contiguous_mask: bool = False,
) -> Tensor:
    device = call.device
    mask, v, k, q = to_low_precision(mask), to_low_precision(v), to_low_precision(k), to_low_precision(q)
    if mask and mask.dtype == "bool":
        mask = q.new(dense(_mask_shape(mask, q), q.dtype))
    problem = Attention(
        batch=prod(call.shape[:-3]),
        heads=call.shape[-3],
        key_heads=k.shape[-3] if len(k.shape) > 2 else 1,
        queries=q.shape[-2],
        keys=k.shape[-2],
        head_size=q.shape[-1],
        dtype=q.dtype,
        mask=mask is not None,
        causal=causal,
        dropout=dropout if device.training else 0.0,
        needs_gradient=any(x and x.edge for x in (q, k, v, mask)),
        mask_needs_gradient=bool(mask and mask.edge),
        value_size=call.shape[-1] if call.shape[-1] != q.shape[-1] else 0,
    )
    version = device.options.torch_version
    fusable = not eager and fuses_rank(len(q.shape), version)
    fusable &= all(len(x.shape) == len(q.shape) and x.layout.strides[-1] == 1 for x in (q, k, v))
    shares_key_head = problem.key_heads == 1 and len(k.shape) == 4 and fuses_shared_key_head(version)
    fusable &= grouped or shares_key_head or problem.key_heads == problem.heads
    mask = contiguous(mask) if mask and contiguous_mask and mask.layout.strides[-1:] != (1,) else mask
    fusable &= mask is None or mask.layout.strides[-1:] == (1,) or problem.keys == 1
    backend = attention_backend(problem, device.gpu.capability, version) if fusable else "math"
    if backend == "math":
        return _math(call, problem, q, k, v, mask, grouped)
    if backend == "efficient" and mask and problem.keys % 8:
        mask = record(q.new(dense((*mask.shape[:-1], round_up(problem.keys, 8)), q.dtype)), (mask,))
    return _fused(call, problem, backend, (q, k, v), mask)


def _mask_shape(mask: Tensor, q: Tensor) -> tuple[int, ...]:
    """A mask made from the inputs has a row for every query, even where the export dropped the broadcast."""
    return (*mask.shape[:-2], q.shape[-2], mask.shape[-1]) if len(mask.shape) == 4 else mask.shape


def _fused(
    call: Call, problem: Attention, backend: Backend, operands: tuple[Tensor, ...], mask: Tensor | None
) -> Tensor:
    layouts, device = [_with_batch_axis(x.layout) for x in operands], call.device
    y, log_sums, random_state = attention_forward(device, problem, backend, layouts[0])
    y_layout, lacks_batch_axis = y.layout, len(call.shape) == 3

    def as_given(x: Tensor) -> Tensor:
        return x.view(Layout(x.shape[1:], x.layout.strides[1:], x.dtype)) if lacks_batch_axis else x

    def backward(wanted: Wanted, grad: Tensor) -> Gradients:
        results = attention_backward(device, problem, backend, _with_batch_axis(grad.layout), y_layout, layouts)
        return [*map(as_given, results[:3]), wanted[3] and sum_to(results[3], wanted[3].shape)]

    saved = (mask, *operands, log_sums, *random_state, y)
    return record(as_given(y), (*operands, mask), backward, saved=saved)


def _with_batch_axis(layout: Layout) -> Layout:
    if len(layout.shape) == 4:
        return layout
    return Layout((1, *layout.shape), (layout.shape[0] * layout.strides[0], *layout.strides), layout.dtype)


def _math(
    call: Call, problem: Attention, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, grouped: bool
) -> Tensor:
    """_scaled_dot_product_attention_math, which works in fp32 and keeps the score matrix."""

    def scaled(x: Tensor) -> Tensor:
        return record(pointwise(x), (x,), formula(0))

    def for_each_query_head(x: Tensor) -> Tensor:
        if problem.key_heads == problem.heads or (problem.key_heads == 1 and not grouped):
            return x
        return record(x.new(dense((*x.shape[:-3], problem.heads, *x.shape[-2:]), x.dtype)), (x,))

    dtype, shape = q.dtype, (*call.shape[:-1], problem.keys)
    q, k, v = (cast(x, "float32" if problem.half else dtype) for x in (q, k, v))
    queries = scaled(q)  # `q` stays too, until the function returns
    mask = q.new(dense(shape[-2:], q.dtype)) if problem.causal else mask
    keys, values = for_each_query_head(k), for_each_query_head(v)
    scores = multiply_matrices(queries, scaled(swap_last_two(keys)), shape)
    if mask:
        scores = record(Tensor(scores.storage, scores.layout), (scores, mask), pass_through)
    weights = normalised_exponentials(scores, scores.dtype)
    call.device.scratch(prod(shape))  # which scores are -inf
    del scores
    if problem.dropout:
        weights = apply_dropout(call, weights)
    returned = weights.new(dense(shape, dtype)) if problem.half else None  # it returns the weights too, cast first
    y = cast(multiply_matrices(weights, values, call.shape), dtype)
    del returned
    return y
