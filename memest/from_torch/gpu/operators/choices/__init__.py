"""CUDA's path through the composite operators that look at the device. Importing a module registers its choices."""

from memest.from_torch.gpu.operators.choices import attention, formulas, layers, losses, recurrent, transformer  # noqa: F401
