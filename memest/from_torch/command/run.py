"""One run of a script, in the child process, from its first line to its outcome."""

from __future__ import annotations

import os
import sys
import threading
import traceback
from collections.abc import Callable
from dataclasses import replace
from typing import NoReturn

from memest.errors import MemestError
from memest.from_torch.command import programs
from memest.from_torch.command.changes import apply_changes
from memest.from_torch.command.devices import PretendDevice, RealDevice
from memest.from_torch.command.facts import FactFinder
from memest.from_torch.command.failures import ending_of
from memest.from_torch.command.messages import Ending, Order, Outcome
from memest.from_torch.command.watchdog import Watchdog
from memest.from_torch.gpu.device.global_state import seed_generators
from memest.from_torch.libraries.install import follow_trainers
from memest.from_torch.loops.activity import Activity
from memest.from_torch.loops.coverage import summary_of
from memest.from_torch.loops.growth import add_skipped_growth, find_leak
from memest.from_torch.loops.loaders import Loaders
from memest.from_torch.loops.loop import Progress
from memest.from_torch.loops.steps import find_steps
from memest.from_torch.loops.watcher import Watcher
from memest.patching.patches import TracePatches


def set_up_device(order: Order) -> PretendDevice | RealDevice:
    return RealDevice() if order.is_real else PretendDevice(order)


class Run:
    def __init__(
        self,
        order: Order,
        device: PretendDevice | RealDevice,
        tell: Callable[[str], None],
        finish: Callable[[Outcome], NoReturn],
    ) -> None:
        """`tell` takes a line of progress. `finish` sends the outcome and ends the process."""
        self._order, self._device, self._tell, self._finish = order, device, tell, finish
        self._activity = Activity(device)
        self._progress = Progress(self._activity, order.options.steps or 0, order.cut_only_long_loops)
        self._watcher = Watcher(self._progress)
        self._loaders = Loaders(self._watcher, needs_values=order.is_real)
        self._facts = FactFinder(self._activity)
        self._patches = TracePatches()  # never undone, since the process ends with the run
        self._ending = threading.Lock()

    def to_the_end(self) -> NoReturn:
        order, process = self._order, os.getpid()
        try:
            self._prepare()
            programs.start(order.program, self._watcher)
        except MemestError:
            raise
        except BaseException as error:
            if os.getpid() != process:  # the script forked, and this is its child
                os._exit(1)
            was_cut = any(loop.was_cut or loop.skipped for loop in self._progress.loops)
            self._end(ending_of(error, was_cut), error)
        if os.getpid() != process:
            os._exit(0)
        self._end(Ending())

    def _prepare(self) -> None:
        order = self._order
        self._device.start(order)
        seed_generators()  # so that each run of a search sees the same data
        self._activity.install(self._patches)
        self._loaders.install(self._patches)
        follow_trainers(self._patches, self._watcher)
        apply_changes(order.options, self._activity)
        Watchdog(self._progress, order.options.timeout, self._tell, self._end).start()

    def _end(self, ending: Ending, error: BaseException | None = None) -> NoReturn:
        """Ends the process from wherever it is called, because the script might catch any exception."""
        self._ending.acquire()
        try:
            self._finish(self._outcome(ending, error))
        except BaseException:
            traceback.print_exc(file=sys.__stderr__)
            os._exit(1)

    def _outcome(self, ending: Ending, error: BaseException | None) -> Outcome:
        device, loops, actions = self._device, self._progress.loops, self._activity.actions
        steps = find_steps(actions, loops)
        why_stopped = ending.text if ending.how == "stopped" else ""
        outcome = Outcome(
            Ending("stopped") if why_stopped else ending,  # it is no failure, so its sentence is part of the summary
            used_gpu=device.read().allocations > 0,
            ran_a_model=bool(actions),
            steps=len(steps),
            summary=summary_of(steps, loops, self._watcher.surveys, why_stopped),
            facts=replace(self._facts.finish(), trains=any(each.what == "backward" for each in actions)),
        )
        if isinstance(device, RealDevice):
            outcome.reading = device.reading(error)
            return outcome
        device.recorder.steps = steps
        outcome.recording = device.recorder.finish()
        outcome.growing, outcome.warnings = find_leak(outcome.recording.events, loops)
        if any(loop.was_cut_while_decoding and not loop.growth for loop in loops):
            outcome.doubts.append("A decoding loop was cut before its growth was known.")
        add_skipped_growth(outcome.recording, loops)
        return outcome
