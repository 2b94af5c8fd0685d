"""Reads the mixed precision of a model that Accelerate has prepared."""

from __future__ import annotations

import sys

import torch

from memest.patching.library import Library, Names

ACCELERATE = Library(
    "accelerate", "1.0 to 1.16", Names("accelerate.accelerator", "_original_forward", of_instances=True)
)


def accelerate_precision(module: torch.nn.Module) -> str | None:
    """As "bf16", for a prepared model. It enters autocast inside its call, where an observer doesn't see it."""
    if "_original_forward" not in vars(module):
        return None
    return str(sys.modules["accelerate.state"].AcceleratorState().mixed_precision)
