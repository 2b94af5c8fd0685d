"""Skips TensorBoard's drawing of a model that is on the CPU. It runs the model three times, which can take minutes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from memest.from_torch.gpu.torch_names import TORCH
from memest.patching.patches import TracePatches


def skip_graphs_on_the_cpu(patches: TracePatches) -> None:
    TORCH.when_imported(
        patches, "torch.utils.tensorboard.writer", lambda x: patches.wrap(x.SummaryWriter, "add_graph", _add_graph)
    )


def _add_graph(add_graph: Callable[..., None], writer: Any, /, model: Any, *args: Any, **kwargs: Any) -> None:
    weights = list(model.parameters()) if isinstance(model, torch.nn.Module) else []
    if not weights or any(weight.is_cuda for weight in weights):
        add_graph(writer, model, *args, **kwargs)
