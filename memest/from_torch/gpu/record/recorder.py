"""The record of a trace as it runs: events, steps and notes for the user."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

from torch import Tensor, nn

from memest.from_torch.gpu.private import in_backward, storage_key
from memest.from_torch.gpu.record.host_ledger import HostLedger
from memest.from_torch.gpu.record.layers import Layers
from memest.from_torch.gpu.record.ledger import Block, Ledger
from memest.from_torch.gpu.record.readings import Readings
from memest.from_torch.gpu.record.recording import Recording, repeated
from memest.from_torch.gpu.record.rows import Row
from memest.from_torch.gpu.record.searches import Searches
from memest.from_torch.gpu.record.source_lines import Place, SourceLines
from memest.from_torch.gpu.record.traffic import Traffic, Turn
from memest.hardware.gpu import Gpu
from memest.kernels.cublas import configured_workspaces
from memest.notes import Note, Text, Worded, as_string
from memest.options import Options
from memest.timeline.events import Buffer, Event, Origin

_MAX_PLACES = 40
_KIND_BY_PHASE = {"backward": "gradients", "optimizer": "optimizer"}


class Addition(NamedTuple):
    events: list[Event]
    rows: list[Row]
    handles: set[tuple[str, str]]
    notes: tuple[dict[Any, Any], ...]


class Recorder(Ledger):
    def __init__(self, gpu: Gpu, options: Options) -> None:
        super().__init__()
        self.gpu, self.options = gpu, options
        self.steps: list[tuple[int, str]] = []  # the mark at which each starts, and its kind
        # Python kernels by operator name. Their calls are traced, and NotImplemented leaves the call to the operator.
        self.substitutes: dict[str, Callable[..., Any]] = {}
        self.handles: set[tuple[str, str]] = set()  # (library, thread)
        self.cublas_workspace: int | None = None  # as in Recording
        self.lines, self.readings = SourceLines(), Readings()
        self.layers, self.searches = Layers(self), Searches(self)
        self.forced_kind: str | None = None
        self.steps_running = 0  # an optimizer may call another, or its base class
        self.optimizer_state: dict[int, int] = {}  # bytes by optimizer
        self.host_ledger = HostLedger()
        self.offloading_ranks = 0  # the processes on this machine, once the job has asked for offloading
        self.turn = Turn()
        self.stages: set[int] = set()  # of a pipeline: those that this rank holds
        self.traffic: Callable[[], Traffic | None] = lambda: None  # what this rank has exchanged with others
        self.max_guesses: int | None = None  # at one place, before it counts as an endless loop
        self.optional_workspaces: dict[Hashable, Buffer] = {}
        self.kv_cache = self.repeats = 0
        self.room_for_gaps = 0  # as in Simulation
        self.remarks: dict[Text, None] = {}  # likewise
        self.selections = 0  # how often known values have decided the size of a result
        self.collector = ""  # as in Simulation
        self.asked_about_card = self.is_closed = self.has_compiled_code = False
        self.compiler_failure = ""  # the cause of the last
        self.recompiled_at = -1  # the mark at which code was last compiled again
        self.doubts_if_cut: dict[Hashable, str] = {}  # they hold only if a loop was cut short
        self._assumptions: dict[Text, None] = {}
        self._warnings: dict[Text, None] = {}
        self._doubts: dict[Text, None] = {}
        self._guesses: dict[str, Counter[Place]] = {}
        self._kept: dict[str, Buffer] = {}

    def mark(self) -> int:
        return len(self.events)

    def begin_step(self, kind: str) -> None:
        self.steps.append((self.mark(), kind))

    def is_steady(self) -> bool:
        """Whether the running step has left memory as the step before it did, so more of them would add nothing."""
        if len(self.steps) < 2:
            return False
        (first, _), (second, _) = self.steps[-2:]
        return repeated(self.events[first:second], self.events[second:]) is not None

    def name_modules(self, root: nn.Module, prefix: str = "") -> None:
        self.layers.name_modules(root, prefix)

    def block_of(self, tensor: Tensor) -> Block | None:
        try:
            return self.blocks.get(storage_key(tensor))
        except (NotImplementedError, RuntimeError):  # sparse and nested tensors have no single storage
            return None

    def relabel(self, tensor: Tensor, kind: str) -> None:
        if block := self.block_of(tensor):
            block.buffer.kind = kind

    def kind(self) -> str:
        """What a tensor that is made now is for. Weights and optimizer state are relabelled when they are known."""
        if self.forced_kind:
            return self.forced_kind
        return "activations" if self.layers.calls else _KIND_BY_PHASE.get(self.phase, "activations")

    def keep(self, name: str, size: int) -> None:
        """Allocates memory that has no tensor, at the first use of the name, for the rest of the run."""
        if name not in self._kept:
            origin = Origin(self.lines.user_line(), "cuBLAS workspace" if name.startswith("cublas") else name)
            self.allocate(buffer := Buffer(size, "workspace", stream=self.stream, origin=origin))
            self._kept[name] = buffer

    def free_cublas_workspaces(self) -> None:
        for name in [each for each in self._kept if each.startswith("cublas")]:
            self.free(self._kept.pop(name))

    @contextmanager
    def labelled(self, kind: str) -> Iterator[None]:
        before, self.forced_kind = self.forced_kind, kind
        try:
            yield
        finally:
            self.forced_kind = before

    def assume(self, text: Text) -> None:
        self._assumptions[text] = None

    def warn(self, text: Text) -> None:
        """A note's facts may include a `Place`."""
        self._warnings[text] = None

    def doubt(self, text: Text) -> None:
        """Says what was not seen, at which `Place`, and what to do. Any doubt makes the verdict "Not sure"."""
        self._doubts[text] = None

    def guess(self, text: str) -> None:
        """Notes that the running line needs something that a trace can't know. The places are listed after `text`."""
        place = self.lines.place()
        times = self._guesses.setdefault(text, Counter())
        times[place] += 1
        if self.max_guesses and times[place] > self.max_guesses:
            at = place.shown(self.lines.shown_names())
            raise RuntimeError(f"a loop at {at} waits for a value that depends on the weights, and may never end")

    def lines_that_guessed(self, text: str) -> list[str]:
        """The user's lines, with their whole paths, at which `guess` was given this text."""
        return [place.user for place in self._guesses.get(text, ())]

    def use_library(self, name: str) -> None:
        if name == "cublas" and ("cublas", "main") not in self.handles:
            self.cublas_workspace = configured_workspaces()[0]
        self.handles.add((name, "backward" if in_backward() else "main"))

    def close(self) -> None:
        super().close()
        self.is_closed = True
        self.lines.outermost = None

    def on_free(self, block: Block) -> None:
        if self.phase == "backward" and in_backward():
            self.layers.freed_in_backward(block)

    @property
    def _notes(self) -> tuple[dict[Any, Any], ...]:
        return self._assumptions, self._warnings, self._doubts, self.lines.found

    def checkpoint(self) -> tuple[int, int]:
        return len(self.events), len(self.layers.rows)

    def since(self, checkpoint: tuple[int, int]) -> Addition:
        """What a fork of the process has recorded."""
        return Addition(self.events[checkpoint[0] :], self.layers.rows[checkpoint[1] :], self.handles, self._notes)

    def adopt(self, addition: Addition, undoing: list[Event] | None) -> None:
        """Takes over a fork's notes. With the events that undo its memory, it takes over its timeline too."""
        self.handles |= addition.handles
        for own, added in zip(self._notes, addition.notes):
            own.update(added)
        if undoing is not None:
            self.events += [*addition.events, *undoing]
            self.layers.rows += addition.rows

    def finish(self) -> Recording:
        self.allocator_setup.report(self.live_bytes, self.warn, self.doubt)
        names = self.lines.shown_names()
        _shorten_origins(self.events, names)
        guesses = [_followed_by(text, _listed(list(places), names)) for text, places in self._guesses.items()]
        return Recording(
            list(self.events),
            sorted(self.steps, key=lambda step: step[0]),
            list(self.layers.rows),
            set(self.handles),
            [_with_places(each, names) for each in (*self._assumptions, *guesses)],
            [_with_places(each, names) for each in self._warnings],
            [_with_places(each, names) for each in self._doubts],
            sum(self.optimizer_state.values()),
            self.kv_cache,
            dict(self.outside_allocator),
            self.asked_about_card,
            self.repeats,
            source_lines={shown: self.lines.code_of(line) for line, shown in names.items()},
            collector=self.collector,
            cublas_workspace=self.cublas_workspace,
            allocator_settings=self.allocator_setup.for_the_run(),
            refusals=self.refusals,
            host=self.host_ledger.for_the_report(self.offloading_ranks) if self.offloading_ranks else None,
            traffic=self.traffic(),
            room_for_gaps=self.room_for_gaps,
            remarks=tuple(map(as_string, self.remarks)),
        )


def _shorten_origins(events: list[Event], names: Mapping[str, str]) -> None:
    shortened = cache(lambda origin: origin._replace(source=names.get(origin.source, origin.source)))
    for allocates, buffer, _, _ in events:
        if allocates and buffer.origin:
            buffer.origin = shortened(buffer.origin)


def _with_places(text: Text, names: Mapping[str, str]) -> str:
    if isinstance(text, Note):
        text = text.with_facts(each.shown(names) if isinstance(each, Place) else each for each in text.facts)
    return as_string(text)


def _followed_by(guess: str, places: str) -> Text:
    """It still decides what the guess does."""
    text = f"{guess}: {places}."
    return guess.note.with_facts([text]) if isinstance(guess, Worded) else text


def _listed(places: list[Place], names: Mapping[str, str]) -> str:
    places = [place for place in places if any(place)] or places  # backward repeats what forward guessed
    more = len(places) - _MAX_PLACES
    return ", ".join(each.shown(names) for each in places[:_MAX_PLACES]) + (f" and {more} more" if more > 0 else "")
