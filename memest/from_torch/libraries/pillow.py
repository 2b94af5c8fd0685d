"""Saves a run's pictures without compressing them. Stand-in values are noise, which takes PNG seconds."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from memest.from_torch.gpu.record.recorder import Recorder
from memest.patching.library import Library
from memest.patching.patches import TracePatches

PILLOW = Library("pillow", "12")


def save_without_compressing(patches: TracePatches, recorder: Recorder) -> None:
    def save(original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        # A data set that is prepared before the first step could fill the disk.
        original(*args, **({"compress_level": 0} if recorder.layers.rows else {}) | kwargs)

    PILLOW.when_imported(patches, "PIL.Image", lambda module: patches.wrap(module.Image, "save", save))
