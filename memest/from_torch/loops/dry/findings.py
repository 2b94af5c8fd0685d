"""What one reading of a loop's body hands on to the next."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from memest.from_torch.loops.dry.interruptions import names_set_at_any_time
from memest.from_torch.loops.dry.values import Computed, Unknown
from memest.from_torch.loops.observed import Side


@dataclass
class Findings:
    """What one reading learns too late. The body is read again until these stay as they are."""

    carried: dict[tuple[Hashable, Hashable], Computed | Unknown] = field(default_factory=dict)  # by loop and variable
    local_counts: set[tuple[str, str]] = field(default_factory=set)  # by site and name, for all calls of a function
    filled: dict[int, bool] = field(default_factory=dict)  # by id: whether the container holds only plain values
    open_ended: set[Hashable] = field(default_factory=set)  # the loops whose end depends on an unknown value
    reach_work: set[Side] = field(default_factory=set)  # the branches that would change a value that work takes
    reach_tensors: set[Side] = field(default_factory=set)  # those of them whose value is not just stored as an item
    changing: set[int] = field(default_factory=set)  # by id, the objects that change in ways that can't be followed
    outdated_lookups: set[Hashable] = field(default_factory=set)  # in a list that their own inner loop changes
    made: dict[Hashable, list[Any]] = field(default_factory=lambda: defaultdict(list))  # containers, by expression
    set_at_any_time: frozenset[str] = field(default_factory=names_set_at_any_time)
    is_stale: bool = False

    def note_changing(self, value: object) -> None:
        self.is_stale |= id(value) not in self.changing
        self.changing.add(id(value))

    def note_filled(self, identity: int, stays_plain: bool) -> None:
        now = self.filled.get(identity, True) and stays_plain
        self.is_stale |= self.filled.get(identity) != now
        self.filled[identity] = now

    def note_outdated(self, lookups: set[Hashable]) -> None:
        self.is_stale |= not lookups <= self.outdated_lookups
        self.outdated_lookups |= lookups
