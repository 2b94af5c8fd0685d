"""A model with settled options on a chosen GPU. It caches the timeline and its replays."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from memest.errors import ShapeError
from memest.hardware.caveats import card_warnings, context_assumptions
from memest.hardware.gpu import Gpu, free_memory, total_memory
from memest.hardware.select import choose_gpu
from memest.notes import Text, deciding
from memest.options import Options
from memest.timeline.allocator import Allocator
from memest.timeline.allocator_settings import DEFAULT_SETTINGS, AllocatorSettings, settings_in
from memest.timeline.events import Demand, demand
from memest.timeline.front_end import Capabilities, Cost, FrontEnd, Simulation, Workload
from memest.timeline.replay import Usage, replay
from memest.timeline.torch_allocator import torch_allocator, with_option
from memest.timeline.varying_steps import Variation, variations
from memest.units import format_size


@dataclass(frozen=True)
class Job:
    front_end: FrontEnd
    options: Options
    gpu: Gpu
    assumptions: tuple[Text, ...] = ()
    warnings: tuple[Text, ...] = ()
    # What the replays found, by `key` and batch. Every job that is made from this one shares it.
    replayed: dict[str, dict[int, Any]] = field(default_factory=dict, compare=False)

    @classmethod
    def of(cls, front_end: FrontEnd, options: Options) -> Job:
        gpu, why_this_gpu = choose_gpu(options.gpu)
        options, assumptions, warnings = front_end.settle(options)
        assumptions = (*why_this_gpu, *assumptions, *context_assumptions(gpu, options))
        return cls(front_end, options, gpu, assumptions, (*warnings, *card_warnings(gpu, options)))

    def with_options(self, options: Options) -> Job:
        return self if options == self.options else replace(self, options=options)

    def changed(self, **settings: Any) -> Job:
        return self.with_options(replace(self.options, **settings))

    def at_batch(self, batch: int) -> Job:
        if batch == self.batch:
            return self
        other = self.changed(batch=batch)
        if "guesses" in vars(self):
            vars(other)["guesses"] = self.guesses
        return other

    @property
    def worst_case(self) -> Job:
        """The job whose need counts, where users can take more than this one with the same options."""
        is_worse = self.capabilities.is_pipeline and self.simulation.has_worse_case
        return self.changed(is_worst_case=True) if is_worse else self

    def with_memory(self, memory: int) -> Job:
        """The same run in just this memory, whatever its own cap. It shares this job's timeline and replays."""
        if memory == self.memory:
            return self
        other = self.changed(memory=memory)
        vars(other).update({name: getattr(self, name) for name in ("workload", "simulation", "demand", "_usages")})
        vars(other).update(memory=memory, allocator_settings=replace(self.allocator_settings, limit=None))
        return other

    @cached_property
    def workload(self) -> Workload:
        return self.front_end.workload(self.options, self.gpu)

    @cached_property
    def simulation(self) -> Simulation:
        return self.front_end.simulate(self.options, self.gpu)

    @cached_property
    def demand(self) -> Demand:
        return demand(self.simulation.timeline)

    @cached_property
    def guesses(self) -> frozenset[str]:
        """What an export hides. That is the same at every batch."""
        return self.simulation.guesses

    @property
    def capabilities(self) -> Capabilities:
        return self.front_end.capabilities

    @property
    def batch(self) -> int:
        return self.options.batch or self.workload.batch

    @property
    def trains(self) -> bool:
        return (self.workload.mode if self.capabilities.runs_own_loop else self.options.mode) == "train"

    @property
    def has_expandable_segments(self) -> bool:
        return self.allocator_settings.expandable

    @cached_property
    def allocator_settings(self) -> AllocatorSettings:
        """The code's own, or else the shell's, which the real job would inherit."""
        if self.options.runtime != "torch":
            return DEFAULT_SETTINGS
        settings = self.simulation.allocator_settings or settings_in(os.environ)
        return with_option(settings, self.options).on_card(self.card_total)

    @cached_property
    def variations(self) -> list[Variation]:
        """The kinds of step whose batches differ in shape, where the real run has more steps than the timeline."""
        simulation = self.simulation
        is_longer = self.capabilities.runs_own_loop and not simulation.ran_every_step
        return variations(simulation.timeline) if is_longer else []

    def about_the_allocator(self) -> Iterator[str]:
        settings = self.allocator_settings
        if settings.source:
            yield deciding(f"The allocator's settings are {settings.source}.", "gaps")
        if self.variations and not settings.maps_pages:
            yield deciding(
                "Sizes differ from step to step, so a long run fragments memory more than the traced steps do. The "
                "need allows for that, and expandable segments avoid most of it.",
                "gaps",
            )
        if self.is_capped:
            share = f"{format_size(self.budget)}, {settings.fraction:.0%} of the card"
            capped = f"The memory fraction caps PyTorch at {share}, so only that and the CUDA context count as free."
            yield deciding(capped, size=free_memory(self.gpu, self.options) - self.memory)

    @property
    def is_capped(self) -> bool:
        """Whether PyTorch's memory fraction leaves the job less than is free."""
        return self.memory < free_memory(self.gpu, self.options)

    @property
    def is_large_graph(self) -> bool:
        """Whether it is a file with so many nodes that only the work that was asked for is done."""
        return self.capabilities.cost == Cost.HIGH and not self.capabilities.is_traced

    @property
    def is_compiled(self) -> bool:
        """Then each batch has its own plan of memory and takes long to run, so no other batch stands in for it."""
        return self.capabilities.is_traced and self.simulation.is_compiled

    @property
    def has_batch(self) -> bool:
        """Whether memest can ask for another batch."""
        return "batch" in self.capabilities.honours

    @property
    def failed(self) -> bool:
        """Whether the user's script raised an exception."""
        return bool(self.simulation.coverage and self.simulation.coverage.error)

    @property
    def runs(self) -> bool:
        """Whether the model takes these sizes, and a script ends without an error."""
        try:
            return not self.failed
        except ShapeError:
            return False

    @cached_property
    def memory(self) -> int:
        """What the process can get: what is free, unless PyTorch's memory fraction allows less."""
        free, limit = free_memory(self.gpu, self.options), self.allocator_settings.limit
        return free if limit is None else min(free, limit + self.context)

    @property
    def context(self) -> int:
        return self.simulation.context if self.options.context is None else self.options.context

    @property
    def budget(self) -> int:
        """What the allocator can get."""
        return self.memory - self.context

    @property
    def card_total(self) -> int:
        return total_memory(self.gpu, self.options)

    @cached_property
    def key(self) -> str:
        """Tells apart the jobs whose needs differ at the same batch."""
        options = replace(self.options, batch=None, memory=None, context=None, gpu=None, given=frozenset())
        seen = free_memory(self.gpu, self.options) if self.capabilities.is_traced else None  # code may ask for it
        return repr((options, self.gpu.name, seen))

    def has_grown_from(self, smaller: Job) -> bool:
        """Validation with a batch of its own may hold the most activations until the training batch overtakes it."""
        takes_more = self.workload.input_bytes > smaller.workload.input_bytes
        return takes_more or self.demand.activations > smaller.demand.activations

    def batches_replayed(self) -> set[int]:
        return {batch for batch, found in self.replayed.get(self.key, {}).items() if found}

    def usage(self, cap: int | None = None) -> Usage:
        if cap not in self._usages:
            self._usages[cap] = replay(self.simulation.timeline, self._allocator(cap))
        return self._usages[cap]

    def most_allocated(self) -> int:
        """With memory to spare. It keeps none of the readings that a report needs."""
        return replay(self.simulation.timeline, self._allocator(None), watched=False).allocated

    def usage_as_reported(self, judged: bool) -> Usage:
        """A job that is judged, and runs in its memory, is shown within that memory. Any other has memory to spare.

        Generation is always shown within it, because a growing cache goes on reserving until the card is full.
        """
        return self.usage(self._cap_as_reported(judged))

    def allocator_as_reported(self, judged: bool) -> Allocator:
        """A fresh one, like that of `usage_as_reported`."""
        return self._allocator(self._cap_as_reported(judged))

    def _cap_as_reported(self, judged: bool) -> int | None:
        return self.working_cap if judged or "generation" in self.simulation.timeline.kinds else None

    @cached_property
    def working_cap(self) -> int | None:
        """The allocator's cap under which the job runs in its memory, if there is one.

        That is all of the budget, except in ONNX Runtime. There the user sets it, and a lower limit can work where a
        higher one fails, because it keeps the arena from growing by a region that is too large.
        """
        caps = range(self.budget, self.demand.without_workspaces - 1, -max(self.budget // 64, 1))
        return next(filter(self.runs_within, caps if self.options.runtime == "onnxruntime" else caps[:1]), None)

    def runs_within(self, cap: int) -> bool:
        if self.demand.without_workspaces > cap:
            return False
        if cap == self.budget or cap in self._usages:  # the report reads this replay
            return not self.usage(cap).refused
        return not replay(self.simulation.timeline, self._allocator(cap), watched=False).refused

    def _allocator(self, cap: int | None) -> Allocator:
        if self.options.runtime != "torch":
            return self.front_end.make_allocator(self.options, cap)
        settings = self.allocator_settings
        return torch_allocator(self.options, cap, replace(settings, limit=None) if cap is None else settings)

    @cached_property
    def _usages(self) -> dict[int | None, Usage]:
        return {}
