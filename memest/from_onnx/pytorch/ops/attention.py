"""scaled_dot_product_attention. memest.kernels.attention picks the back end and documents its allocations."""

from __future__ import annotations

from math import prod

from memest.from_onnx.pytorch.autograd import Gradients, Wanted, record
from memest.from_onnx.pytorch.device import Tensor
from memest.from_onnx.pytorch.layout import Layout, dense, like, same_strides
from memest.from_onnx.pytorch.libraries import use_cudnn
from memest.from_onnx.pytorch.methods import cast, pass_through, pointwise, swap_last_two, to_low_precision
from memest.from_onnx.pytorch.ops.activations import dropout as apply_dropout
from memest.from_onnx.pytorch.ops.activations import formula, normalised_exponentials
from memest.from_onnx.pytorch.ops.products import multiply_matrices
from memest.from_onnx.pytorch.ops.registry import Call, rule
from memest.from_onnx.pytorch.reduction import sum_to
from memest.kernels.attention import (
    Attention,
    Backend,
    attention_backend,
    attention_backward_scratch,
    attention_forward_scratch,
)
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
    )
    fusable = not eager and all(len(x.shape) == 4 and x.layout.strides[-1] == 1 for x in (q, k, v))
    fusable &= mask is None or mask.layout.strides[-1:] == (1,) or problem.keys == 1
    backend = attention_backend(problem, device.gpu.capability, device.options.torch_version) if fusable else "math"
    if backend == "math":
        return _math(call, problem, q, k, v, mask)
    if backend == "efficient" and mask and problem.keys % 8:
        mask = record(q.new(dense((*mask.shape[:-1], round_up(problem.keys, 8)), q.dtype)), (mask,))
    return _fused(call, problem, backend, (q, k, v), mask)


def _mask_shape(mask: Tensor, q: Tensor) -> tuple[int, ...]:
    """A mask made from the inputs has a row for every query, even where the export dropped the broadcast."""
    return (*mask.shape[:-2], q.shape[-2], mask.shape[-1]) if len(mask.shape) == 4 else mask.shape


def _heads_inside(layout: Layout) -> Layout:
    """[batch, heads, length, size], stored as [batch, length, heads, size]."""
    return dense(layout.shape, layout.dtype, (3, 1, 2, 0))


def _fused(
    call: Call, problem: Attention, backend: Backend, operands: tuple[Tensor, ...], mask: Tensor | None
) -> Tensor:
    device, q = call.device, operands[0]
    arranged = _heads_inside if backend == "efficient" else like
    layouts = [arranged(x.layout) for x in operands]
    scores = dense((problem.batch, problem.heads, problem.queries, round_up(problem.keys, 16)), q.dtype)

    def backward(wanted: Wanted, grad: Tensor) -> Gradients:
        if backend == "cudnn":
            use_cudnn(device)
        elif not same_strides(grad.layout, _heads_inside(grad.layout)):
            grad = grad.new(_heads_inside(grad.layout))
        results: list[Tensor | None] = [grad.new(layout) for layout in layouts]
        of_mask = wanted[3] and grad.new(scores)
        sizes = attention_backward_scratch(problem, backend)
        if backend == "efficient" and not problem.half:  # the product with the output goes before the kernel runs
            device.scratches(sizes[:-1])
            sizes = sizes[-2:]
        device.scratches(sizes)
        return [*results, of_mask and wanted[3] and sum_to(of_mask, wanted[3].shape)]

    if backend == "cudnn":
        use_cudnn(device)
    y = q.new(arranged(q.layout._replace(shape=call.shape)))
    queries = round_up(problem.queries, 32) if backend == "efficient" else problem.queries
    needs_sums = problem.needs_gradient or backend == "flash"
    log_sums = q.new(dense((problem.batch, problem.heads, queries), "float32")) if needs_sums else None
    device.scratches(attention_forward_scratch(problem, backend, device.gpu.multiprocessors or 132))
    return record(y, (*operands, mask), backward, saved=(mask, *operands, log_sums, y))


def _math(call: Call, problem: Attention, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    """_scaled_dot_product_attention_math, which works in fp32 and keeps the score matrix."""

    def scaled(x: Tensor) -> Tensor:
        return record(pointwise(x), (x,), formula(0))

    def for_each_query_head(x: Tensor) -> Tensor:
        if problem.key_heads in (1, problem.heads):
            return x
        return record(x.new(dense((*x.shape[:-3], problem.heads, *x.shape[-2:]), x.dtype)), (x,))

    dtype, shape = q.dtype, (*call.shape[:-1], problem.keys)
    q, k, v = (cast(x, "float32" if problem.half else dtype) for x in (q, k, v))
    q = scaled(q)
    mask = q.new(dense(shape[-2:], q.dtype)) if problem.causal else mask
    keys, values = for_each_query_head(k), for_each_query_head(v)
    scores = multiply_matrices(q, scaled(swap_last_two(keys)), shape)
    if mask:
        scores = record(Tensor(scores.storage, scores.layout), (scores, mask), pass_through)
    weights = normalised_exponentials(scores, scores.dtype)
    call.device.scratch(prod(shape))  # which scores are -inf
    del scores
    if problem.dropout:
        weights = apply_dropout(call, weights)
    y = cast(multiply_matrices(weights, values, call.shape), dtype)
    if problem.half:  # it returns the weights as well, in the input's dtype
        call.device.scratch(2 * prod(shape))
    return y
