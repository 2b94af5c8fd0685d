"""Gives the trace of a deep model from the traces of two shallow copies, without running all of its layers.

The second copy has one more group of layers than the first. So its events are those of the first with a stretch
repeated wherever the job goes through the layers: in loading, forward, backward and the optimizer. The deep trace
repeats each of those stretches once for each further group. Wherever the two traces differ in any other way, as when a
bucket's size follows the number of layers, there is no answer, and the caller traces the whole model.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import astuple, fields, replace
from operator import attrgetter
from typing import Any, NamedTuple

from memest.from_torch.gpu.record.recording import Recording
from memest.from_torch.gpu.record.rows import Row
from memest.from_torch.gpu.record.windows import Geometry
from memest.result import HostMemory
from memest.timeline.events import Buffer

_Path = tuple[str, ...]  # its parts around the number of a layer, or all of it

_EVENT, _ROW, _STEP = range(3)
_OF_A_BUFFER = attrgetter(*(each.name for each in fields(Buffer)))
_OF_A_ROW = attrgetter("type", "outputs", "activation", "saved", "output_gradient", "workspace", "ran_backward")
_THE_SAME_AT_ANY_DEPTH = attrgetter(
    "handles", "assumptions", "warnings", "doubts", "outside_allocator", "asked_about_card", "repeats", "kv_cache"
)


class _Item(NamedTuple):
    """An event, or the start of a row or a step."""

    form: int  # stands for all that is the same in each layer that does the same thing
    numbers: tuple[int, ...]  # what changes by a fixed amount from one such layer to the next


class _RowForm(NamedTuple):
    name: int
    key: tuple[int, _Path]
    module: _Path
    fields: tuple[Any, ...]
    geometry: str
    weights: tuple[tuple[int, bool], ...]
    sources: tuple[tuple[int, _Path], ...]
    ranks_of_inputs: frozenset[int]


class _Mismatch(Exception):
    pass


def deepened(shallow: Recording, deeper: Recording, stack: str, groups: int) -> Recording | None:
    """The trace with this many more groups than `deeper`. `stack` is the path of the list of layers."""
    if _THE_SAME_AT_ANY_DEPTH(shallow) != _THE_SAME_AT_ANY_DEPTH(deeper):
        return None
    forms = _Forms(stack)
    try:
        items = _extended([*forms.items_of(shallow)], [*forms.items_of(deeper)], groups)
        recording = forms.recording_of(items, deeper)
    except _Mismatch:
        return None
    (recording.optimizer_state,) = _continued([shallow.optimizer_state], [deeper.optimizer_state], groups)
    if shallow.host and deeper.host:
        recording.host = HostMemory(*_continued(astuple(shallow.host), astuple(deeper.host), groups))
    return recording


class _Forms:
    """Turns recordings into items and back. A buffer is named by its form, and by how many of that form came before."""

    def __init__(self, stack: str) -> None:
        self._in_a_layer = re.compile(rf"(.*\b{re.escape(stack)}\.)(\d+)(.*)")
        self._numbers: dict[Hashable, int] = {}
        self._forms: list[Any] = []
        self._geometries: dict[str, Geometry | None] = {}

    def items_of(self, recording: Recording) -> Iterator[_Item]:
        rows, events = recording.rows, recording.events
        names = [self._number(self._split(row.name)[0]) for row in rows]
        row_ids = {-1: (-1, 0)} | dict(enumerate(_counted(names)))
        first_events = {buffer: (names[row] if row >= 0 else -1, phase) for _, buffer, row, phase in reversed(events)}
        buffers = dict.fromkeys(buffer for _, buffer, _, _ in events)
        # A process numbers its streams as it makes them, so each trace has others.
        streams = {each: number for number, each in enumerate(dict.fromkeys((0, *(x.stream for x in buffers))))}
        alike = (_OF_A_BUFFER(replace(x, stream=streams[x.stream]) if x.stream > 0 else x) for x in buffers)
        kinds = (self._number((each, first_events[buffer])) for each, buffer in zip(alike, buffers))
        buffer_ids = dict(zip(buffers, _counted(kinds)))

        starts: dict[int, list[_Item]] = {}
        for position, step in recording.steps:
            starts.setdefault(position, []).append(_Item(self._number((_STEP, step)), ()))
        roots = {root: number for number, root in enumerate(dict.fromkeys(row.key[0] for row in rows))}
        for index, row in enumerate(rows):
            item = self._item_of_row(row, row_ids[index], buffer_ids, roots)
            starts.setdefault(row.position, []).append(item)
        for position, (allocates, buffer, index, phase) in enumerate(events):
            yield from starts.pop(position, ())
            (kind, count), (name, call) = buffer_ids[buffer], row_ids[index]
            yield _Item(self._number((_EVENT, allocates, kind, name, phase)), (count, call))
        yield from starts.pop(len(events), ())

    def recording_of(self, items: Iterable[_Item], like: Recording) -> Recording:
        """It checks that each buffer is made before it is freed, and that each row has started before it is used."""
        made = replace(like, events=[], steps=[], rows=[])
        events, forms = made.events, self._forms
        buffers: dict[tuple[int, int], Buffer] = {}
        rows, alive = {(-1, 0): -1}, set[Buffer]()
        reads: list[tuple[Row, Any, Sequence[int]]] = []
        try:
            for number, numbers in items:
                if (form := forms[number])[0] == _EVENT:
                    _, allocates, kind, name, phase = form
                    if (buffer := buffers.get(key := (kind, numbers[0]))) is None:
                        buffer = buffers[key] = Buffer(*forms[kind][0])
                    elif allocates and (buffer in alive or not buffer.optional):
                        raise _Mismatch
                    if buffer.size:
                        alive.add(buffer) if allocates else alive.remove(buffer)
                    events.append((allocates, buffer, rows[name, numbers[1]], phase))
                elif form[0] == _ROW:
                    rows[form[1].name, numbers[0]] = len(made.rows)
                    made.rows.append(row := self._row_of(form[1], numbers, len(events)))
                    reads.append((row, form[1].weights, numbers[2:]))
                else:
                    made.steps.append((len(events), form[1]))
            for row, weights, counts in reads:
                row.weights = {buffers[kind, count]: trained for (kind, trained), count in zip(weights, counts)}
        except KeyError as error:
            raise _Mismatch from error
        return made

    def _item_of_row(
        self, row: Row, own: tuple[int, int], buffer_ids: Mapping[Buffer, tuple[int, int]], roots: Mapping[int, int]
    ) -> _Item:
        """Its numbers are its count, its layer, the counts of its weights and the layers of its sources."""
        weights = [(*buffer_ids[x], is_trained) for x, is_trained in row.weights.items() if x in buffer_ids]
        sources = sorted((roots[each[0]], *self._split(each[1])) for each in row.sources if not isinstance(each, int))
        path, layer = self._split(row.name)
        self._geometries[repr(row.geometry)] = row.geometry  # it may hold lists, which can't be part of a key
        form = _RowForm(
            own[0],
            (roots[row.key[0]], path),
            self._split(row.module)[0],
            _OF_A_ROW(row),
            repr(row.geometry),
            tuple((kind, is_trained) for kind, _, is_trained in weights),
            tuple(each[:2] for each in sources),
            frozenset(each for each in row.sources if isinstance(each, int)),
        )
        numbers = own[1], layer, *(count for _, count, _ in weights), *(each[2] for each in sources)
        return _Item(self._number((_ROW, form)), numbers)

    def _row_of(self, form: _RowForm, numbers: Sequence[int], position: int) -> Row:
        """Without its weights, which may be made after it starts."""
        (root, path), layer, (kind, *sizes, ran_backward) = form.key, str(numbers[1]), form.fields
        row = Row((root, layer.join(path)), layer.join(path), kind, layer.join(form.module), position, *sizes)
        row.ran_backward, row.geometry = ran_backward, self._geometries[form.geometry]
        sources = zip(form.sources, numbers[2 + len(form.weights) :])
        row.sources = {*form.ranks_of_inputs, *((root, str(layer).join(path)) for (root, path), layer in sources)}
        return row

    def _number(self, form: Hashable) -> int:
        number = self._numbers.setdefault(form, len(self._forms))
        if number == len(self._forms):
            self._forms.append(form)
        return number

    def _split(self, path: str) -> tuple[_Path, int]:
        """With the number of its layer, or -1."""
        found = self._in_a_layer.fullmatch(path)
        return ((found[1], found[3]), int(found[2])) if found else ((path,), -1)


def _counted(kinds: Iterable[int]) -> Iterator[tuple[int, int]]:
    seen = Counter[int]()
    for kind in kinds:
        yield kind, seen[kind]
        seen[kind] += 1


def _extended(shallow: list[_Item], deeper: list[_Item], groups: int) -> list[_Item]:
    """Each number goes on changing with the depth as it does between the two, and along a stretch as it does there."""
    old_forms, forms = ([item.form for item in items] + [-1] for items in (shallow, deeper))
    result: list[_Item] = []
    old = new = 0
    while True:
        agreeing = _agreement(old_forms, old, forms, new)
        for before, item in zip(shallow[old : old + agreeing], deeper[new : new + agreeing]):
            is_same = before.numbers == item.numbers
            result.append(item if is_same else _Item(item.form, _continued(before.numbers, item.numbers, groups)))
        old, new = old + agreeing, new + agreeing
        if new == len(forms):
            return result
        length = _length_of_repeat(old_forms, old, forms, new)
        earlier, repeat = deeper[new - length : new], deeper[new : new + length]
        steps = [tuple(b - a for a, b in zip(x.numbers, y.numbers)) for x, y in zip(earlier, repeat)]
        stretch = result[-length:]
        for _ in range(groups + 1):
            stretch = [_Item(form, tuple(map(int.__add__, at, step))) for (form, at), step in zip(stretch, steps)]
            result += stretch
        new += length


def _length_of_repeat(old_forms: list[int], old: int, forms: list[int], new: int) -> int:
    """Of the stretch at `new` that repeats the one before it, after which the two traces agree for longest."""
    lengths = [
        length
        for length in range(1, min(len(forms) - new - (len(old_forms) - old), new) + 1)
        if forms[new - length] == forms[new]
        and forms[new + length] == old_forms[old]
        and forms[new - length : new] == forms[new : new + length]
    ]
    if not lengths:
        raise _Mismatch
    return max(lengths, key=lambda length: _agreement(old_forms, old, forms, new + length))


def _agreement(first: list[int], at: int, second: list[int], other: int) -> int:
    most = min(len(first) - at, len(second) - other)
    return next((count for count in range(most) if first[at + count] != second[other + count]), most)


def _continued(first: Sequence[int], second: Sequence[int], times: int) -> tuple[int, ...]:
    return tuple(b + times * (b - a) for a, b in zip(first, second))
