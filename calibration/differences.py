"""Where a traced list of allocations and frees parts from the one that a GPU made."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import NamedTuple

from memest.timeline.events import Event
from memest.units import round_up

_BLOCK = 512  # the allocator rounds every request up to this
_AGREEING = 4  # this many equal requests in a row end a difference
_LONGEST_SKIP = 120


class Request(NamedTuple):
    size: int  # negative for a free
    cause: str = ""
    optional: bool = False


class Difference(NamedTuple):
    after: Request | None  # the last request on which the two agree
    traced: list[Request]
    recorded: list[Request]

    @property
    def size(self) -> int:
        return max(abs(each.size) for each in (*self.traced, *self.recorded))

    @property
    def is_workspace(self) -> bool:
        """Whether it is only the size of a convolution's workspace, which is predicted and not derived."""
        needed = Counter(each.size for each in self.traced if not each.optional)
        recorded = Counter(each.size for each in self.recorded)
        causes = [each.cause for each in (self.after, *self.traced) if each]
        return needed <= recorded and any(cause.startswith("convolution") for cause in causes)


def requests_of(events: Iterable[Event]) -> list[Request]:
    return [
        Request(each.size if allocates else -each.size, each.origin.operator if each.origin else "", each.optional)
        for allocates, each, _, _ in events
    ]


def normalised(requests: Iterable[Request], least: int = 0) -> list[Request]:
    """Drops what the allocator doesn't see: the bytes within a block, and the order of frees that follow each other."""
    kept = (each for each in requests if abs(each.size) > least)
    rounded = (each._replace(size=round_up(abs(each.size), _BLOCK) * (1 if each.size > 0 else -1)) for each in kept)
    runs = [list(run) if allocates else sorted(run) for allocates, run in groupby(rounded, lambda each: each.size > 0)]
    return [each for run in (runs[:-1] if runs and runs[-1][0].size < 0 else runs) for each in run]


def differences(traced: list[Request], recorded: list[Request]) -> Iterator[Difference]:
    """After each difference, the comparison goes on at the nearest place where the two agree again."""
    ours, theirs = [each.size for each in traced], [each.size for each in recorded]
    i = j = 0
    while i < len(ours) or j < len(theirs):
        if ours[i : i + 1] == theirs[j : j + 1]:
            i, j = i + 1, j + 1
            continue
        skips = ((a, total - a) for total in range(1, _LONGEST_SKIP) for a in range(total + 1))
        agreeing = ((a, b) for a, b in skips if ours[i + a : i + a + _AGREEING] == theirs[j + b : j + b + _AGREEING])
        a, b = next(agreeing, (len(ours), len(theirs)))
        yield Difference(traced[i - 1] if i else None, traced[i : i + a], recorded[j : j + b])
        i, j = i + a, j + b


def most_requested(requests: Iterable[Request]) -> int:
    live = most = 0
    for each in requests:
        live += each.size
        most = max(most, live)
    return most


def described(requests: list[Request], most: int = 14) -> str:
    words = (f"{each.size:+}" + (f" {each.cause}" if each.cause and each.size > 0 else "") for each in requests[:most])
    return ", ".join(words) + " ..." * (len(requests) > most) or "nothing"
