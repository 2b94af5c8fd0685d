"""Notes that transformers' Trainer collects the results of evaluation on the GPU. That has a cure of its own."""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from memest.from_torch.gpu.private import tree_leaves
from memest.from_torch.gpu.record.recorder import Recorder
from memest.from_torch.libraries.transformers.names import TRANSFORMERS
from memest.patching.patches import TracePatches


def note_collected_results(patches: TracePatches, recorder: Recorder) -> None:
    def add(original: Callable[[Any, Any], None], container: Any, tensors: Any) -> None:
        if any(isinstance(each, torch.Tensor) and each.is_cuda for each in tree_leaves(tensors)):
            recorder.collector = "transformers.Trainer"
        original(container, tensors)

    def patch(module: ModuleType) -> None:
        patches.wrap(module.EvalLoopContainer, "add", add)

    TRANSFORMERS.when_imported(patches, "transformers.trainer_pt_utils", patch, needed_by="EvalLoopContainer.add")
