"""Finds the fullest moment of a job that runs in several processes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from memest.hardware.gpu import Gpu
from memest.options import Options
from memest.planning.job import Job
from memest.planning.margin import margin_for
from memest.planning.verdict import needed
from memest.result import KINDS
from memest.timeline.events import Buffer, Event, Origin, Timeline
from memest.timeline.front_end import FrontEnd, Process, Simulation, Workload
from memest.units import format_size

_OWN_STREAM = 1 << 20  # so that the other processes' memory lies in pools apart


class _Part(NamedTuple):
    process: Process
    job: Job
    alone: int  # its need with the card to itself
    in_company: int


class FullestProcesses:
    """A front end that answers with the process that takes the most, and counts those beside it as well."""

    def __init__(self, front_end: FrontEnd) -> None:
        self._front_end = front_end
        self._found: dict[str, tuple[Workload, Simulation]] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._front_end, name)

    def workload(self, options: Options, gpu: Gpu) -> Workload:
        workload = self._front_end.workload(options, gpu)
        return self._fullest(options, gpu)[0] if workload.has_processes else workload

    def simulate(self, options: Options, gpu: Gpu) -> Simulation:
        if self._front_end.workload(options, gpu).has_processes:
            return self._fullest(options, gpu)[1]
        return self._front_end.simulate(options, gpu)

    def _fullest(self, options: Options, gpu: Gpu) -> tuple[Workload, Simulation]:
        if (key := repr((options, gpu))) not in self._found:
            whole = self._front_end.simulate(options, gpu)
            parts = [self._part(process, options, gpu) for process in whole.processes]
            groups = [[parts[place] for place in group] for group in whole.groups] or [parts]
            group = sorted(max(groups, key=lambda group: (any(map(_leaks, group)), _need(group))), key=_rank)[::-1]
            self._found[key] = group[0].process.workload, _together(group, parts)
        return self._found[key]

    def _part(self, process: Process, options: Options, gpu: Gpu) -> _Part:
        job = Job(_Recorded(self._front_end, process), options, gpu)  # type: ignore[arg-type]
        alone, least = needed(job).total, job.demand.without_workspaces
        # PyTorch gives its cache back when its own process is short of memory, and never for another.
        cached = margin_for(job).added_to(job.usage().reserved, least, 0) + job.context
        return _Part(process, job, alone, max(alone, cached))


class _Recorded:
    """One process as a job of its own, at the batch that it ran with."""

    def __init__(self, front_end: FrontEnd, process: Process) -> None:
        self._process, self.name = process, process.name
        self.capabilities = replace(front_end.capabilities, honours=front_end.capabilities.honours - {"batch"})

    def workload(self, options: Options, gpu: Gpu) -> Workload:
        return self._process.workload

    def simulate(self, options: Options, gpu: Gpu) -> Simulation:
        return self._process.simulation


def _need(group: Sequence[_Part]) -> int:
    return sum(part.in_company for part in group) if len(group) > 1 else group[0].alone


def _leaks(part: _Part) -> bool:
    return bool((leak := part.process.simulation.leak) and leak.is_serious)


def _rank(part: _Part) -> tuple[bool, int]:
    return _leaks(part), part.alone


def _together(group: Sequence[_Part], parts: Sequence[_Part]) -> Simulation:
    """The first one's timeline, which starts with what the others hold at their peaks."""
    main, *others = group
    simulation, timeline = main.process.simulation, main.process.simulation.timeline
    held: list[Event] = [
        (True, Buffer(size, kind, stream=_OWN_STREAM, origin=Origin(part.process.name, "another process")), -1, "setup")
        for part in others
        for kind, size in zip(KINDS, part.job.usage().peak.by_kind)
    ]
    outside = sum(part.job.context + part.job.usage().reserved - part.job.usage().allocated for part in others)
    return replace(
        simulation,
        timeline=Timeline([*held, *timeline.setup], timeline.steps, timeline.kinds),
        rows=simulation.layers,
        context=simulation.context + outside,
        least_need=_need(group),
        asked_about_card=simulation.asked_about_card or bool(others),  # it holds their contexts, which are this card's
        doubts=[*dict.fromkeys(doubt for part in parts for doubt in part.process.simulation.doubts)],
        remarks=[*simulation.remarks, *([] if simulation.stages else [_explained(group, len(parts))])],
    )


def _explained(group: Sequence[_Part], count: int) -> str:
    name = group[0].process.name
    if len(group) == 1:
        return f"{count} processes use a GPU, each with the card to itself. The figures are for the fullest, {name}."
    each = ", ".join(f"{part.process.name} {format_size(part.in_company)}" for part in group)
    return (
        f"{len(group)} processes share the card, each with its own CUDA context and cache, so their needs add up: "
        f"{each}. The layers are those of the first."
    )
