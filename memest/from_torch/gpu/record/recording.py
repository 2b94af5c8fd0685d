"""What a trace leaves behind. It can be pickled, and reading it needs no torch."""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import NamedTuple

from memest.from_torch.gpu.record.rows import Row, layer_rows
from memest.from_torch.gpu.record.traffic import Traffic
from memest.hardware.context import context_bytes, library_of
from memest.hardware.gpu import Gpu
from memest.result import HostMemory, LayerMemory, Stage
from memest.timeline.allocator_settings import AllocatorSettings
from memest.timeline.events import Buffer, Event, Timeline
from memest.timeline.front_end import Simulation
from memest.timeline.skipped_steps import CutLoop


class Refusals(NamedTuple):
    """What came of raising OutOfMemoryError in code that catches it."""

    adapted: bool  # it went on to do its work in the memory that there is
    searched_upwards: bool = False  # it had tried smaller sizes first, so it looked for the limit itself
    times: int = 0
    caught_at: tuple[str, ...] = ()


@dataclass
class Recording:
    events: list[Event]  # an event's layer is an index into `rows`
    steps: list[tuple[int, str]]  # the position of each step's first event, and its kind
    rows: list[Row]
    handles: set[tuple[str, str]]  # (library, thread)
    assumptions: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    optimizer_state: int = 0
    kv_cache: int = 0
    outside_allocator: dict[str, int] = field(default_factory=dict)  # named bytes that add to the CUDA context
    asked_about_card: bool = False  # then the trace holds for no other card
    repeats: int = 0  # steps after the last that would be the same as it, and so were not run
    source_lines: dict[str, str] = field(default_factory=dict)  # the code of each "train.py:42"
    collector: str = ""  # as in Simulation
    allocator_settings: AllocatorSettings | None = None  # likewise
    cut_loops: Sequence[CutLoop] = ()
    refusals: Refusals | None = None
    cublas_workspace: int | None = None  # that the environment asked for when cuBLAS was first used
    host: HostMemory | None = None
    traffic: Traffic | None = None  # with other ranks, which then have to be run too
    stages: tuple[Stage, ...] = ()  # once they have been run
    room_for_gaps: int = 0  # as in Simulation
    remarks: tuple[str, ...] = ()  # likewise

    def simulation(self, gpu: Gpu) -> Simulation:
        starts = [0, *(start for start, _ in self.steps)]
        rows_begun = defaultdict[int, set[int]](set)
        for index, row in enumerate(self.rows):
            rows_begun[bisect_right(starts, row.position) - 1].add(index)
        bounds = enumerate(pairwise([*starts, len(self.events)]))
        parts = [self._part(self.events[start:end], rows_begun[part]) for part, (start, end) in bounds]
        kinds = [kind for _, kind in self.steps]
        for _ in range(self.repeats):
            parts.append((repeated(parts[-2][0], parts[-1][0]) or [], parts[-1][1]))
            kinds.append(kinds[-1])
        events = [events for events, _ in parts]
        rows = _RowsByStep([rows for _, rows in parts], events)
        context = context_bytes(gpu, (library for library, _ in self._all_handles()), self.cublas_workspace)
        return Simulation(
            Timeline(events[0], events[1:], kinds),
            rows.lazily(len(kinds) - 1),
            context + sum(self.outside_allocator.values()),
            assumptions=list(self.assumptions),
            warnings=list(self.warnings),
            doubts=[*self.doubts, *([self.traffic.doubt] if self.traffic and not self.stages else [])],
            optimizer_state=self.optimizer_state,
            rows_by_step=rows,
            allocator_settings=self.allocator_settings,
            asked_about_card=self.asked_about_card,
            source_lines=self.source_lines,
            collector=self.collector,
            cut_loops=self.cut_loops,
            host=self.host,
            stages=self.stages,
            room_for_gaps=self.room_for_gaps,
            remarks=list(self.remarks),
        )

    def _all_handles(self) -> set[tuple[str, str]]:
        calls = {
            (x.origin.operator, len(x.origin.shape), phase) for made, x, _, phase in self.events if made and x.origin
        }
        ranks = {(operator, phase == "backward"): rank for operator, rank, phase in sorted(calls)}  # the highest
        libraries = ((library_of(operator, rank > 2), is_backward) for (operator, is_backward), rank in ranks.items())
        return self.handles | {(name, "backward" if is_backward else "main") for name, is_backward in libraries if name}

    def _part(self, events: list[Event], rows_begun: set[int]) -> tuple[list[Event], list[Row]]:
        """One step's events and rows. A module that the step calls several times has one set of rows, the largest."""
        used = {row for _, _, row, _ in events if row >= 0} | rows_begun
        merged: dict[object, Row] = {}
        for row in map(self.rows.__getitem__, sorted(used)):
            if row.key not in merged or row.activation > merged[row.key].activation:
                merged[row.key] = row
        places = {key: place for place, key in enumerate(merged)}
        layer = {-1: -1} | {index: places[self.rows[index].key] for index in used}
        return [(allocates, buffer, layer[row], phase) for allocates, buffer, row, phase in events], [*merged.values()]


def repeated(before: list[Event], step: list[Event]) -> list[Event] | None:
    """The step after these two, if the second replaces what it frees from the first with the same. Otherwise None."""
    made = {buffer for allocates, buffer, _, _ in step if allocates}
    freed = {buffer for allocates, buffer, _, _ in step if not allocates and buffer.size}
    carried_over = freed - made
    old = [buffer for allocates, buffer, _, _ in before if allocates and buffer in carried_over]
    new = [buffer for allocates, buffer, _, _ in step if allocates and buffer not in freed]
    if len(old) != len(carried_over) or [(x.size, x.origin) for x in old] != [(x.size, x.origin) for x in new]:
        return None
    renamed = dict(zip(old, new)) | {buffer: replace(buffer) for buffer in new}
    return [(allocates, renamed.get(buffer, buffer), row, phase) for allocates, buffer, row, phase in step]


class _RowsByStep(Mapping[int, Sequence[LayerMemory]]):
    """Builds a step's rows when they are asked for: a search simulates many batches and reports one step of one."""

    def __init__(self, rows: list[list[Row]], events: list[list[Event]]) -> None:
        self._rows, self._events = rows, events

    def __getitem__(self, step: int) -> Sequence[LayerMemory]:
        if step not in self:
            raise KeyError(step)
        # The set-up usually runs no module. If it holds the peak, the first step's rows show where the weights are.
        part = step + 1 if self._rows[step + 1] else next((at for at, rows in enumerate(self._rows) if rows), step + 1)
        return layer_rows(self._rows[part], self._weights_alive(part))

    def __contains__(self, step: object) -> bool:
        return step in range(-1, len(self._rows) - 1)

    def __iter__(self) -> Iterator[int]:
        return iter(range(-1, len(self._rows) - 1))

    def __len__(self) -> int:
        return len(self._rows)

    def lazily(self, step: int) -> _Later:
        return _Later(self, step)

    def _weights_alive(self, part: int) -> set[Buffer]:
        """At the step's last allocation: a function's last step ends by freeing its model."""
        alive: set[Buffer] = set()
        step = self._events[part]
        end = next((at + 1 for at in reversed(range(len(step))) if step[at][0]), 0)
        for events in (*self._events[:part], step[:end]):
            for allocates, buffer, _, _ in events:
                if buffer.kind == "weights":
                    alive.add(buffer) if allocates else alive.discard(buffer)
        return alive


@dataclass(frozen=True)
class _Later:
    rows: _RowsByStep
    step: int

    def __iter__(self) -> Iterator[LayerMemory]:
        return iter(self.rows[self.step])
