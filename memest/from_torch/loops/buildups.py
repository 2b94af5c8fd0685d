"""Memory that builds up until some branch frees it, as a graph does between two calls of `backward`.

It is greatest at the end of the longest stretch without that branch, so that stretch is followed.
"""

from __future__ import annotations

from memest.from_torch.loops.dry.program import Stretch
from memest.from_torch.loops.growth import SMALL_GROWTH, Growth

_SETTLING = 2  # iterations at the start of a stretch that may keep nothing yet


class Buildups:
    def __init__(self, growth: Growth) -> None:
        self._growth = growth
        self._marks_if_fell = self._marks_if_rose = 0
        self._start = self._longest = 0  # of the stretch that is running, and the length of the longest that has run
        self._followed: range | None = None
        self._is_refuted = False

    @property
    def freeing_marks(self) -> int:
        return 0 if self._is_refuted or not self._marks_if_rose else self._marks_if_fell & ~self._marks_if_rose

    @property
    def explains_sizes(self) -> bool:
        """A few steps that rise and fall may just be batches of different sizes."""
        return bool(self.freeing_marks) and (self._followed is not None or self._longest > 2 * _SETTLING)

    def note(self, index: int, marks: int) -> None:
        """For the real iteration that has just ended. `index` is that of the next."""
        change, followed = self._growth.net_change, self._followed
        if change > SMALL_GROWTH:
            self._marks_if_rose |= marks
            return
        if change < -SMALL_GROWTH:
            self._marks_if_fell |= marks
            self._longest = max(self._longest, index - self._start)
        if followed and followed.start + _SETTLING < index < followed.stop:  # so it fell by chance
            self._is_refuted, self._followed = True, None
        self._start = index

    def limited(self, index: int, count: int | None, longest: Stretch) -> int | None:
        """How many of these iterations may be skipped. `longest` is counted from `index`."""
        if self._followed and index >= self._followed.stop:
            self._longest, self._followed = max(self._longest, len(self._followed)), None
        if self._followed is None and self.freeing_marks and longest.length > self._longest + _SETTLING:
            self._followed = range(index + longest.end - longest.length, index + longest.end)
        if self._followed is None:
            return count
        if index <= self._followed.start:
            until = self._followed.start - index
            if count is None or until <= count:
                self._growth.start_again()  # it is seen to grow only above the most that it has been
        else:
            until = self._followed.stop - 1 - index if self._growth.laws else 0
        return until if count is None else min(count, until)
