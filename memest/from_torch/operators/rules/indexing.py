"""Lookups by index, and their gradients."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from memest.from_torch.kernel import Kernel
from memest.from_torch.operators.layouts import layout_of
from memest.from_torch.operators.rules.registry import copies, meta_results, rule
from memest.kernels.embedding import embedding_backward


@rule("embedding")
def embedding(kernel: Kernel, table: Tensor, indices: Tensor, *_: Any) -> Any:
    with copies(kernel, indices if indices.dim() > 1 else None):
        return meta_results(kernel)


@rule("embedding_dense_backward")
def embedding_gradient(kernel: Kernel, dy: Tensor, indices: Tensor, rows: int, *_: Any) -> Tensor:
    return embedding_backward(kernel, layout_of(dy), layout_of(indices), rows)
