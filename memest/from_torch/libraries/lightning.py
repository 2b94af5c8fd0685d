"""Cuts the loops of Lightning's Trainer through a callback."""

from __future__ import annotations

import math
from functools import partial
from types import ModuleType
from typing import Any

from memest.from_torch.loops.library_loops import MAX_MICRO_BATCHES, LibraryLoops
from memest.from_torch.loops.watcher import Watcher
from memest.patching.library import Library, Names
from memest.patching.patches import TracePatches

_RELEASES = "2.2 to 2.6"
LIGHTNING = Library("lightning", _RELEASES, Names("lightning.pytorch", "loops.progress._BatchProgress.is_last_batch"))
PYTORCH_LIGHTNING = Library("pytorch_lightning", _RELEASES, LIGHTNING.names[0]._replace(module="pytorch_lightning"))


def follow_lightning(patches: TracePatches, watcher: Watcher) -> None:
    """It is published under two names."""
    LIGHTNING.when_imported(patches, "lightning.pytorch", partial(_follow_trainer, patches, watcher))
    PYTORCH_LIGHTNING.when_imported(patches, "pytorch_lightning", partial(_follow_trainer, patches, watcher))


def _follow_trainer(patches: TracePatches, watcher: Watcher, module: ModuleType) -> None:
    class CutsLoops(module.Callback):  # type: ignore[misc, name-defined]
        def __init__(self) -> None:
            self.loops = LibraryLoops(watcher)

        def __reduce__(self) -> tuple[type, tuple[()]]:
            return module.Callback, ()

        def on_train_start(self, trainer: Any, *_: Any) -> None:
            epochs = trainer.max_epochs if (trainer.max_epochs or 0) > 0 else None
            if trainer.check_val_every_n_epoch and trainer.check_val_every_n_epoch <= (epochs or math.inf):
                trainer.check_val_every_n_epoch = 1
            self.loops.enter(0, epochs)

        def on_train_epoch_start(self, trainer: Any, *_: Any) -> None:
            trainer.accumulate_grad_batches = min(trainer.accumulate_grad_batches, MAX_MICRO_BATCHES)
            self.validates_after = trainer.val_check_batch
            self.loops.enter(1, trainer.num_training_batches)

        def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
            if not self.loops.goes_on():
                trainer.fit_loop.epoch_loop.batch_progress.is_last_batch = True
                trainer.val_check_batch = 1

        def on_train_epoch_end(self, trainer: Any, *_: Any) -> None:
            trainer.val_check_batch = self.validates_after
            self.loops.leave(1)
            if not self.loops.goes_on():
                trainer.fit_loop.max_epochs = trainer.current_epoch + 1

    def fit_briefly(fit: Any, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
        callback = CutsLoops()
        trainer.callbacks.insert(0, callback)
        try:
            return fit(trainer, *args, **kwargs)
        finally:
            trainer.callbacks = [each for each in trainer.callbacks if each is not callback]
            callback.loops.leave(0)

    patches.wrap(module.Trainer, "fit", fit_briefly)
