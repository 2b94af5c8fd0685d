"""The runs of one script, in the parent process: which to make, and what each one learns from those before it."""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial

from memest.errors import ModelError, ShapeError
from memest.from_torch.command.card_runs import believable_run, run_key
from memest.from_torch.command.endings import why_no_gpu
from memest.from_torch.command.following.journal import SILENT_SECONDS
from memest.from_torch.command.messages import Imports, Order, Outcome
from memest.from_torch.command.ranks import VISIBLE
from memest.from_torch.command.stages import with_all_stages
from memest.from_torch.command.subject import Subject
from memest.from_torch.loops.largest import KnownLargest
from memest.hardware.gpu import Gpu
from memest.notes import Text, as_string
from memest.options import Options
from memest.progress import report_progress
from memest.running.gpu_workers import WORKER_USES_GPU
from memest.running.process import ProtectedProcess
from memest.running.secrets import masked, secrets_in_arguments
from memest.timeline.allocator_settings import VARIABLES

_SERVER = "memest.from_torch.command.server"


class FailedEarly(ModelError, ShapeError):
    """The script failed before it used the GPU. In a search, that is a batch or a size which it doesn't take."""


class Runs:
    def __init__(self, subject: Subject, is_searched: bool) -> None:
        self._subject, self._is_searched = subject, is_searched
        self._outcomes: list[tuple[Options, Gpu, Outcome]] = []
        self._failures: dict[str, Text] = {}
        self._process: tuple[object, ProtectedProcess] | None = None
        self.imports = Imports()
        self._cut_only_long_loops = self._answers_any_key = False
        self._watched_modules: frozenset[str] = frozenset()
        self._largest: KnownLargest = {}
        self._decisive_loops: frozenset[str] = frozenset()
        self.secrets: set[str] = set()

    def outcome(self, order: Order) -> Outcome:
        """On the pretend GPU."""
        options, gpu = order.options, order.gpu
        for earlier, on, outcome in self._outcomes:
            asked = outcome.asked_about_card
            if not outcome.is_compiled:
                earlier = replace(earlier, skips_compiling=options.skips_compiling)
            if run_key(earlier, on, asked) == run_key(options, gpu, asked):
                return outcome
        if (key := repr(run_key(options, gpu, True))) in self._failures:
            raise FailedEarly(self._failures[key])
        run = partial(self.run, environment={**os.environ, VISIBLE: ""})
        try:
            outcome = with_all_stages(partial(believable_run, run, is_given_a_batch=options.batch is not None), order)
        except FailedEarly as error:
            self._failures[key] = error.text
            raise
        self._outcomes.append((options, gpu, outcome))
        return outcome

    def ends_well(self, order: Order) -> bool:
        """False if the script itself fails."""
        try:
            ending = self.outcome(order).ending
        except FailedEarly:
            return False
        return ending.how not in ("failed", "exited") or ending.memest_failed

    def name_their_batch(self, batch: int) -> None:
        """The runs so far were made with the script's own batch, which has turned out to be this."""
        self._outcomes = [(replace(options, batch=batch), gpu, found) for options, gpu, found in self._outcomes]

    def run(self, order: Order, environment: Mapping[str, str]) -> Outcome:
        """Runs again if a loop turns up in an unwatched module, or if a cut or compiling may have caused a failure."""
        outcome = self._run_once(order, environment)
        while self._learns_from(outcome):
            outcome = self._run_once(order, environment)
        if doubt := outcome.ending.doubt_if_eager:
            eager = self.run(replace(order, options=replace(order.options, skips_compiling=True)), environment)
            if eager.ending.how == "finished":
                eager.doubts.append(doubt)
                return eager
        may_follow = not (order.follows_workers or order.is_real)  # CUDA doesn't survive a fork
        if may_follow and any(str(each).startswith(WORKER_USES_GPU) for each in outcome.doubts):
            # A worker that feeds a loop which was cut may wait for ever. Then the first run's doubt stands.
            with suppress(ModelError):
                if (followed := self.run(replace(order, follows_workers=True), environment)).ending.how == "finished":
                    return followed
        if not outcome.used_gpu:
            error = FailedEarly if outcome.ending.how in ("failed", "exited") else ModelError
            raise error(self.masked(why_no_gpu(self._subject.name, outcome)))
        return outcome

    def masked(self, text: Text) -> Text:
        return masked(text, self.secrets)

    def close(self) -> None:
        if self._process:
            self._process[1].close()

    def _learns_from(self, outcome: Outcome) -> bool:
        """Returns whether another run may get further."""
        if outcome.modules_to_watch:
            self._watched_modules |= outcome.modules_to_watch
            self.close()  # it may have imported them as they are
        elif outcome.has_skipped_keys and outcome.ending.how == "failed" and not self._answers_any_key:
            self._answers_any_key = True
        elif outcome.ending.may_come_from_a_cut and not self._cut_only_long_loops:
            self._cut_only_long_loops = True
        else:
            return False
        return True

    def _run_once(self, order: Order, environment: Mapping[str, str]) -> Outcome:
        order = replace(
            order,
            cut_only_long_loops=self._cut_only_long_loops,
            answers_any_key=self._answers_any_key,
            largest=self._largest,
            loops_to_run_whole=self._decisive_loops if order.is_real else frozenset(),
            watched_modules=self._watched_modules,
        )
        options = order.options
        device = order.gpu, order.is_real, options.devices, options.torch_version, options.workspace_limit
        if not self._process or self._process[0] != device or not self._process[1].is_alive:
            self.close()
            # Python and the libraries read variables as they start. Those about the GPU are set in each run.
            early = {name: value for name, value in order.launch.variables.items() if name not in (VISIBLE, *VARIABLES)}
            self._process = device, ProtectedProcess(self._subject.name, options, {**environment, **early})
            if not order.is_real:
                self._process[1].call("memest.from_torch.command.collector:make_full_collections_rare")
        process = self._process[1]
        process.secrets |= secrets_in_arguments(self._subject.arguments(options))
        report_progress(f"Starting {self._subject.name}")
        process.call(f"{_SERVER}:prepare", order, Imports() if order.is_real else self.imports)
        outcome: Outcome = process.call_apart(
            f"{_SERVER}:run", order, patience=max(SILENT_SECONDS, options.timeout or 0)
        )
        outcome.assumptions += process.attempts.assumptions
        outcome.warnings += map(as_string, process.attempts.warnings)
        outcome.doubts += process.attempts.doubts
        outcome.cure, outcome.last_output = process.attempts.cure, process.last_output
        self._largest, self._decisive_loops = outcome.largest, self._decisive_loops | outcome.decisive_loops
        self.imports, self.secrets = outcome.imports, self.secrets | process.secrets | outcome.secrets
        if not (self._outcomes or self._is_searched or outcome.refusals or outcome.traffic or process.attempts.doubts):
            self.close()  # a second run is unlikely
        return outcome
