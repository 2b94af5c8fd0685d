"""What each CUDA kernel allocates. Importing a module registers its rules."""

from __future__ import annotations

from memest.from_torch.gpu.operators.rules import (
    attention,
    convolution,
    elementwise,
    indexing,
    libraries,
    norms,
    products,
    recurrent,
    reductions,
    windows,
)
from memest.from_torch.gpu.operators.rules.registry import RULES

__all__ = [
    "RULES",
    "attention",
    "convolution",
    "elementwise",
    "indexing",
    "libraries",
    "norms",
    "products",
    "recurrent",
    "reductions",
    "windows",
]
