"""Follows Accelerate's gradient accumulation and mixed precision."""

from __future__ import annotations

import sys
from types import ModuleType
from typing import Any

import torch

from memest.from_torch.loops.watcher import Watcher
from memest.patching.library import Library, Names
from memest.patching.patches import TracePatches

ACCELERATE = Library(
    "accelerate",
    "1.0 to 1.16",
    Names("accelerate.accelerator", "Accelerator._do_sync"),
    Names("accelerate.accelerator", "_original_forward", of_instances=True),
)


def follow_accelerate(patches: TracePatches, watcher: Watcher) -> None:
    """Shows the watcher the counter by which Accelerate decides when the optimizer steps."""

    def decide_in_view(decide: Any, accelerator: Any) -> None:
        decide(accelerator)
        if accelerator.step:
            passes = accelerator.gradient_state.num_steps
            accelerator.sync_gradients = watcher.compare("accelerate", accelerator.step, passes, "==", 0)

    def patch(module: ModuleType) -> None:
        patches.wrap(module.Accelerator, "_do_sync", decide_in_view)

    ACCELERATE.when_imported(patches, "accelerate.accelerator", patch, needed_by="Accelerator.accumulate")


def accelerate_precision(module: torch.nn.Module) -> str | None:
    """As "bf16", for a prepared model. It enters autocast inside its call, where an observer doesn't see it."""
    if "_original_forward" not in vars(module):
        return None
    return str(sys.modules["accelerate.state"].AcceleratorState().mixed_precision)
