"""Gives the trace of a deep model at another batch or length, without running all of its layers again.

A copy of the model with a few layers is traced at the old size and at the new one, which shows what becomes of each
buffer. Wherever those two traces don't account for every buffer and row of the deep one, there is no answer, and the
caller traces the whole model.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import replace
from typing import Any, TypeVar

from memest.from_torch.config.layer_pattern import depth_of, layers_of_each_type, with_depth
from memest.from_torch.gpu.record.recording import Recording
from memest.from_torch.gpu.record.rows import Row
from memest.timeline.events import Buffer

Value = TypeVar("Value")

_MIN_LAYERS = 3  # the first, one in the middle and the last
_MIN_SAVING = 3  # times fewer layers
_LATER_LAYER = re.compile(r"(?<=\.)[1-9]\d*(?=\.|$)")
_SIZED = ("outputs", "activation", "saved", "output_gradient", "workspace")


def with_few_layers(config: Any) -> Any:
    """A config that keeps a layer of each type, or None if that saves too little."""
    kept = max(_MIN_LAYERS, layers_of_each_type(config))
    return with_depth(config, kept) if kept * _MIN_SAVING <= (depth_of(config) or 0) else None


def rescaled(deep: Recording, old: Recording, new: Recording) -> Recording | None:
    """`old` and `new` are traces of the shallow model, and `old` is at the size of `deep`."""
    if _without_sizes(old) != _without_sizes(new):
        return None
    buffers = _unambiguous((key, (x.size, x.origin)) for (key, _), (_, x) in zip(_keyed(old), _keyed(new)))
    rows = _unambiguous((_row_key(before), _sizes(after)) for before, after in zip(old.rows, new.rows))
    changed: dict[Buffer, Buffer] = {}
    try:
        for key, buffer in _keyed(deep):
            if buffer.kind == "weights" and key not in buffers:  # the loader reserves those of all layers at once
                continue
            size, origin = buffers[key]
            if (size, origin) != (buffer.size, buffer.origin):
                changed[buffer] = Buffer(size, buffer.kind, buffer.optional, buffer.stream, origin)
        resized = [replace(row, **dict(zip(_SIZED, rows[_row_key(row)]))) for row in deep.rows]
    except KeyError:
        return None
    events = [(allocates, changed.get(buffer, buffer), row, phase) for allocates, buffer, row, phase in deep.events]
    return replace(deep, events=events, rows=resized)


def _without_sizes(recording: Recording) -> object:
    """All of a recording but its sizes. Each event is told by the position at which its buffer was made."""
    made: dict[Buffer, int] = {}
    events = [
        (allocates, made.setdefault(buffer, len(made)), buffer.origin and buffer.origin.operator, buffer.optional, row)
        for allocates, buffer, row, _ in recording.events
    ]
    notes = recording.assumptions, recording.warnings, recording.doubts, recording.handles
    return events, [row.name for row in recording.rows], recording.steps, recording.repeats, notes


def _keyed(recording: Recording) -> Iterator[tuple[Hashable, Buffer]]:
    """Each allocation, with a key that is the same in every layer that does the same thing."""
    names = [_LATER_LAYER.sub("*", row.name) for row in recording.rows]
    seen: Counter[Hashable] = Counter()
    for allocates, buffer, row, phase in recording.events:
        if allocates:
            seen[place := (row, phase, buffer.size, buffer.origin)] += 1
            yield (*place[1:], row >= 0 and (names[row], seen[place])), buffer


def _row_key(row: Row) -> Hashable:
    return _LATER_LAYER.sub("*", row.name), _sizes(row)


def _sizes(row: Row) -> tuple[Any, ...]:
    return tuple(getattr(row, name) for name in _SIZED)


def _unambiguous(pairs: Iterable[tuple[Hashable, Value]]) -> dict[Hashable, Value]:
    """Leaves out a key that has two different values."""
    found: dict[Hashable, Value] = {}
    ambiguous = {key for key, value in pairs if found.setdefault(key, value) != value}
    return {key: value for key, value in found.items() if key not in ambiguous}
