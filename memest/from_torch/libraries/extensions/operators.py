"""The operators that stand for the extensions' CUDA kernels, and what they allocate.

Being operators, they read their inputs and overwrite their outputs for all that follows a trace.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from memest.from_torch.gpu.dispatching.fallbacks import KNOWN_NAMESPACES
from memest.from_torch.gpu.operators.kernel import Kernel
from memest.from_torch.gpu.operators.rules.attention import describe_by_length
from memest.from_torch.gpu.operators.rules.registry import meta_results, rule
from memest.kernels.attention import flash_forward_scratch
from memest.kernels.fused_attention import run_attention_backward
from memest.kernels.memory import briefly
from memest.notes import deciding
from memest.units import round_up

KNOWN_NAMESPACES.add("extensions")

FLASH_TILE, FLASH_MOST_HEAD_SIZE, FLASH_LEAST_CAPABILITY = 128, 256, (8, 0)
HALF = (torch.float16, torch.bfloat16)

FROM_SOURCE = {
    "flash_attn": "The kernels of flash_attn are not run. They are counted as its source allocates, in release 2.8.",
    "xformers": "The attention of xformers is not run. It is counted as FlashAttention 2 or the CUTLASS kernel.",
    "apex": "The kernels of apex are not run. They are counted as its source allocates.",
    "deepspeed": "DeepSpeed's compiled operators are not built or run. They are counted as their source allocates.",
}

_LIBRARY = torch.library.Library("extensions", "DEF")  # type: ignore[no-untyped-call]


def _define(schema: str, results: Any) -> Any:
    name = _LIBRARY.define(schema)  # type: ignore[no-untyped-call]
    _LIBRARY.impl(name, results, "Meta")  # type: ignore[no-untyped-call]
    return getattr(torch.ops.extensions, name)


def _flash_results(package: str, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    """The output, each row's log of the sum of exponentials, the probabilities if asked for, and the random state."""
    starts, queries, keys, *_, keeps_probabilities = rest
    batch, heads = len(q) if starts is None else len(starts) - 1, q.shape[-2]
    rows = (batch, heads, queries) if starts is None else (heads, len(q))
    scores = batch, heads, round_up(queries, FLASH_TILE), round_up(keys, FLASH_TILE)
    output, log_sums = torch.empty_like(q), q.new_empty(rows, dtype=torch.float32)
    return output, log_sums, q.new_empty(scores if keeps_probabilities else 0), q.new_empty(2, dtype=torch.int64)


flash_attention = _define(
    "flash_attention(str package, Tensor q, Tensor k, Tensor v, Tensor? starts, SymInt queries, SymInt keys, "
    "float dropout, bool is_biased, int splits, bool keeps_probabilities) -> (Tensor, Tensor, Tensor, Tensor)",
    _flash_results,
)
flash_attention_backward = _define(
    "flash_attention_backward(Tensor q, Tensor k, Tensor v, Tensor? starts, Tensor[] others, Tensor(a!)[] gradients, "
    "bool deterministic) -> ()",
    lambda *_: None,
)
# Any kernel whose Python wrapper has made its results. `scratch` has the sizes of what it takes while it runs.
native_kernel = _define(
    "native_kernel(str package, Tensor[] reads, Tensor(a!)[] writes, SymInt[] scratch) -> ()", lambda *_: None
)


@rule("extensions::flash_attention")
def _forward(kernel: Kernel, package: str, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Any:
    starts, queries, keys, dropout, is_biased, splits, _ = rest
    _check_flash(kernel, q, k, v)
    kernel.assume(deciding(FROM_SOURCE[package], "workspace"))
    results = meta_results(kernel)
    problem = replace(describe_by_length(q, k, v, starts, queries, keys), keys=keys, dropout=dropout, mask=is_biased)
    briefly(kernel, *flash_forward_scratch(problem, kernel.gpu.multiprocessors or 132, splits))
    return results


def _check_flash(kernel: Kernel, q: Tensor, k: Tensor, v: Tensor) -> None:
    """A job that the real kernel would refuse must not be told that it fits."""
    if kernel.gpu.capability < FLASH_LEAST_CAPABILITY:
        raise RuntimeError(f"FlashAttention needs an Ampere GPU or a newer one, and the {kernel.gpu.name} is older.")
    if q.dtype not in HALF or not q.dtype == k.dtype == v.dtype:
        raise RuntimeError(f"FlashAttention takes fp16 or bf16 alone, and got {q.dtype}, {k.dtype} and {v.dtype}.")
    if not q.shape[-1] == k.shape[-1] == v.shape[-1] <= FLASH_MOST_HEAD_SIZE:
        raise RuntimeError(f"FlashAttention takes heads of one size, up to {FLASH_MOST_HEAD_SIZE}.")
    if q.shape[-2] % k.shape[-2]:
        raise RuntimeError("FlashAttention needs the number of key heads to divide the number of query heads.")


@rule("extensions::flash_attention_backward")
def _backward(kernel: Kernel, q: Tensor, k: Tensor, v: Tensor, starts: Tensor | None, *rest: Any) -> None:
    problem = describe_by_length(q, k, v, starts, 0, 0)  # only the totals of joined sequences matter here
    run_attention_backward(kernel, replace(problem, deterministic=rest[-1]), "flash")


@rule("extensions::native_kernel")
def _native(kernel: Kernel, package: str, reads: Any, writes: Any, scratch: Sequence[int]) -> None:
    kernel.assume(deciding(FROM_SOURCE[package], "workspace"))
    briefly(kernel, *scratch)


def require_gpu(package: str, *tensors: Tensor) -> None:
    if not all(each.is_cuda for each in tensors):
        raise RuntimeError(
            f"The kernels of {package} run only on the GPU, and one was given a tensor that is not there."
        )
