"""Cuts the loops of Lightning's Trainer through a callback."""

from __future__ import annotations

import math
from functools import partial
from types import ModuleType
from typing import Any

from memest.from_torch.loops.library_loops import MAX_MICRO_BATCHES, LibraryLoops
from memest.from_torch.loops.watcher import Watcher
from memest.patching.library import Library
from memest.patching.patches import TracePatches


def follow_lightning(patches: TracePatches, watcher: Watcher) -> None:
    """It is published under two names."""
    for module in ("lightning.pytorch", "pytorch_lightning"):
        library = Library(module.partition(".")[0], "1.9 to 2.6")
        library.when_imported(patches, module, partial(_follow_trainer, library, patches, watcher))


def _follow_trainer(library: Library, patches: TracePatches, watcher: Watcher, module: ModuleType) -> None:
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
                with library.adapting():  # the flag is read too, so that a release without it is noticed
                    trainer.fit_loop.epoch_loop.batch_progress.is_last_batch |= True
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
