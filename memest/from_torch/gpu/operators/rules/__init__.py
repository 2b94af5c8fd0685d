"""What each CUDA kernel allocates. Importing a module registers its rules."""

from memest.from_torch.gpu.operators.rules import (  # noqa: F401
    attention,
    convolution,
    distances,
    elementwise,
    fourier,
    indexing,
    linalg,
    norms,
    products,
    recurrent,
    reductions,
    scatter,
    sorting,
    windows,
)
