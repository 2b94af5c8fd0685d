"""What each PyTorch operator allocates and saves on CUDA. What is saved follows tools/autograd/derivatives.yaml."""

from memest.from_onnx.pytorch.ops import (  # noqa: F401  (importing a module registers its rules)
    activations,
    arithmetic,
    attention,
    cells,
    control,
    convolution,
    einsum,
    fallback,
    indexing,
    normalization,
    pooling,
    products,
    recurrent,
    reductions,
    sequences,
    views,
)
from memest.from_onnx.pytorch.ops.registry import RULES, Call

__all__ = ["RULES", "Call"]
