"""Memory that grows from step to step: finds the line that keeps it, and adds what the skipped steps would keep."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

from memest.from_torch.gpu.record.recording import Recording
from memest.from_torch.gpu.record.source_lines import shown_line
from memest.from_torch.loops.coverage import MORE_STEPS
from memest.from_torch.loops.growing import Growing
from memest.from_torch.loops.history import Growth
from memest.from_torch.loops.loop import Loop
from memest.notes import Note, as_string
from memest.result import Leak
from memest.timeline.events import Buffer, Event, Origin
from memest.units import MIB, format_size

_MAX_COPIES = 3000


def find_leak(events: Sequence[Event], loops: Sequence[Loop]) -> tuple[Growing | None, list[str]]:
    """The worst leak, and a sentence for each loop whose memory grows for a plain reason, as results are collected."""
    leaks, notes = [], {}
    for loop in loops:
        if loop.was_cut_while_decoding:
            notes[loop.place] = _about_decoding(loop)
        if not (growth := loop.growth) or not loop.is_step_loop:
            continue
        kept = _kept(events, growth) or _alive_from(events, growth.latest.start, growth.latest.end, growth.latest.end)
        source = _largest_source(kept) or shown_line(loop.place)
        trains, released = "backward" in growth.latest.calls, _release(events, kept, growth.latest.end)
        if released is not None and not loop.history.updates and (trains or events[released][3] == "backward"):
            continue  # steps that are unrolled, and then trained through
        if loop.is_decoding:
            continue  # a key/value cache
        if trains or loop.has_gradients_on or (loop.source.length is None and loop.was_cut):
            per_step = max(1, growth.per_iteration // loop.growth_steps)
            first_step, last_step = _span(loop, loops, released)
            leak = Leak(per_step, source, loop.step_of_growth - first_step)
            leaks.append((loop.is_outer, Growing(leak, _peak_bytes(events, growth.latest.end), last_step)))
        elif growth.per_iteration >= MIB:
            notes[loop.place] = (
                f"The loop at {shown_line(loop.place)} keeps {format_size(growth.per_iteration)} from each step, "
                f"made at {source}. The peak counts this for all of its steps; "
                "moving those tensors to the CPU would avoid it."
            )
    worst = min(leaks, key=lambda each: (each[0], -each[1].leak.per_step // MIB), default=(False, None))
    return worst[1], list(notes.values())


def add_skipped_growth(recording: Recording, loops: Sequence[Loop]) -> None:
    """Allocates what the skipped steps would keep before the last step that ran, which then has the true peak."""
    events, added = recording.events, defaultdict[int, list[Event]](list)
    for loop in loops:
        for growth, size in loop.extrapolations:
            start, end = growth.latest.start, growth.latest.end
            if size < MIB or start >= end:
                continue
            kept = _kept(events, growth)
            source = _largest_source(kept or _alive_from(events, start, end, end)) or shown_line(loop.place)
            buffers = _more_of(kept, size, Origin(source, "the steps that were skipped"))
            added[start] += [(True, buffer, -1, events[start][3]) for buffer in buffers]
            if not kept:  # one tensor is replaced by a longer one, as by torch.cat, so for a moment both are alive
                copy = replace(buffers[0], size=size * _largest_share(events, growth) // growth.per_iteration)
                added[end] += [(allocates, copy, -1, events[end - 1][3]) for allocates in (True, False)]
            if (released := _release(events, kept, end) if kept else loop.end) is not None:
                added[released] += [(False, buffer, -1, events[released - 1][3]) for buffer in buffers]
    for position in sorted(added, reverse=True):
        events[position:position] = added[position]
        count = len(added[position])
        recording.steps = [(start + count * (position < start), kind) for start, kind in recording.steps]
        for row in recording.rows:
            row.position += count * (position <= row.position)


def _about_decoding(loop: Loop) -> str:
    counted = "What they would keep is extrapolated" if loop.growth else "The later ones would need more memory"
    template = (
        "Each step of the loop at {} is larger than the last, and memest ran only {:,} of them. {}; {} runs more."
    )
    return as_string(Note(template, shown_line(loop.place), len(loop.history.iterations), counted, MORE_STEPS))


def _more_of(kept: Sequence[Buffer], size: int, origin: Origin) -> list[Buffer]:
    """Buffers of `size` bytes in all. Copies of the large kept ones waste as much of the allocator's segments."""
    large = [buffer for buffer in kept if buffer.size >= MIB]
    steps = size // max(1, sum(buffer.size for buffer in kept))
    copies = (
        [replace(buffer) for _ in range(min(steps, _MAX_COPIES // len(large))) for buffer in large] if large else []
    )
    rest = size - sum(buffer.size for buffer in copies)
    return [Buffer(rest, "activations", origin=origin), *copies] if rest else copies


def _span(loop: Loop, loops: Sequence[Loop], released: int | None) -> tuple[int, int | None]:
    """The step at which the growth starts, and how many steps it lasts: it goes on through the epochs around it."""
    around = [
        each
        for each in loops
        if each.first_step <= loop.first_step <= loop.last_step <= each.last_step
        and (each is loop or released is None or each.end <= released)
    ]
    first = min(each.first_step for each in around)
    is_endless = any(each.was_cut and each.source.length is None for each in around)
    return first, None if is_endless else max(each.last_step for each in around) - first


def _kept(events: Sequence[Event], growth: Growth) -> list[Buffer]:
    return _alive_from(events, growth.earlier.start, growth.earlier.end, growth.latest.end)


def _alive_from(events: Sequence[Event], start: int, end: int, until: int) -> list[Buffer]:
    """The buffers that are allocated between `start` and `end`, and are alive at `until`."""
    freed = {buffer for allocates, buffer, _, _ in events[start:until] if not allocates}
    return [buffer for allocates, buffer, _, _ in events[start:end] if allocates and buffer not in freed]


def _largest_share(events: Sequence[Event], growth: Growth) -> int:
    """The part of the growth that falls to the largest growing tensor, such as one layer's keys."""
    latest = _alive_from(events, growth.latest.start, growth.latest.end, growth.latest.end)
    earlier = {each.size for each in _alive_from(events, growth.earlier.start, growth.earlier.end, growth.earlier.end)}
    growing = [each.size for each in latest if each.size not in earlier] or [1]
    return growth.per_iteration * max(growing) // sum(growing)


def _largest_source(buffers: Sequence[Buffer]) -> str:
    sizes = Counter[str]()
    for buffer in buffers:
        sizes[buffer.origin.source if buffer.origin else ""] += buffer.size
    return max(sizes, key=sizes.__getitem__, default="")


def _release(events: Sequence[Event], kept: Sequence[Buffer], start: int) -> int | None:
    """Where the largest of the kept buffers is freed."""
    largest = max(kept, key=lambda buffer: buffer.size, default=None)
    return next((at for at in range(start, len(events)) if events[at][1] is largest), None)


def _peak_bytes(events: Sequence[Event], end: int) -> int:
    live = most = 0
    for allocates, buffer, _, _ in events[:end]:
        if not buffer.optional:
            live += buffer.size if allocates else -buffer.size
            most = max(most, live)
    return most
