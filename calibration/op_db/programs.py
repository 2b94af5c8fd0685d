"""Calls that op_db lacks: optimizers, sparse and nested tensors, and the kernels behind common layers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

aten = torch.ops.aten


def optimizer_steps(kind: str, *weights: Tensor, **options: Any) -> None:
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    optimizer = getattr(torch.optim, kind)(weights, **options)
    for _ in range(2):
        optimizer.step()


def scaled_step(*weights: Tensor, fused: bool) -> None:
    optimizer, scaler = torch.optim.AdamW(weights, fused=fused), torch.amp.GradScaler()
    scaler.scale(sum(weight.sum() for weight in weights)).backward()
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(weights, 1.0)
    nn.utils.clip_grad_value_(weights, 1.0)
    scaler.step(optimizer)
    scaler.update()


def sparse_steps(kind: str, ids: Tensor, table: Tensor, lookups: int = 1, bag: bool = False, **options: Any) -> None:
    optimizer, lookup = getattr(torch.optim, kind)([table], **options), F.embedding_bag if bag else F.embedding
    for _ in range(2):
        optimizer.zero_grad()
        for _ in range(lookups):
            lookup(ids, table, sparse=True).sum().backward()
        optimizer.step()


def adjacency(places: Tensor, values: Tensor, size: int, layout: str) -> Tensor:
    matrix = torch.sparse_coo_tensor(torch.stack((places // size, places % size)), values, (size, size))
    return {"coo": lambda: matrix, "coalesced": matrix.coalesce, "csr": matrix.to_sparse_csr}[layout]()


def on_graph(use: Callable[[Tensor, Tensor], Any]) -> Callable[..., Any]:
    return lambda places, values, x, layout: use(adjacency(places, values, len(x), layout), x)


def on_sequences(use: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Any]:
    def call(weight: Tensor, *parts: Tensor, layout: str) -> Tensor:
        result = use(torch.nested.as_nested_tensor(list(parts), layout=getattr(torch, layout)), weight)
        return result.values() if result.is_nested else result

    return call


def nested_attention(x: Tensor, weight: Tensor) -> Tensor:
    q = F.linear(x, weight).unflatten(-1, (-1, 64)).transpose(1, 2)
    return F.scaled_dot_product_attention(q, q, q).transpose(1, 2)


def attention(backend: str, *operands: Tensor, **options: Any) -> Tensor:
    with sdpa_kernel(getattr(SDPBackend, backend)):
        return F.scaled_dot_product_attention(*operands, **options)


def lower_right(q: Tensor, k: Tensor) -> Tensor:
    from torch.nn.attention.bias import causal_lower_right

    return F.scaled_dot_product_attention(q, k, k, causal_lower_right(q.shape[2], k.shape[2]))


def layer(kind: str, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    return getattr(nn, kind)(*args, **kwargs, device=x.device, dtype=x.dtype)(x)


def synchronised_batch_norm(x: Tensor, weight: Tensor) -> Tensor:
    """The kernels of SyncBatchNorm, as one of two ranks calls them."""
    mean, deviations = (torch.stack((each, each)) for each in torch.batch_norm_stats(x, 1e-5))
    counts = weight.new_ones(2)
    mean, deviations = torch.batch_norm_gather_stats_with_counts(x, mean, deviations, weight, weight, 0.1, 1e-5, counts)
    y = torch.batch_norm_elemt(x, weight, weight, mean, deviations, 1e-5)
    sums = torch.batch_norm_backward_reduce(y, x, mean, deviations, weight, True, True, True)
    return torch.batch_norm_backward_elemt(y, x, mean, deviations, weight, *sums[:2], counts.int())


def sharded_copies(*parts: Tensor) -> None:
    """FSDP2 packs and unpacks its buffers with these."""
    packed = torch._chunk_cat(parts, 0, 4)
    sizes = [part.numel() // 4 for part in parts]
    torch.split_with_sizes_copy(packed, sizes, 1, out=[part.view(4, -1) for part in parts])
    torch._foreach_copy_(parts, [part.half() for part in parts])


def float8_product(a: Tensor, b: Tensor) -> Tensor:
    scale, narrow = a.new_ones(()), torch.float8_e4m3fn
    return torch._scaled_mm(a.to(narrow), b.to(narrow).t(), scale, scale, out_dtype=torch.bfloat16)


def grouped_product(a: Tensor, b: Tensor) -> Tensor:
    ends = torch.arange(1, len(b) + 1, device=a.device, dtype=torch.int32) * (len(a) // len(b))
    return torch._grouped_mm(a, b, ends)


def fake_quantized(x: Tensor) -> Any:
    scales, zeros = x.new_ones(len(x)), x.new_zeros(len(x), dtype=torch.int32)
    observer = torch.ao.quantization.FusedMovingAvgObsFakeQuantize().to(x.device)
    by_channel = torch.fake_quantize_per_channel_affine(x, scales, zeros, 0, 0, 255)
    return by_channel, torch.fake_quantize_per_tensor_affine(x, 0.1, 0, 0, 255), observer(x)


def distribution(kind: str, *parameters: Tensor) -> Tensor:
    found = getattr(torch.distributions, kind)(*parameters, validate_args=False)
    return found.log_prob(found.rsample() if found.has_rsample else found.sample())


FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{each.__name__: each for each in (optimizer_steps, scaled_step, sparse_steps, attention, lower_right, layer)},
    **{each.__name__: each for each in (synchronised_batch_norm, sharded_copies, float8_product, grouped_product)},
    **{each.__name__: each for each in (fake_quantized, distribution)},
    "aten": lambda name, *args, **kwargs: getattr(aten, name)(*args, **kwargs),
    "product_into": lambda c, a, b: torch.addmm(c, a, b, out_dtype=c.dtype, out=c),
    "sparse_mm": on_graph(torch.sparse.mm),
    "sparse_matmul": on_graph(lambda a, x: a @ x),
    "sparse_transposed_mm": on_graph(lambda a, x: a.t() @ x),
    "sparse_addmm": on_graph(lambda a, x: torch.addmm(x, a, x)),
    "sparse_mv": on_graph(lambda a, x: a @ x[:, 0]),
    "sparse_to_dense": on_graph(lambda a, x: a.to_dense()),
    "sparse_arithmetic": on_graph(lambda a, x: (a * 2 + a).abs().clone()),
    "sparse_product": on_graph(lambda a, x: a * a),
    "sparse_sum": on_graph(lambda a, x: torch.sparse.sum(a, 1).to_dense()),
    "sparse_softmax": on_graph(lambda a, x: torch.sparse.mm(torch.sparse.softmax(a, 1), x)),
    "sparse_squared": on_graph(lambda a, x: torch.sparse.mm(a, a)),
    "sparse_to_coo": on_graph(lambda a, x: a.to_sparse_coo()),
    "sparse_to_csc": on_graph(lambda a, x: a.to_sparse_csc()),
    "sparse_sampled": on_graph(lambda a, x: torch.sparse.sampled_addmm(a, x, x.t()).values()),
    "dense_to_sparse": lambda x, layout: x.to_sparse(layout=getattr(torch, layout)),
    "nested_linear": on_sequences(lambda x, weight: F.gelu(F.linear(x, weight)) + x),
    "nested_norm": on_sequences(lambda x, weight: F.dropout(F.layer_norm(x, weight.shape[:1], weight[0], weight[1]))),
    "nested_padded": on_sequences(lambda x, weight: torch.nested.to_padded_tensor(x, 0.0)),
    "nested_attention": on_sequences(nested_attention),
}
