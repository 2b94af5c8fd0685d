"""Runs the dry loop ahead to find the next iteration that has to be real.

That is one of a new kind, one with a size beyond those that ran, or the last.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Mapping
from typing import TYPE_CHECKING

from memest.from_torch.loops.dry.dry_loop import DryLoop
from memest.from_torch.loops.dry.program import Ending, Pass, Range
from memest.from_torch.loops.kinds import KindsRun, Unfinished
from memest.from_torch.loops.unforeseen import force_if_missed
from memest.units import MIB

if TYPE_CHECKING:
    from memest.from_torch.loops.loop import Loop

_MAX_PASSES_TO_TELL = 3


class Ahead:
    def __init__(self, loop: Loop, dry: DryLoop, result: Pass, run: KindsRun, lengths: Mapping[Hashable, int]) -> None:
        """`lengths` are those of the containers that the loop fills."""
        self._loop, self._dry, self._result, self._evenness, self._lengths = loop, dry, result, run.evenness, lengths
        self._run = run
        self._of_lengths = {dry.size_of_length(key) for key in lengths}
        self._is_endless = result.ending is Ending.TOO_LONG and loop.remaining is None

    def next_real(self, keeps_memory: bool) -> int | None:
        """How many iterations come before it. None if the loop has no end, and nothing more to show."""
        result, remaining = self._result, self._loop.remaining
        # This pass takes over from an earlier one that stopped, unless a skip has gone beyond that.
        self._run.unfinished = {x: each for x, each in self._run.unfinished.items() if each.followed < self._loop.index}
        wanted = [*self._with_new_sizes(), *(self._last_heavy_ones() if keeps_memory else ())]
        if result.ending is Ending.MUST_RUN:
            wanted.append(result.iterations)
        elif result.ending is Ending.FINISHED:
            sides, assumed = self._dry.read.sides, self._dry.read.sightings.on_assumed_counts
            if force_if_missed(self._loop, [side for side in sides if side.site in assumed]):
                return 0  # such a count may start again, as that of a scheduler with restarts does
            wanted.append(max(0, result.iterations - 1))
        else:
            self._note_later_sizes()
            if force_if_missed(self._loop, self._dry.read.sides):  # there was no time to reach these branches
                return 0
            wanted += [] if remaining is None else [remaining - 1]
        return min(wanted, default=None)

    def items_added_for_ever(self) -> dict[Hashable, int]:
        """To each container that still filled when the dry loop stopped."""
        after = self._dry.lengths_after(self._result)
        rising = [key for key in after.keys() & self._lengths.keys() if self._rises(self._dry.size_of_length(key))]
        return {key: after[key] - self._lengths[key] for key in rising}

    def _with_new_sizes(self) -> Iterator[int]:
        """A number that only goes on rising needs no iteration of its own, unless it may be a size."""
        for _, last, ranges in self._result.kinds.values():
            for number, found in ranges.items():
                if number in self._evenness.inert and self._has_run_in_any_kind(number, found):
                    continue
                is_length = number in self._of_lengths
                may_be_size = not is_length and number not in self._evenness.inert
                is_searched = (
                    may_be_size and self._dry.read.sightings.searches_by_failing and self._evenness.may_follow(number)
                )
                may_be_emptied = is_length and self._result.ending is Ending.MUST_RUN  # the next step may clear it
                only_grows = is_length or number in self._dry.program.only_growing
                for at in (found.most_at, -1 if only_grows else found.least_at):
                    is_rising = at == last and last > self._result.iterations // 2 and not may_be_emptied
                    if at == 0 and self._evenness.has_risen_in_vain(number):
                        continue
                    if at >= 0 and is_searched:
                        yield 0  # what the script does next depends on the first size that fails
                    elif at >= 0 and (not is_rising or (may_be_size and not self._rises_out_of_sight(number))):
                        yield at

    def _rises_out_of_sight(self, number: int) -> bool:
        """Two real iterations show whether it is a size. More of them, at each stop of the dry loop, settle nothing."""
        is_unfinished = self._result.ending is Ending.TOO_LONG and self._rises(number)
        was_tried = self._evenness.values_run(number) > 1 or self._run.unfinished_passes > _MAX_PASSES_TO_TELL
        if self._is_endless:
            return was_tried or self._dry.draws_at_random or not is_unfinished
        return is_unfinished and was_tried and not self._dry.draws_at_random

    def _has_run_in_any_kind(self, number: int, found: Range) -> bool:
        run = [ranges[number] for ranges in self._run.ranges.values() if number in ranges]
        return any(each.least <= found.least for each in run) and any(each.most >= found.most for each in run)

    def _last_heavy_ones(self) -> Iterator[int]:
        """An evaluation, or a step of the greatest size, peaks highest the last time, on top of all that is kept."""
        kinds, rise_of = self._result.kinds, self._evenness.rise_of
        usual = rise_of(max(kinds, key=lambda kind: kinds[kind].times, default=None))
        ignored = self._of_lengths | self._evenness.inert
        for kind, each in () if self._is_endless else kinds.items():
            yield from [each.last] * (rise_of(kind) > usual + MIB)
            sizes = [found for number, found in each.ranges.items() if number not in ignored]
            yield from (x.last_most_at for x in sizes if x.least < x.most and x.last_most_at >= 0)

    def _note_later_sizes(self) -> None:
        ranges = [pair for each in self._result.kinds.values() for pair in each.ranges.items()]
        numbers = {number for number, found in ranges if found.most > -math.inf} - self._of_lengths
        numbers = {each for each in numbers if each in self._dry.moving_sizes or self._rises(each)}
        numbers -= self._evenness.inert | {each for each in self._dry.program.only_growing if not self._rises(each)}
        if self._is_endless:
            numbers = {number for number in numbers if self._rises(number)}
        if numbers and not self._dry.draws_at_random:  # so many draws have shown what chance gives
            followed = self._loop.index + self._result.iterations
            self._run.unfinished = {x: Unfinished(followed, self._rises(x)) for x in numbers} | self._run.unfinished
            self._run.unfinished_passes += 1

    def _rises(self, number: int) -> bool:
        ranges = [each.ranges[number] for each in self._result.kinds.values() if number in each.ranges]
        highest = max(ranges, key=lambda each: (each.most, -each.most_at), default=Range())
        return highest.most_at > self._result.iterations // 2
