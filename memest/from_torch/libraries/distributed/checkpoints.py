"""Skips the saving of distributed checkpoints, which checks that the other ranks hold the rest of each tensor."""

from __future__ import annotations

import os
from concurrent.futures import Future
from types import ModuleType
from typing import Any

from memest.from_torch.libraries.distributed.names import DISTRIBUTED
from memest.patching.patches import TracePatches


def skip_distributed_checkpoints(patches: TracePatches) -> None:
    """They copy to the CPU and from it into the tensors that they are given, so they take no memory on the GPU."""
    skipped: set[str] = set()

    def save(state_dict: Any, *_: Any, **where: Any) -> None:
        if folder := _folder_of(**where):
            os.makedirs(folder, exist_ok=True)
            skipped.add(folder)

    def save_later(*args: Any, **kwargs: Any) -> Future[None]:
        save(*args, **kwargs)
        done = Future[None]()
        done.set_result(None)
        return done

    def load(original: Any, *args: Any, **kwargs: Any) -> None:
        if _folder_of(**kwargs) not in skipped:
            original(*args, **kwargs)

    def patch(module: ModuleType) -> None:
        patches.answer(module, "save", save)
        patches.answer(module, "async_save", save_later)
        patches.wrap(module, "load", load)

    DISTRIBUTED.when_imported(patches, "torch.distributed.checkpoint", patch)


def _folder_of(checkpoint_id: Any = None, storage_writer: Any = None, storage_reader: Any = None, **_: Any) -> str:
    folder = checkpoint_id or getattr(storage_writer or storage_reader, "path", None)
    return os.path.abspath(folder) if folder and "://" not in str(folder) else ""
