"""The figures that a step's size may follow: the numbers that it gives to tensor work, and the size of its data."""

from __future__ import annotations

import math
from array import array
from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from itertools import islice
from typing import TYPE_CHECKING

from memest.from_torch.loops.dry.dry_loop import DryLoop
from memest.from_torch.loops.dry.program import Pass
from memest.from_torch.loops.item_sizes import Series, Upcoming
from memest.from_torch.loops.kinds import Prediction
from memest.from_torch.loops.preview.previewing import Preview
from memest.from_torch.loops.progress import Batches
from memest.from_torch.loops.sources import Source
from memest.from_torch.loops.streams import Stream

if TYPE_CHECKING:
    from memest.from_torch.loops.loop import Loop

_PREVIEWED = "previewed"


class Measures:
    def __init__(self, loop: Loop, source: Source, preview: Preview) -> None:
        self._loop, self._source, self._preview = loop, source, preview
        self._looked_ahead: dict[Hashable, Sequence[float]] = {}

    def of_the_last(self, prediction: Prediction | None) -> dict[Hashable, float]:
        """Those of the last real iteration. A number that changed within an epoch doesn't measure that epoch."""
        values = defaultdict[Hashable, set[float]](set)
        for kind in prediction.kinds.values() if prediction else ():
            for number, each in kind.ranges.items():
                values[number] |= {*filter(math.isfinite, (each.least, each.most))}
        is_outer = self._loop.record.is_outer
        found = {number: max(each) for number, each in values.items() if len(each) == 1 or (each and not is_outer)}
        if totals := self._preview.totals(self._loop.index - 1, 1):
            found[_PREVIEWED] = totals[0]
        return found | {key: each.last_size for key, each in self._data().items() if each.last_size}

    def look_ahead(self, dry: DryLoop, ahead: Pass, count: int, no_sizes: Collection[int]) -> Upcoming:
        """Those of the next iterations, as far as memest could run any one of them for real."""
        self._looked_ahead, numbers = {}, _Numbers(no_sizes)
        if not count or any(each.varies for each in self._source.streams):  # it may serve another item than that one
            return {}
        if any(number not in no_sizes for kind in ahead.kinds.values() for number in kind.ranges):
            dry.look_ahead(islice(self._source.ahead(), min(count, ahead.iterations)), ahead.work, None, numbers)
        self._looked_ahead = {**numbers.values, _PREVIEWED: self._preview.totals(self._loop.index, count)}
        return {key: Series(each) for key, each in self._looked_ahead.items()}

    def of_a_skip(self, count: int) -> Upcoming:
        sizes = {key: x for key, each in self._data().items() if len(x := each.next_sizes(count)) == count}
        found, self._looked_ahead = self._looked_ahead | sizes, {}
        return {key: Series(each[:count]) for key, each in found.items() if each}

    def _data(self) -> dict[Hashable, Batches | Stream]:
        loaders = {each.identity: each for each, taken in self._loop.fed_by.items() if taken == 1}
        return {**loaders, **{("stream", at): each for at, each in enumerate(self._source.streams)}}


class _Numbers:
    """Notes the greatest value of each number in each iteration of a dry loop."""

    per_item: Mapping[Hashable, float] = {}

    def __init__(self, no_sizes: Collection[int]) -> None:
        self.values = defaultdict[Hashable, "array[float]"](lambda: array("d"))
        self._no_sizes = no_sizes

    def visit(
        self, kind: Hashable, index: int, held: Sequence[float], numbers: Sequence[int], sizes: Sequence[float]
    ) -> None:
        for number, size in zip(numbers, sizes):
            if number not in self._no_sizes and math.isfinite(size):
                values = self.values[number]
                values.extend([math.nan] * (index + 1 - len(values)))
                values[index] = values[index] if values[index] > size else size
