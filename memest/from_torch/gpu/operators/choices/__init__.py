"""CUDA's path through the composite operators that look at the device. Importing a module registers its choices."""

from __future__ import annotations

from memest.from_torch.gpu.operators.choices import attention, layers, losses, recurrent, transformer
from memest.from_torch.gpu.operators.choices.recurrent import flatten_parameters
from memest.from_torch.gpu.operators.choices.registry import CHOICES, Target
from memest.from_torch.gpu.operators.choices.transformer import padded_encoder

__all__ = [
    "CHOICES",
    "Target",
    "attention",
    "flatten_parameters",
    "layers",
    "losses",
    "padded_encoder",
    "recurrent",
    "transformer",
]
