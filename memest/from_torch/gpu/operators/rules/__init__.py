"""What each CUDA kernel allocates. Importing a module registers its rules."""

from memest.from_torch.gpu.operators.rules import (  # noqa: F401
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
