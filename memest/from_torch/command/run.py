"""One run of a script, in the child process, from its first line to its outcome."""

from __future__ import annotations

import gc
import os
import sys
import threading
import traceback
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import NoReturn

from memest.errors import MemestError, OptionError
from memest.from_torch.command import programs
from memest.from_torch.command.changes import apply_changes
from memest.from_torch.command.devices import PretendDevice, RealDevice
from memest.from_torch.command.facts import FactFinder
from memest.from_torch.command.failures import ending_of
from memest.from_torch.command.following.of_a_run import ProcessesOfRun
from memest.from_torch.command.following.reporting import Reporter
from memest.from_torch.command.following.workers import Workers
from memest.from_torch.command.launchers import HandOver, start_first_ranks
from memest.from_torch.command.launches import Launch, Shell
from memest.from_torch.command.loader_batches import LoaderBatches
from memest.from_torch.command.messages import Ending, Order, Outcome
from memest.from_torch.command.orphaned_queues import drop_what_nobody_reads
from memest.from_torch.command.ranks import VISIBLE, gpus_in
from memest.from_torch.command.threads import Threads
from memest.from_torch.command.watchdog import Watchdog
from memest.from_torch.gpu.device.global_state import seed_generators
from memest.from_torch.libraries.distributed.rank_zero import take_turn
from memest.from_torch.libraries.torch_hub import load_without_downloads
from memest.from_torch.libraries.torchdata import iterate_stateful_loaders_plainly
from memest.from_torch.libraries.torchvision.data_sets import stand_in_for_data_sets
from memest.from_torch.libraries.transformers.noting import note_generation
from memest.from_torch.loops.activity import Activity
from memest.from_torch.loops.coverage import summary_of
from memest.from_torch.loops.forcing import Forcing
from memest.from_torch.loops.leaks import find_leak
from memest.from_torch.loops.loaders import Loaders
from memest.from_torch.loops.observed import Observed
from memest.from_torch.loops.progress import Progress, ReadingLimits
from memest.from_torch.loops.steps import find_cut_loops, find_steps
from memest.from_torch.loops.tally import Tally
from memest.from_torch.loops.unwatched import UnwatchedLoops
from memest.from_torch.loops.watcher import Watcher
from memest.notes import Note, Setting
from memest.patching.patches import TracePatches
from memest.running.gpu_workers import note_use_of_gpu
from memest.running.protection import set_variables
from memest.timeline.allocator_settings import AllocatorSettings, settings_in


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
        tally, observed, options = Tally(device.recorder), Observed(), order.options
        forcing = Forcing(device.recorder, self._activity, tally, observed)
        reading = ReadingLimits(options.read_samples, options.read_samples) if options.read_samples else ReadingLimits()
        limits = options.steps or 0, order.cut_only_long_loops, reading
        is_contained = not (options.allow_hosts or options.allow_unguarded)
        learned = order.loops_to_run_whole, order.answers_any_key
        self._progress = Progress(self._activity, tally, forcing, observed, *limits, is_contained, *learned)
        self._forks = forcing.forks
        self._loaders = Loaders(self._progress, order.is_real, order.largest)
        self._processes = ProcessesOfRun(order, self._progress)
        self._workers = Workers(self._processes, self._run_worker if order.follows_workers else None)
        self._loader_batches = LoaderBatches(order.batch_change)
        self._gpus = gpus_in({}, options.devices)
        self._allocator_settings: AllocatorSettings | None = None
        self._modules_to_watch: frozenset[str] = frozenset()
        self._facts = FactFinder(self._activity, self._loaders)
        self._assumptions: set[str] = set()
        self._patches = TracePatches()  # never undone, since the process ends with the run
        self._ending = threading.Lock()

    def to_the_end(self) -> NoReturn:
        process, threads = os.getpid(), Threads(self._patches)
        error: BaseException | None = None
        try:
            self._prepare()
            self._start(self._order.launch)
        except MemestError:
            raise
        except BaseException as raised:
            error = raised
        if self._forks.is_own_fork() and self._forks.end:
            self._forks.end(error)
        ending = self._ending_of(error)
        if os.getpid() != process:  # the script forked, and this is its child
            os._exit(int(ending.how != "finished"))
        if ending.how == "finished":
            threads.join()
            if threads.error:
                ending, error = self._ending_of(threads.error), threads.error
        if ending.how == "finished":
            self._workers.join_all()
            self._processes.wait()
        self._end(self._processes.reason_to_stop() or ending, error)

    def _start(self, launch: Launch) -> None:
        search_path, self._processes.launch = list(sys.path), launch
        self._set_variables(launch.variables)
        if self._device.recorder and not isinstance(launch.program, Shell):
            take_turn(self._device.recorder, self._order.turn)
        try:
            return programs.start(launch.program, Watcher(self._progress))
        except HandOver as launcher:
            launch, sys.path[:] = launcher.launch, search_path
        return self._start(launch)

    def _run_worker(self, job: str, name: str, work: Callable[[], None]) -> None:
        """In a fork. It returns to `multiprocessing`, which has the worker's queues to empty."""
        self._processes.become_worker(job, name)
        reporter = Reporter(self._processes.journal, job, self._processes.launch.name)
        self._finish = reporter.finish
        if self._device.recorder:
            self._device.recorder.before_allocation = None
        Watchdog(self._progress, self._processes, self._order.options.timeout, reporter.tell, self._end).start()
        try:
            work()
        except BaseException as error:
            if (ending := self._ending_of(error)).how != "finished":
                self._end(ending, error)
        self._ending.acquire()
        reporter.store(self._processes.completed(self._outcome(Ending(), None)))

    def _set_variables(self, variables: Mapping[str, str]) -> None:
        if not variables:
            return
        options, own_card = self._order.options, (VISIBLE, self._order.gpu.uuid)  # memest sets that for a real run
        self._gpus = gpus_in(dict(each for each in variables.items() if each != own_card), options.devices)
        if "devices" in options.given and self._gpus.visible > options.devices:
            conflict = "The command gives the job {} GPUs, but {} says that there are fewer. Leave that option out."
            raise OptionError(Note(conflict, self._gpus.visible, Setting("devices", options.devices)))
        set_variables(self._device.given(self._gpus, variables))
        self._allocator_settings = settings_in(os.environ)

    def _ending_of(self, error: BaseException | None) -> Ending:
        return ending_of(error, any(loop.was_cut for loop in self._progress.loops)) if error else Ending()

    def _prepare(self) -> None:
        order = self._order
        self._device.start(order)
        seed_generators()  # so that each run of a search sees the same data
        self._activity.install(self._patches)
        self._activity.on_update.append(self._progress.tally.note_update)
        self._loaders.install(self._patches)
        iterate_stateful_loaders_plainly(self._patches)
        self._loader_batches.install(self._patches)
        stand_in_for_data_sets(self._patches, self._loaders.stand_ins)
        load_without_downloads(self._patches, self._assumptions, self._progress.doubts)
        if self._device.recorder:
            lines = self._device.recorder.lines
            self._activity.on_forward.append(lambda *_: lines.note_call_of_model())
        note_generation(self._patches, self._activity)
        apply_changes(order.options, self._activity)
        self._processes.install()
        self._workers.install(self._patches)
        start_first_ranks(self._patches, self._set_variables)
        watchdog = Watchdog(self._progress, self._processes, order.options.timeout, self._tell, self._end)
        watchdog.start()
        self._notice_forks()
        self._forks.on_fork += watchdog.watch_in_fork, self._loaders.leave_workers
        self._forks.on_fork.append(partial(drop_what_nobody_reads, self._patches))
        unwatched = UnwatchedLoops(self._progress, self._start_again, watchdog.stop_unwatched_loop)
        self._activity.on_forward.append(unwatched.note_forward)

    def _notice_forks(self) -> None:
        """A fork of the script's inherits the pretend GPU, but what it records is lost with it."""

        def note_once(_: object) -> None:
            if not self._forks.is_own_fork():
                note_use_of_gpu()
            recorder.before_allocation = None

        def in_child() -> None:
            recorder.before_allocation = note_once

        if self._device.recorder and hasattr(os, "register_at_fork"):
            recorder = self._device.recorder
            os.register_at_fork(after_in_child=in_child)

    def _start_again(self, modules: frozenset[str]) -> None:
        if new := modules - self._order.watched_modules:
            self._modules_to_watch = new
            self._end(Ending("stopped"))

    def _end(self, ending: Ending, error: BaseException | None = None) -> NoReturn:
        """Ends the process from wherever it is called, because the script might catch any exception."""
        if self._forks.end:
            self._forks.end(TimeoutError("it didn't end"))
        self._ending.acquire()
        gc.disable()  # packing the outcome makes an object for each event, and none of them is garbage
        try:
            self._finish(self._processes.completed(self._outcome(ending, error)))
        except BaseException:
            traceback.print_exc(file=sys.__stderr__)
            os._exit(1)

    def _outcome(self, ending: Ending, error: BaseException | None) -> Outcome:
        device, loops, actions = self._device, self._progress.loops, self._activity.actions
        steps = find_steps(actions, loops)
        outcome = Outcome(
            ending,
            used_gpu=self._processes.has_used_gpu,
            ran_a_model=bool(actions),
            steps=len(steps),
            summary=summary_of(steps, loops, self._progress.remarks.values()),
            assumptions=[*sorted(self._assumptions)],
            missing_data=self._loaders.stand_ins.summary(device.recorder.events if device.recorder else ()),
            doubts=list(self._progress.doubts.values()),
            ran_every_step=not any(loop.was_cut for loop in loops),
            largest=self._loaders.known,
            decisive_loops=frozenset(self._progress.decisive_loops),
            has_skipped_keys=self._progress.has_skipped_keys,
            modules_to_watch=self._modules_to_watch,
            facts=replace(self._facts.finish(), trains=any(each.what == "backward" for each in actions)),
            name=self._processes.launch.name,
            gpus=self._gpus,
            loaders=self._loader_batches.found(),
        )
        if other := self._processes.launch.other_python:
            outcome.assumptions.append(f"The code ran in memest's own Python, with its packages, and not in {other}.")
        if isinstance(device, RealDevice):
            outcome.reading = device.reading(error)
            return outcome
        device.recorder.steps = steps
        outcome.recording = device.recorder.finish()
        outcome.recording.allocator_settings = outcome.recording.allocator_settings or self._allocator_settings
        outcome.asked_about_card, outcome.is_compiled = (
            outcome.recording.asked_about_card,
            device.recorder.has_compiled_code,
        )
        outcome.doubts += () if outcome.ran_every_step else device.recorder.doubts_if_cut.values()
        outcome.recording.cut_loops = list(find_cut_loops(outcome.recording.events, loops))
        outcome.growing, outcome.warnings = find_leak(outcome.recording.events, loops)
        return outcome
