"""Follows the integers that a script compares, such as `step % 500 == 0`, to find the step at which a branch changes.

When steps are skipped, a comparison sees the value that its counter would have had. The script's variable is left as it
is, so it still agrees with the lists that the script has filled.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "in": lambda value, collection: value in collection,
}

_MAX_PERIOD = 1_000_000
_MAX_MILESTONES = 8


class Counter:
    """One comparison in the script's source."""

    def __init__(self, symbol: str, actual: int) -> None:
        self.symbol = symbol
        self.value = actual  # as it would be if no step had been skipped
        self.stride = 0  # the change from one evaluation to the next
        self.outcomes = {True: 0, False: 0}
        self.visits = 0  # how often steps were skipped to reach its other branch
        self.gates_update = False  # the optimizer steps when it takes its rare branch
        self._actual = actual
        self._is_behind = False
        self._period: int | None = None
        self._target: Any = 0

    def evaluate(self, actual: int, period: int | None, target: Any) -> bool:
        """Compares `actual`, or its remainder by `period`, with `target`."""
        change, self._actual = actual - self._actual, actual
        if change * self.stride < 0 or self.symbol == "in":  # it starts again, or its value may be used as a key
            self.value = actual
            self.stride = self.stride or change
        elif self._is_behind:
            self.value += self.stride
        else:
            self.value += change
            self.stride = change
        self._is_behind, self._period, self._target = False, period, target
        outcome = self._outcome_at(self.value)
        self.outcomes[outcome] += 1
        return outcome

    def skip(self, change: int) -> None:
        self.value += change
        self._is_behind = True

    def note_update(self) -> None:
        outcome = self._outcome_at(self.value)
        self.gates_update |= bool(self._period) and self.outcomes[outcome] < self.outcomes[not outcome]

    def distance_to_other_branch(self, wants_update: bool = False) -> int | None:
        """How far the value must go to take a branch that has not run enough, or None if there is no such branch."""
        # A periodic branch runs twice, because it may create state, such as an optimizer's, the first time.
        enough = _MAX_MILESTONES if self.symbol == "in" else 2 if self._period else 1
        wanted = self.symbol == "in" or self.outcomes[True] < self.outcomes[False]
        has_run_enough = self.outcomes[wanted] >= enough or self.visits > enough
        if not self.stride or (has_run_enough and not (wants_update and self.gates_update)):
            return None
        if self.symbol == "in":
            counts = sorted((each - self.value) // self.stride for each in self._target if type(each) is int)
        elif self._period:
            counts = range(1, min(abs(self._period), _MAX_PERIOD) + 1)  # type: ignore[assignment]
        else:
            counts = [(self._target - self.value) // self.stride + more for more in (0, 1)]
        distances = (count * self.stride for count in counts if count > 0)
        return next((each for each in distances if self._outcome_at(self.value + each) == wanted), None)

    def _outcome_at(self, value: int) -> bool:
        return bool(OPERATORS[self.symbol](value % self._period if self._period else value, self._target))


class Pace(NamedTuple):
    """A counter changes by `change` every `iterations` iterations of a loop, and last did so in iteration `at`."""

    at: int
    iterations: int
    change: int


class Branch(NamedTuple):
    iteration: int
    counter: Counter


class Paces:
    """How the counters move with one loop."""

    def __init__(self) -> None:
        self._samples: dict[Counter, list[tuple[int, int]]] = {}

    def note(self, counter: Counter, iteration: int) -> None:
        self._samples[counter] = [*self._samples.get(counter, ())[-2:], (iteration, counter.value)]

    def next_branch(self, earliest: int, wants_update: bool) -> Branch | None:
        """The first iteration that should take a branch that has not run enough."""
        found = [
            Branch(pace.at + max(1, -(-distance // pace.change)) * pace.iterations, counter)
            for counter, pace in self._regular().items()
            if (distance := counter.distance_to_other_branch(wants_update))
        ]
        return min(
            (each for each in found if each.iteration >= earliest), key=lambda each: each.iteration, default=None
        )

    def is_undecided(self, iteration: int) -> bool:
        """Whether this iteration used a comparison of which it is too early to tell if it counts towards something."""
        regular = self._regular()
        return any(
            samples[-1][0] == iteration and (len(samples) == 1 or counter.distance_to_other_branch() is not None)
            for counter, samples in self._samples.items()
            if len(samples) < 3 and counter not in regular and (len(samples) == 1 or samples[0][1] != samples[1][1])
        )

    def skip_to(self, iteration: int) -> None:
        for counter, pace in self._regular().items():
            passed = (iteration - 1 - pace.at) // pace.iterations
            counter.skip(passed * pace.change)
            last = pace.at + passed * pace.iterations
            self._samples[counter] = [
                (last - back * pace.iterations, counter.value - back * pace.change) for back in (2, 1, 0)
            ]

    def _regular(self) -> dict[Counter, Pace]:
        """Three values on a line make a counter, and so do two that differ by one. Anything else may be data."""
        paces = {}
        for counter, samples in self._samples.items():
            moves = {(b[0] - a[0], b[1] - a[1]) for a, b in zip(samples, samples[1:])}
            if len(moves) == 1:
                iterations, change = moves.pop()
                if change * counter.stride > 0 and (len(samples) == 3 or abs(change) == 1):
                    paces[counter] = Pace(samples[-1][0], iterations, change)
        return paces
