"""Cuts the loops of Hugging Face's Trainer and of Lightning through their callbacks, and follows Accelerate's."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial, wraps
from types import ModuleType
from typing import Any

import torch

from memest.from_torch.loops.loop import Loop
from memest.from_torch.loops.sources import Source, sizes_in
from memest.from_torch.loops.watcher import Watcher
from memest.patching.import_hooks import when_imported

_ENOUGH_PASSES = 3  # of gradient accumulation: the later ones find the same memory as the third


def follow_trainers(stack: ExitStack, watcher: Watcher, user_line: Callable[[], str]) -> None:
    loops = partial(_Loops, watcher, user_line)
    hooks: dict[str, Callable[[ModuleType], None]] = {
        "transformers.trainer": partial(_follow_trainer, loops),
        "transformers.generation.utils": partial(_follow_generate, watcher),
        "accelerate.accelerator": partial(_follow_accelerate, watcher),
        "lightning.pytorch": partial(_follow_lightning, loops),
        "pytorch_lightning": partial(_follow_lightning, loops),
    }
    for name, hook in hooks.items():
        stack.enter_context(when_imported(name, hook))


class _Loops:
    """A library's loop over epochs and its loop over steps, advanced from its callbacks."""

    def __init__(self, watcher: Watcher, user_line: Callable[[], str]) -> None:
        self.watcher, self._place, self._outer = watcher, user_line(), len(watcher.running)

    def enter(self, level: int, length: float | None) -> None:
        self.leave(level)
        known = int(length) if length is not None and 0 < length < math.inf else None
        self.watcher.running.append(loop := Loop(self.watcher.progress, self._place, Source(known)))
        loop.advance()

    def goes_on(self) -> bool:
        """Ends an iteration of the innermost loop."""
        loop = self.watcher.running[-1]
        if loop is None or len(self.watcher.running) == self._outer:
            return True
        return loop.advance() is not None and not (loop.skipped and loop.remaining == -1)

    def leave(self, level: int) -> None:
        while len(self.watcher.running) > self._outer + level:
            if loop := self.watcher.running.pop():
                loop.close_iteration()


def _follow_trainer(make_loops: Callable[[], _Loops], module: ModuleType) -> None:
    class CutsLoops(module.TrainerCallback):  # type: ignore[misc, name-defined]
        def __init__(self) -> None:
            self.loops = make_loops()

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

    train = module.Trainer.train

    @wraps(train)
    def train_briefly(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        trainer.add_callback(callback := CutsLoops())
        trainer.training_step = partial(_unless_repeated, trainer, trainer.training_step, [])
        try:
            return train(trainer, *args, **kwargs)
        finally:
            del trainer.training_step
            trainer.remove_callback(callback)
            callback.loops.leave(0)

    module.Trainer.train = train_briefly


def _unless_repeated(trainer: Any, step: Any, passes: list[int], model: Any, inputs: Any, *args: Any, **kw: Any) -> Any:
    """Leaves out a pass of gradient accumulation whose batch is no larger than one that ran with gradients alive."""
    size, is_last = sum(sizes_in(inputs)), trainer.accelerator.sync_gradients
    if len(passes) >= _ENOUGH_PASSES - 1 and size <= max(passes[1:]) and not is_last:
        return torch.zeros((), device=trainer.args.device)
    passes[:] = [] if is_last else [*passes, size]
    return step(model, inputs, *args, **kw)


def _follow_lightning(make_loops: Callable[[], _Loops], module: ModuleType) -> None:
    class CutsLoops(module.Callback):  # type: ignore[misc, name-defined]
        def __init__(self) -> None:
            self.loops = make_loops()

        def __reduce__(self) -> tuple[type, tuple[()]]:
            return module.Callback, ()

        def on_train_start(self, trainer: Any, *_: Any) -> None:
            epochs = trainer.max_epochs if (trainer.max_epochs or 0) > 0 else None
            if trainer.check_val_every_n_epoch and trainer.check_val_every_n_epoch <= (epochs or math.inf):
                trainer.check_val_every_n_epoch = 1
            self.loops.enter(0, epochs)

        def on_train_epoch_start(self, trainer: Any, *_: Any) -> None:
            trainer.accumulate_grad_batches = min(trainer.accumulate_grad_batches, _ENOUGH_PASSES)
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

    fit = module.Trainer.fit

    @wraps(fit)
    def fit_briefly(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        callback = CutsLoops()
        trainer.callbacks.insert(0, callback)
        try:
            return fit(trainer, *args, **kwargs)
        finally:
            trainer.callbacks = [each for each in trainer.callbacks if each is not callback]
            callback.loops.leave(0)

    module.Trainer.fit = fit_briefly


def _follow_accelerate(watcher: Watcher, module: ModuleType) -> None:
    """Shows the watcher the counter by which Accelerate decides when the optimizer steps."""
    decide = module.Accelerator._do_sync

    def decide_in_view(accelerator: Any) -> None:
        decide(accelerator)
        if accelerator.step:
            passes = accelerator.gradient_state.num_steps
            accelerator.sync_gradients = watcher.compare("accelerate", accelerator.step, passes, "==", 0)

    module.Accelerator._do_sync = decide_in_view


def _follow_generate(watcher: Watcher, module: ModuleType) -> None:
    module.GenerationMixin.generate = watcher.progress.activity.noting("generate", module.GenerationMixin.generate)
