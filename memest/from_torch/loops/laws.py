"""Laws of growth: what the memory that a line keeps is proportional to, as far as the real iterations show."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import median_low
from typing import NamedTuple

from memest.from_torch.loops.tally import Levels, Maker
from memest.timeline.events import Buffer

Counts = Mapping[Hashable, float]  # how often each mark was passed, and ITERATIONS
ITERATIONS = "iterations"
RISES_FOR_A_CONTAINER, RISES_FOR_A_BRANCH, RISES_FOR_AN_AVERAGE = 2, 3, 8


class Sample(NamedTuple):
    counts: Counts
    items: Mapping[Hashable, int]  # added to each container
    change: Levels


class History(NamedTuple):
    """What one line left in each of the last real iterations, beside what was counted in them."""

    buffers: list[int]
    sizes: list[int]
    counts: list[Counts]
    items: list[Mapping[Hashable, int]]

    @classmethod
    def of(cls, maker: Maker, samples: Sequence[Sample]) -> History:
        buffers, sizes = ([each.change[part].get(maker, 0) for each in samples] for part in (0, 1))
        return cls(buffers, sizes, [each.counts for each in samples], [each.items for each in samples])

    @property
    def size_of_a_buffer(self) -> int:
        kept = [size // count for count, size in zip(self.buffers, self.sizes) if count > 0 and size > 0]
        return median_low(kept[-RISES_FOR_A_BRANCH:] or [0])


@dataclass
class Law:
    rates: dict[Hashable, float]  # by each count that fits the samples; none if a container holds the buffers
    size: int  # of one buffer
    example: Buffer
    most: float = math.inf  # buffers that can wait for the garbage collector
    shape_steps: list[tuple[int, ...]] | None = None  # for tensors that get longer, what a unit adds to each shape

    @property
    def garbage(self) -> Buffer | None:
        return self.example if self.most < math.inf else None


def average(history: History, law: Law) -> Law | None:
    """For what is kept in some iterations and not in others, for no reason that the dry loop has."""
    buffers = history.buffers
    rises = [at for at, count in enumerate(buffers) if count]
    if len(buffers) < RISES_FOR_AN_AVERAGE or min(buffers) < 0 or len(rises) < RISES_FOR_A_BRANCH:
        return None
    if rises[-RISES_FOR_A_CONTAINER] < len(buffers) - RISES_FOR_AN_AVERAGE:  # it has stopped
        return None
    if proportional(buffers, history.counts, RISES_FOR_A_CONTAINER):  # one more rise may show that a branch causes it
        return None
    # From one rise to another, since the iterations at either end are only a part of a period.
    return replace(law, rates={ITERATIONS: sum(buffers[rises[0] : rises[-1]]) / (rises[-1] - rises[0])})


def proportional(
    amounts: Sequence[int], counts: Sequence[Mapping[Hashable, float]], rises: int
) -> dict[Hashable, float]:
    """The counts to which the amounts are proportional. The first rise may also have left a variable behind."""
    first_rise = next((at for at, amount in enumerate(amounts) if amount > 0), 0)
    for start in (0, first_rise + 1):
        if rates := dict(_rates(amounts[start:], counts[start:], rises)):
            return rates
    return {}


def _rates(
    amounts: Sequence[int], counts: Sequence[Mapping[Hashable, float]], rises: int
) -> Iterator[tuple[Hashable, float]]:
    for counter in counts[-1] if counts else ():
        pairs = [(amount, each[counter]) for amount, each in zip(amounts, counts) if counter in each]
        ratios = [amount / count for amount, count in pairs if count > 0 and amount > 0]
        if len(ratios) >= rises and all(abs(x - ratios[-1] * n) <= 1e-6 * (1 + abs(x)) for x, n in pairs):
            yield counter, ratios[-1]
