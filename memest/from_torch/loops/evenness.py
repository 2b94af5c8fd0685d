"""Compares the real iterations of a loop, to learn which numbers are sizes and whether anything else changes them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Mapping
from itertools import combinations, pairwise
from typing import NamedTuple

from memest.units import MIB

_STEPS_COMPARED, _STEPS_TO_TELL = 12, 3
_STEPS_BEYOND_CHANCE = 6
_SHARE_THAT_MATTERS = 0.01  # of the peak


def least_that_matters(peak_bytes: int) -> float:
    return max(MIB, _SHARE_THAT_MATTERS * peak_bytes)


class _Step(NamedTuple):
    sizes: Mapping[int, float]  # by number
    allocated: int
    rise: int


class Evenness:
    def __init__(self) -> None:
        self.inert: set[int] = set()  # the numbers that have changed while memory didn't
        self.since_new_peak = 0
        self._outdated: dict[frozenset[Hashable], int] = {}  # how many of each kind's steps
        self._steps = defaultdict[frozenset[Hashable], list[_Step]](list)  # by kind, with those of the loops inside

    def add(self, kinds: frozenset[Hashable], sizes: Mapping[int, float], allocated: int, rise: int) -> None:
        steps = self._steps[kinds]
        self.since_new_peak = (
            0 if all(rise > x.rise or allocated > x.allocated for x in steps) else self.since_new_peak + 1
        )
        steps.append(_Step(sizes, allocated, rise))
        changes = [
            ({number for number, size in a.sizes.items() if b.sizes.get(number, size) != size}, a[1:] == b[1:])
            for each in self._steps.values()
            for a, b in combinations(each[-_STEPS_COMPARED:], 2)
        ]
        self.inert = {number for changed, is_even in changes if is_even for number in changed}
        for changed, is_even in changes:
            if not is_even and changed <= self.inert:  # one of them is a size after all
                self.inert -= changed

    def outdate(self) -> None:
        """A tensor that the steps work on has got longer, which explains why later ones differ from those so far."""
        self._outdated = {kinds: len(steps) for kinds, steps in self._steps.items()}

    @property
    def usual_rise(self) -> int:
        return min((max(each.rise for each in steps) for steps in self._steps.values()), default=0)

    @property
    def are_alike(self) -> bool:
        """Whether several steps of a kind have run, and all those of each kind allocated the same."""
        kinds = self._steps.values()
        return all(map(_allocate_alike, kinds)) and any(len(steps) >= _STEPS_TO_TELL for steps in kinds)

    def rise_of(self, kind: Hashable) -> int:
        """How far a step of this kind raises memory. Epochs mix kinds, so the lowest epoch that has it counts."""
        return min((max(x.rise for x in steps) for kinds, steps in self._steps.items() if kind in kinds), default=0)

    def may_follow(self, number: int) -> bool:
        """False once a few steps of one kind have shown that their memory doesn't go with this number."""
        tried = [steps for steps in self._steps.values() if len({x.sizes.get(number) for x in steps}) >= _STEPS_TO_TELL]
        all_differ = all(len({x.rise for x in steps}) >= len({x.sizes.get(number) for x in steps}) for steps in tried)
        return number not in self.inert and all_differ and all(_follows(steps, number) for steps in tried)

    def has_risen_in_vain(self, number: int) -> bool:
        """Whether it was greater in each of the last steps of a kind, and the very last took no more memory."""
        for steps in self._steps.values():
            last = [each for each in steps[-_STEPS_TO_TELL - 1 :] if number in each.sizes]
            rose = len(last) > _STEPS_TO_TELL and all(a.sizes[number] < b.sizes[number] for a, b in pairwise(last))
            if rose and last[-1].rise <= max(each.rise for each in last[:-1]):
                return True
        return False

    def values_run(self, number: int) -> int:
        return len({each.sizes[number] for kind in self._steps.values() for each in kind if number in each.sizes})

    def rose_alone(self, number: int) -> bool:
        """Whether steps of any kinds have had it at several values, and all raised memory by the same."""
        steps = [each for kind in self._steps.values() for each in kind if number in each.sizes]
        later = sorted(steps, key=lambda each: each.sizes[number])[len(steps) > 2 :]  # the first step may differ
        return len({each.sizes[number] for each in later}) > 1 and len({each.rise for each in later}) == 1

    def unexplained(self, peak_bytes: int, length: int | None) -> list[int]:
        """The sizes of steps of one kind, if they differ and no number accounts for that."""
        of_single_steps = {each.rise for steps in self._steps.values() for each in steps if each.allocated}
        for steps in filter(None, (each[self._outdated.get(kinds, 0) :] for kinds, each in self._steps.items())):
            rises, least = [each.rise for each in steps], least_that_matters(peak_bytes)
            more = [b.allocated - a.allocated for a, b in pairwise(steps) if a.allocated]
            adds_up = bool(more) and min(more) > 0 and (length is None or max(more) * length > least)
            are_alike = _allocate_alike(steps) or all(not x.allocated and x.rise in of_single_steps for x in steps)
            matters = (max(rises) - min(rises) > least and not are_alike) or adds_up
            tolerance = least * (not adds_up)
            explains = (_follows(steps, x, tolerance) or _allocate_more_with(steps, x) for x in steps[0].sizes)
            if matters and not any(explains):
                return [each.rise + each.allocated for each in steps]
        return []


def _allocate_alike(steps: list[_Step]) -> bool:
    """Their peaks may still differ, since each frees what the step before it left. An epoch's bytes are unknown."""
    return len({each.allocated for each in steps}) == 1 and steps[0].allocated > 0


def _allocate_more_with(steps: list[_Step], number: int) -> bool:
    """Compares the total bytes that each step allocates. Unlike its peak, they don't depend on the step before it."""
    ranked = sorted({(each.sizes.get(number, 0), each.allocated) for each in steps})
    is_rising = len(ranked) > 1 and all(a[0] < b[0] and 0 < a[1] < b[1] for a, b in pairwise(ranked))
    return is_rising and len(steps) >= _STEPS_BEYOND_CHANCE


def _follows(steps: list[_Step], number: int, tolerance: float = 0) -> bool:
    """A step's rise also depends a little on what the one before it left, which `tolerance` allows for."""
    if len({each.sizes.get(number) for each in steps}) < 2:
        return False
    ranked = sorted((each.sizes.get(number, 0), each.rise) for each in steps)
    moves = [(b[0] - a[0], b[1] - a[1] if b[0] != a[0] or b[1] - a[1] > tolerance else 0) for a, b in pairwise(ranked)]
    is_function = all(size or not rise for size, rise in moves)
    return is_function and (all(rise >= 0 for _, rise in moves) or all(rise <= 0 for _, rise in moves))
