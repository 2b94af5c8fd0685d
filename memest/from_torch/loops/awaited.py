"""Branches that were forced before they had what they work on, so the loop has to come to them by itself."""

from __future__ import annotations

from dataclasses import dataclass

from memest.from_torch.loops.growth import SMALL_GROWTH
from memest.from_torch.loops.observed import Observed, Side
from memest.notes import Text


@dataclass
class _Branch:
    side: Side
    doubt: Text  # for as long as it isn't reached
    forced_at: int  # a tick
    counts_from: int = 1  # the first tick at which taking it settles the doubt
    # These are for a branch that failed in its fork, which then couldn't tell whether it keeps more each time.
    loop: str = ""  # the site of the loop that it is in
    level: int = 0  # the bytes that were alive when that loop's last iteration ended
    seen_at: int = 0  # the last tick at which it had been taken by then
    is_settled: bool = False


class Awaited:
    def __init__(self, observed: Observed) -> None:
        self.taken_in: str | None = None  # the loop whose iteration has just ended, if that took a failed branch
        self._observed, self._branches = observed, list[_Branch]()

    def add_unfilled(self, side: Side, doubt: Text) -> None:
        """For a branch that works on all that was gathered before it."""
        self._branches.append(_Branch(side, doubt, self._observed.tick))

    def add_failed(self, side: Side, doubt: Text, loop: str, live_bytes: int) -> None:
        """For a branch that looks up what is there only when it is truly taken, such as an episode's score."""
        tick = self._observed.tick
        self._branches.append(_Branch(side, doubt, tick, tick, loop, live_bytes, self._observed.last_taken(side)))

    def end_iteration(self, loop: str, live_bytes: int) -> None:
        """A failed branch is awaited until an iteration that takes it keeps no more than the one before."""
        self.taken_in = None
        for each in (each for each in self._branches if each.loop == loop):
            if (taken_at := self._observed.last_taken(each.side)) > each.seen_at:
                self.taken_in = loop
                each.is_settled |= live_bytes <= each.level + SMALL_GROWTH
                each.counts_from = each.counts_from if each.is_settled else taken_at + 1
            each.level, each.seen_at = live_bytes, taken_at

    def is_any_open(self, first_tick: int) -> bool:
        """Of those that were forced from this tick on."""
        return any(each.forced_at >= first_tick and not self._was_reached(each) for each in self._branches)

    def update_doubts(self, first_tick: int, doubts: dict[str, Text]) -> None:
        for each in (each for each in self._branches if each.forced_at >= first_tick):
            if not self._was_reached(each):
                doubts[each.side.site] = each.doubt
            elif doubts.get(each.side.site) == each.doubt:  # a loop has come to it since
                del doubts[each.side.site]

    def _was_reached(self, branch: _Branch) -> bool:
        return self._observed.last_taken(branch.side) >= branch.counts_from
