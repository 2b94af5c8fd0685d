"""Stands in for the steps that were not traced, in a job whose batches differ in shape.

Each new shape cuts up the cached blocks in a new way, so a long run loses more room than its first steps show. The
largest traced step is repeated with its varying tensors scaled, over the range of sizes that the traced steps cover.
"""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from memest.timeline.caching_allocator import SMALL_REQUEST
from memest.timeline.events import EMPTY_CACHE, SAME_AT_EVERY_BATCH, Buffer, Event, Timeline

_FEWEST_SHAPES = 3  # two are only a data set's last, shorter batch
_ALIKE = 0.8  # the share of their operators that two steps of one program have in common
_NOTABLE = 0.05  # the share of a step's bytes that must vary
# The largest of a few even draws lies within three times their average gap of the top, 19 times in 20.
_UNSEEN_GAPS, _MOST_UNSEEN = 3, 0.25


class _Step(NamedTuple):
    position: int  # among the timeline's steps
    sizes: Counter[int]  # of the large tensors that it makes, other than the model's state
    sites: frozenset[object]
    inputs: int  # the bytes of the inputs that are alive when it is fullest

    @property
    def volume(self) -> int:
        return sum(size * count for size, count in self.sizes.items())


@dataclass(frozen=True)
class Variation:
    """A kind of step whose sizes vary."""

    template: int  # the position of the step that is repeated
    fixed: frozenset[int]  # the sizes in it that don't follow the batch's shape
    least: float  # the scale of the smallest traced step, against the template
    top: float  # the largest scale that the run may reach


def variations(timeline: Timeline) -> list[Variation]:
    """One for each kind of step that has varied. Generation is left out: its growth is counted to the end."""
    by_kind: dict[str, list[_Step]] = defaultdict(list)
    for step, kind in zip(_measured(timeline), timeline.kinds):
        if step.sizes and kind != "generation":
            by_kind["training" if kind == "first step" else kind].append(step)
    return [found for steps in by_kind.values() if (found := _variation(steps))]


def with_more_steps(timeline: Timeline, variation: Variation, scales: Iterable[float]) -> Timeline:
    """The new steps follow the template. They hold only the large tensors, and the last is the template again."""
    at, template = variation.template + 1, timeline.steps[variation.template]
    more = list(_repeats(template, _handed_on(timeline, variation.template), variation.fixed, scales))
    kinds = [*timeline.kinds[:at], *[timeline.kinds[at - 1]] * len(more), *timeline.kinds[at:]]
    return Timeline(timeline.setup, [*timeline.steps[:at], *more, *timeline.steps[at:]], kinds)


def _measured(timeline: Timeline) -> Iterator[_Step]:
    live = inputs = 0
    for position, events in enumerate(timeline.parts, -1):
        made, most, inputs_then = [], 0, 0
        for allocates, buffer, _, _ in events:
            change = buffer.size if allocates else -buffer.size
            live, inputs = live + change, inputs + change * (buffer.kind == "inputs")
            if allocates and _is_renewed(buffer) and not buffer.optional:
                made.append(buffer)
                if live > most:
                    most, inputs_then = live, inputs
        if position >= 0:
            sites = frozenset(buffer.origin and buffer.origin[:2] for buffer in made)
            yield _Step(position, Counter(buffer.size for buffer in made), sites, inputs_then)


def _is_renewed(buffer: Buffer) -> bool:
    return buffer.size > SMALL_REQUEST and buffer.kind not in SAME_AT_EVERY_BATCH and not buffer.is_trial


def _variation(steps: Sequence[_Step]) -> Variation | None:
    if len(steps) < _FEWEST_SHAPES:
        return None
    template = max(steps[1:], key=lambda step: step.volume)  # the first is handed nothing by a step before it
    alike = [step for step in steps if len(step.sites & template.sites) >= _ALIKE * len(step.sites)]
    others = [step for step in alike if _volume_outside(template, step.sizes) > _NOTABLE * template.volume]
    if len({max(step.sizes.keys() - template.sizes.keys(), default=0) for step in others} - {0}) < _FEWEST_SHAPES - 1:
        return None
    fixed = frozenset(size for size, count in template.sizes.items() if all(2 * x.sizes[size] > count for x in others))
    varying = _volume_outside(template, fixed)
    scales = [max(1 + (step.volume - template.volume) / varying, 0) for step in alike]
    largest = max(alike, key=lambda step: step.volume)
    # The largest batches are traced. Where a model resizes its inputs, others may take more.
    is_predictable = largest.inputs >= (1 - _NOTABLE) * max(step.inputs for step in alike)
    gap = (1 - min(scales) / max(scales)) / len(scales)
    unseen = 0 if is_predictable else min(_UNSEEN_GAPS * gap, _MOST_UNSEEN)
    return Variation(template.position, fixed, min(scales), max(scales) * (1 + unseen))


def _volume_outside(step: _Step, sizes: Counter[int] | frozenset[int]) -> int:
    return sum(size * count for size, count in step.sizes.items() if size not in sizes)


def _handed_on(timeline: Timeline, position: int) -> dict[Buffer, Buffer]:
    """For each tensor that the step frees from the step before it, the one that it leaves in its place."""
    before, step = timeline.steps[position - 1 : position + 1]
    freed = {buffer for allocates, buffer, _, _ in step if not allocates}
    left: dict[object, deque[Buffer]] = defaultdict(deque)
    for allocates, buffer, _, _ in step:
        if allocates and buffer not in freed and _is_renewed(buffer):
            left[buffer.origin and buffer.origin[:2]].append(buffer)
    received = (x for allocates, x, _, _ in before if allocates and x in freed and _is_renewed(x) and not x.optional)
    return {old: alike.popleft() for old in received if (alike := left[old.origin and old.origin[:2]])}


def _repeats(
    template: list[Event], successors: dict[Buffer, Buffer], fixed: frozenset[int], scales: Iterable[float]
) -> Iterator[list[Event]]:
    made = {buffer for allocates, buffer, _, _ in template if allocates and _is_renewed(buffer)}
    freed = {buffer for allocates, buffer, _, _ in template if not allocates}
    renewed = (made & freed) | set(successors.values())  # what else it keeps is counted once, by the template
    events = [x for x in template if x[1] in renewed or x[1] in successors or x[1].kind == EMPTY_CACHE]
    before = {buffer: buffer for buffer in renewed}
    for scale in (*scales, None):
        now = {x: x if scale is None else _scaled(x, 1 if x.size in fixed else scale) for x in renewed}
        names = now | {old: before[new] for old, new in successors.items()}
        yield [(allocates, names.get(buffer, buffer), row, phase) for allocates, buffer, row, phase in events]
        before = now


def _scaled(buffer: Buffer, scale: float) -> Buffer:
    return Buffer(int(buffer.size * scale), buffer.kind, buffer.optional, buffer.stream, buffer.origin)
