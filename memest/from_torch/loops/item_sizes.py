"""How large the tensors are that skipped iterations keep, where steps differ in size.

The real iterations are the smallest and the largest, so their average says nothing of the others. Each skipped item is
interpolated between the real ones, by a measure of its step such as a sequence length or the size of its batch.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from memest.kernels.dtypes import Shape

_Values = NDArray[np.float64]

_REACH = 2  # how far past the measures that ran an item's size is extrapolated, as a multiple of their range
_POWER_TOLERANCE = 0.2  # a power is rounded down, which errs on the high side between real items
_MAX_TRIES = 3  # real iterations may give no sample, as when only a rare one adds an item
_BEND_TOLERANCE = 0.02  # curves that bend this little more than the straightest one fit equally well
_MAX_VALUES = 4096  # that an average is taken over
_MAX_REMEMBERED = 100_000  # of the greatest values of a measure


class Series:
    """The values of a measure in the next iterations. NaN stands where an iteration has none."""

    def __init__(self, values: Sequence[float] | _Values) -> None:
        self.values: _Values = np.asarray(values, float)

    @cached_property
    def descending(self) -> _Values:
        return np.sort(self.values[~np.isnan(self.values)])[::-1]


Upcoming = Mapping[Hashable, Series]


class Part(NamedTuple):
    """One tensor of an item."""

    size: float  # the bytes that it keeps alive, which for a view are more than its own
    shape: Shape | None  # None if it is that of the real item which is copied


class _Sample(NamedTuple):
    measures: Mapping[Hashable, float]
    figures: _Values  # the bytes and the elements of each part
    shapes: Sequence[Sequence[Shape]]  # for each part


class _Curve:
    """The figures of an item, as a function of one measure."""

    def __init__(self, series: Series, points: _Values, varying_axes: int) -> None:
        self._series, self._xs, figures = series, points[:, 0], points[:, 1:]
        self.has_a_slope = len(points) > 1
        self.is_flat = self.has_a_slope and bool((figures[0] == figures[-1]).all())
        # Each axis of a tensor is linear in the measure. An attention map has two such axes, so its square root is.
        self._powers = np.array([min(max(1, _power(self._xs, each)), varying_axes) for each in figures.T])
        self._roots: _Values = figures ** (1 / self._powers)

    @property
    def bend(self) -> float:
        """How far it is from a straight line. A measure that rises with the items only by chance gives a bent curve."""
        return float((abs(self._roots - self._on_the_chord(self._xs)) / self._roots[-1].clip(1)).max())

    def first_out_of_reach(self) -> int | None:
        least, most, values = self._xs[0], self._xs[-1], self._series.values
        reach = _REACH * (most - least)
        found = np.flatnonzero((values < max(least - reach, min(least, least / 2))) | (values > most + reach))
        return int(found[0]) if len(found) else None

    def average(self, items: int) -> _Values:
        """With fewer items than iterations, as in a queue, they are taken to be the largest."""
        xs = self._series.descending[:items]
        xs = xs[:: math.ceil(len(xs) / _MAX_VALUES)]
        between = np.stack([np.interp(xs, self._xs, each) for each in self._roots.T], axis=1)
        is_between = (self._xs[0] <= xs) & (xs <= self._xs[-1])
        roots = np.where(is_between[:, None], between, self._on_the_chord(xs))
        return np.asarray((roots.clip(0) ** self._powers).mean(axis=0))

    def _on_the_chord(self, xs: _Values) -> _Values:
        shares = (xs - self._xs[0]) / (self._xs[-1] - self._xs[0])
        return np.asarray(self._roots[0] + np.outer(shares, self._roots[-1] - self._roots[0]))


class ItemSizes:
    """For one container, or for one line whose tensors are kept out of sight."""

    def __init__(self) -> None:
        self._samples: list[_Sample] = []
        self._skipped: dict[Hashable, _Values] = {}  # the greatest values of each measure
        self._tries = Counter[Hashable]()  # since each measure last had a sample
        self._last_skip: tuple[Upcoming, int, float] | None = None

    def add(
        self, measures: Mapping[Hashable, float], figures: Sequence[float], shapes: Sequence[Sequence[Shape]]
    ) -> None:
        """`figures` has each part's bytes and elements, as averages over the items that a real iteration added."""
        self._samples = [each for each in self._samples if len(each.shapes) == len(shapes)]
        self._samples.append(_Sample(measures, np.array(figures, float), shapes))
        for key in measures:
            self._tries[key] = 0

    @property
    def shortfall(self) -> float:
        """The bytes that the last skip gave too few, by what the real iterations have shown since."""
        if self._last_skip is None:
            return 0
        upcoming, items, size = self._last_skip
        least = min(each[::2].sum() for each in self._averages(upcoming, items) or [self._largest])
        return items * max(0.0, float(least) - size)

    def follows_any(self, upcoming: Upcoming) -> bool:
        return any(each.has_a_slope and not each.is_flat for each in self._curves(upcoming))

    def first_unknown(self, upcoming: Upcoming) -> int | None:
        """The first iteration that is too unlike the real ones for its item to be worked out."""
        self._tries.update(upcoming.keys())
        upcoming = {key: series for key, series in upcoming.items() if self._tries[key] <= _MAX_TRIES}
        found = (each.first_out_of_reach() for each in self._best_curves(upcoming) if not each.is_flat)
        return min((at for at in found if at is not None), default=None)

    def for_a_skip(self, upcoming: Upcoming, items: int) -> list[Part]:
        """The average of so many items. If no measure explains how the real ones differ, it is the largest of them."""
        parts = self._expected(upcoming, items)
        self._last_skip = upcoming, items, bytes_of(parts)
        for key, series in upcoming.items():
            both = Series(np.concatenate([self._skipped.get(key, []), series.descending]))
            self._skipped[key] = both.descending[:_MAX_REMEMBERED]
        return parts

    def of_the_largest(self, items: int) -> float:
        """The bytes of so many items, chosen from all iterations so far. It is 0 if no measure explains them."""
        so_far = {
            key: Series(np.append(skipped, [each.measures[key] for each in self._samples if key in each.measures]))
            for key, skipped in self._skipped.items()
        }
        return items * bytes_of(self._expected(so_far, items)) if self.follows_any(so_far) else 0

    def _expected(self, upcoming: Upcoming, items: int) -> list[Part]:
        figures = np.max(self._averages(upcoming, items) or [self._largest], axis=0).reshape(-1, 2).tolist()
        return [Part(size, _shape_with(elements, seen)) for (size, elements), seen in zip(figures, self._shapes())]

    def _averages(self, upcoming: Upcoming, items: int) -> list[_Values]:
        """Several measures may explain the real items equally well."""
        return [each.average(items) for each in self._best_curves(upcoming) if each.has_a_slope]

    @property
    def _largest(self) -> _Values:
        return np.asarray(np.max([each.figures for each in self._samples], axis=0))

    def _shapes(self) -> list[list[Shape]]:
        return [[*dict.fromkeys(chain(*part))] for part in zip(*(each.shapes for each in self._samples))]

    def _best_curves(self, upcoming: Upcoming) -> list[_Curve]:
        bends = {curve: curve.bend if curve.has_a_slope else math.nan for curve in self._curves(upcoming)}
        least = min((each for each in bends.values() if not math.isnan(each)), default=0)
        return [curve for curve, bend in bends.items() if not bend > least + _BEND_TOLERANCE]

    def _curves(self, upcoming: Upcoming) -> Iterator[_Curve]:
        """For each measure that has one size of item at each of its values, and no smaller item at a greater value."""
        varying_axes = max(1, *(sum(_differing_axes(each)) for each in self._shapes())) if upcoming else 1
        for key, series in upcoming.items():
            samples = [[each.measures[key], *each.figures] for each in self._samples if key in each.measures]
            if not (samples and len(series.descending)):
                continue
            steps = np.diff(points := np.unique(samples, axis=0), axis=0)
            is_in_all = len(series.descending) == len(series.values)
            bounds_the_rest = is_in_all or (self._largest <= points[-1, 1:]).all()
            if bounds_the_rest and (steps[:, 0] > 0).all() and (steps >= 0).all():
                yield _Curve(series, points, varying_axes)


def bytes_of(parts: Sequence[Part]) -> float:
    return sum(each.size for each in parts)


def _power(xs: _Values, ys: _Values) -> int:
    if len(xs) < 2 or min(xs[0], ys[0]) <= 0:
        return 1
    return int(math.log(ys[-1] / ys[0]) / math.log(xs[-1] / xs[0]) + _POWER_TOLERANCE)


def _differing_axes(shapes: Sequence[Shape]) -> list[bool]:
    return [len({*lengths}) > 1 for lengths in zip(*shapes)]


def _shape_with(elements: float, seen: Sequence[Shape]) -> Shape | None:
    """The nearest shape, stretched along the axes in which the shapes differ."""
    if len({*map(len, seen)}) > 1:
        return None
    sizes = {each: math.prod(each) for each in seen}
    shape, differs = min(seen, key=lambda x: abs(sizes[x] - elements) if sizes[x] else math.inf), _differing_axes(seen)
    if not any(differs) or not sizes[shape]:
        return shape
    scale = (elements / sizes[shape]) ** (1 / sum(differs))
    return tuple(max(1, round(length * scale)) if varies else length for length, varies in zip(shape, differs))
