"""Branches that were forced before they had what they work on, so the loop has to come to them by itself."""

from __future__ import annotations

from dataclasses import dataclass, field

from memest.from_torch.gpu.record.source_lines import shown_line
from memest.from_torch.loops.doubts import episodes_differ
from memest.from_torch.loops.evenness import least_that_matters
from memest.from_torch.loops.growth import SMALL_GROWTH
from memest.from_torch.loops.observed import Observed, Side
from memest.from_torch.loops.syntax import line_of
from memest.notes import Text

_TIMES_COMPARED = 4  # the first may differ for the optimizer's state, so it is left out


@dataclass
class _Branch:
    side: Side
    doubt: Text  # for as long as it isn't reached
    loop: str  # the site of the loop that it is in
    forced_at: int  # a tick
    seen_at: int  # the last tick at which it had been taken when that loop's last iteration ended
    counts_from: int = 1  # the first tick at which taking it settles the doubt
    # These are for a branch that failed in its fork, which then couldn't tell whether it keeps more each time.
    has_failed: bool = False
    level: int = 0  # the bytes that were alive when that loop's last iteration ended
    is_settled: bool = False
    # How far the peak was above what stayed alive, in the last iteration without the branch and in each with it.
    usual_surplus: int = 0
    surpluses: list[int] = field(default_factory=list)


class Awaited:
    def __init__(self, observed: Observed) -> None:
        self.taken_in: str | None = None  # the loop whose iteration has just ended, if that took a failed branch
        self._observed, self._branches, self._least = observed, list[_Branch](), 0.0

    def add_unfilled(self, side: Side, doubt: Text, loop: str) -> None:
        """For a branch that works on all that was gathered before it."""
        self._branches.append(_Branch(side, doubt, loop, self._observed.tick, self._observed.last_taken(side)))

    def add_failed(self, side: Side, doubt: Text, loop: str, live_bytes: int) -> None:
        """For a branch that looks up what is there only when it is truly taken, such as an episode's score."""
        tick = self._observed.tick
        self._branches.append(_Branch(side, doubt, loop, tick, self._observed.last_taken(side), tick, True, live_bytes))

    def end_iteration(self, loop: str, live_bytes: int, peak_bytes: int) -> None:
        """A failed branch is awaited until an iteration that takes it keeps no more than the one before."""
        self.taken_in, self._least = None, max(self._least, least_that_matters(peak_bytes))
        for each in (each for each in self._branches if each.loop == loop):
            if (taken_at := self._observed.last_taken(each.side)) == each.seen_at:
                each.usual_surplus = peak_bytes - live_bytes
            else:
                each.surpluses.append(peak_bytes - live_bytes)
            if taken_at > each.seen_at and each.has_failed:
                self.taken_in = loop
                each.is_settled |= live_bytes <= each.level + SMALL_GROWTH
                each.counts_from = each.counts_from if each.is_settled else taken_at + 1
            each.level, each.seen_at = live_bytes, taken_at

    def is_any_open(self, first_tick: int) -> bool:
        """Of those that were forced from this tick on."""
        branches = (each for each in self._branches if each.forced_at >= first_tick)
        return any(not self._was_reached(each) or self._has_more_to_show(each) for each in branches)

    def update_doubts(self, first_tick: int, doubts: dict[str, Text]) -> None:
        for each in (each for each in self._branches if each.forced_at >= first_tick):
            compared = each.surpluses[1:] or [0]
            if not self._was_reached(each):
                doubts[each.side.site] = each.doubt
            elif max(compared) - min(compared) > self._least:
                doubts[each.side.site] = episodes_differ(shown_line(line_of(each.side.site)))
            elif doubts.get(each.side.site) == each.doubt:  # a loop has come to it since
                del doubts[each.side.site]

    def _has_more_to_show(self, branch: _Branch) -> bool:
        """One that takes much memory may take more the next time, as it does after a longer episode."""
        is_large = max(branch.surpluses, default=0) > branch.usual_surplus + self._least
        return is_large and len(branch.surpluses) < _TIMES_COMPARED

    def _was_reached(self, branch: _Branch) -> bool:
        return self._observed.last_taken(branch.side) >= branch.counts_from
