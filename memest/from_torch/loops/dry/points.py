"""Notes, for each size that a dry loop gives to tensor work, how much memory the loop keeps at that time."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol


class Visitor(Protocol):
    """Is shown each iteration of a dry loop, and of the loops inside it."""

    per_item: Mapping[Hashable, float]  # the bytes, by container

    def visit(
        self, kind: Hashable, index: int, held: Sequence[float], numbers: Sequence[int], sizes: Sequence[float]
    ) -> None: ...


class Point(NamedTuple):
    size: float
    kept: float  # bytes
    iteration: int


@dataclass
class Points:
    kept_outside: float  # the containers, at first
    per_iteration: float  # what is added to that
    per_item: Mapping[Hashable, float]  # by container
    no_sizes: Collection[int]  # the numbers that have no effect on a step's own memory
    resolution: float  # of points that keep the same to within this, only the one with the greatest size is noted
    _largest: dict[Hashable, dict[float, tuple[float, float, int]]] = field(default_factory=lambda: defaultdict(dict))

    def visit(
        self, kind: Hashable, index: int, held: Sequence[float], numbers: Sequence[int], sizes: Sequence[float]
    ) -> None:
        """`held` has the containers' bytes at the iteration's start and end, since its peak may come at either."""
        outside = self.kept_outside + self.per_iteration * index
        followed = [(x, size) for x, size in zip(numbers, sizes) if x not in self.no_sizes and math.isfinite(size)]
        for moment, in_containers in enumerate(held):
            kept = outside + in_containers
            rounded = kept // self.resolution
            for number, size in followed or [(-1, 0)]:
                largest, point = self._largest[kind, number, moment], (size, kept, index)
                if point > largest.setdefault(rounded, point):
                    largest[rounded] = point

    @property
    def differ_in_kept(self) -> bool:
        return any(len(each) > 1 for each in self._largest.values())

    def pareto_fronts(self) -> dict[Hashable, list[Point]]:
        """For each size in each kind of iteration, the points that no other exceeds in both respects."""
        fronts: dict[Hashable, list[Point]] = {key: [] for key in self._largest}
        for key, largest in self._largest.items():
            for rounded in sorted(largest, reverse=True):
                if not fronts[key] or largest[rounded][0] > fronts[key][-1].size:
                    fronts[key].append(Point(*largest[rounded]))
        return fronts
