"""Cuts the loops of the Trainer through a callback, and notes the calls of `generate`."""

from __future__ import annotations

import math
from functools import partial
from types import ModuleType
from typing import Any

import torch

from memest.from_torch.libraries.transformers.names import TRANSFORMERS
from memest.from_torch.loops.library_loops import MAX_MICRO_BATCHES, LibraryLoops
from memest.from_torch.loops.sources import sizes_in
from memest.from_torch.loops.watcher import Watcher
from memest.patching.patches import TracePatches


def follow_transformers(patches: TracePatches, watcher: Watcher) -> None:
    def note_generation(module: ModuleType) -> None:
        patches.wrap(module.GenerationMixin, "generate", partial(watcher.progress.activity.noted, "generate"))

    TRANSFORMERS.when_imported(patches, "transformers.trainer", partial(_follow_trainer, patches, watcher))
    TRANSFORMERS.when_imported(patches, "transformers.generation.utils", note_generation)


def _follow_trainer(patches: TracePatches, watcher: Watcher, module: ModuleType) -> None:
    class CutsLoops(module.TrainerCallback):  # type: ignore[misc, name-defined]
        def __init__(self) -> None:
            self.loops = LibraryLoops(watcher)

        def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            self.loops.enter(0, state.num_train_epochs)

        def on_epoch_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            epochs = state.num_train_epochs if state.num_train_epochs < state.max_steps else 1  # a stream has none
            self.loops.enter(1, math.ceil(state.max_steps / max(epochs, 1)))

        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            is_cut = not self.loops.goes_on()
            control.should_epoch_stop |= is_cut
            if is_cut and args.eval_strategy == "steps":  # the last step evaluates, if no earlier one does
                control.should_evaluate = True
                control.should_save |= args.load_best_model_at_end

        def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            self.loops.leave(1)
            control.should_training_stop |= not self.loops.goes_on()

    def train_briefly(train: Any, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
        trainer.add_callback(callback := CutsLoops())
        trainer.training_step = partial(_unless_repeated, trainer, trainer.training_step, [])
        try:
            return train(trainer, *args, **kwargs)
        finally:
            del trainer.training_step
            trainer.remove_callback(callback)
            callback.loops.leave(0)

    patches.wrap(module.Trainer, "train", train_briefly)


def _unless_repeated(trainer: Any, step: Any, passes: list[int], model: Any, inputs: Any, *args: Any, **kw: Any) -> Any:
    """Leaves out a pass of gradient accumulation whose batch is no larger than one that ran with gradients alive."""
    size, is_last = sum(sizes_in(inputs)), trainer.accelerator.sync_gradients
    if len(passes) >= MAX_MICRO_BATCHES - 1 and size <= max(passes[1:]) and not is_last:
        return torch.zeros((), device=trainer.args.device)
    passes[:] = [] if is_last else [*passes, size]
    return step(model, inputs, *args, **kw)
