"""What skipped iterations would have stored under names that the dry loop can't work out.

The items of `features[name] = model(x)` get made-up keys, so that the dict has its true length. If the script then
fails, as it does when it looks a name up, it runs again with a dict that answers any key. The lists of
`results[name].append(y)` get their true lengths. `growth.py` counts the memory, so all these items share one tensor.
"""

from __future__ import annotations

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Hashable, ItemsView, Iterator, KeysView, ValuesView
from itertools import chain, repeat
from numbers import Integral
from statistics import median_high
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from memest.from_torch.gpu.private import tree_leaves
from memest.from_torch.loops.dry.dry_loop import DryLoop
from memest.from_torch.loops.dry.variables import MISSING, Item, Variable
from memest.from_torch.loops.sizes import sizes_in

if TYPE_CHECKING:
    from memest.from_torch.loops.loop import Loop

_ANY_KEY = "The largest result of the loop at {} stands in for those that were skipped and then looked up."
_MAX_LISTS = 256  # in one container


class _Place(NamedTuple):
    """A variable's dict, or a list in its dict or list. It is looked up each time, so that it stays the script's."""

    variable: Variable
    name: Hashable = MISSING

    def read(self) -> Any:
        outer = self.variable.read()
        return outer if self.name is MISSING else Item(outer, self.name).read()

    def length(self) -> int:
        return len(found) if isinstance(found := self.read(), dict | list) else 0


class NamedResults:
    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._places: dict[Hashable, _Place] = {}
        self._lengths: dict[Hashable, int] = {}
        self._added = defaultdict[Hashable, list[int]](list)  # by each real iteration
        self._skipped = Counter[Hashable]()  # the iterations that added nothing

    def review(self, dry: DryLoop) -> None:
        for followed in dry.read.variables.values():
            for place in _places_in(followed.variable):
                if (key := (place.variable.key, place.name)) in self._lengths:
                    self._added[key].append(place.length() - self._lengths[key])
                self._places[key], self._lengths[key] = place, place.length()

    def note_skip(self, count: int) -> None:
        """The dry loop has stored the items whose names it can work out."""
        for key, place in self._places.items():
            before, self._lengths[key] = self._lengths[key], place.length()
            self._skipped[key] += count if self._lengths[key] == before else 0

    def finish(self) -> None:
        for key, iterations in self._skipped.items():
            # An iteration adds no key if its batch has run before, as the largest one may have.
            place, added = self._places[key], self._added[key] or [0]
            if (count := iterations * median_high(added)) > 0 and min(added) >= 0 and place.length():
                if isinstance(container := place.read(), dict):
                    self._add_keys(place.variable, container, count)
                elif _holds_arrays(largest := max(container, key=_size)):
                    container[-1:-1] = repeat(largest, count)

    def _add_keys(self, variable: Variable, table: dict[Hashable, Any], count: int) -> None:
        progress, largest = self._loop.progress, max(table, key=lambda key: _size(table[key]))
        progress.has_skipped_keys = True
        if progress.answers_any_key and type(table) in (dict, OrderedDict):
            variable.write(_WithAnyKey(table, largest, count))
            progress.remarks[f"{self._loop.site} keys"] = _ANY_KEY.format(self._loop.place)
        elif _holds_arrays(table[largest]):
            table.update(dict.fromkeys(_keys_like(next(iter(table)), count), table[largest]))


def _places_in(variable: Variable) -> Iterator[_Place]:
    if isinstance(outer := variable.read(), dict):
        yield _Place(variable)
    if isinstance(outer, dict | list) and len(outer) <= _MAX_LISTS:
        members = outer.items() if isinstance(outer, dict) else enumerate(outer)
        yield from (_Place(variable, name) for name, member in members if type(member) is list)


def _size(item: Any) -> int:
    return sum(sizes_in(item))


def _holds_arrays(item: Any) -> bool:
    return any(isinstance(each, torch.Tensor | np.ndarray) for each in tree_leaves(item))


def _keys_like(key: Hashable, count: int) -> Iterator[Hashable]:
    """They are the same in each epoch, as the real ones are."""
    if isinstance(key, Integral):
        return iter(range(-count, 0))
    return (f"{key}~{number}" if isinstance(key, str) else (key, number) for number in range(count))


class _WithAnyKey(dict[Hashable, Any]):
    """It lists one of its real items in place of each that is missing."""

    def __init__(self, real: dict[Hashable, Any], stand_in: Hashable, missing: int) -> None:
        super().__init__(real)
        self._key, self._missing = stand_in, missing

    def __missing__(self, key: Hashable) -> Any:
        if self._key not in self:
            raise KeyError(key)
        return self[self._key]

    def __len__(self) -> int:
        return super().__len__() + self._missing * (self._key in self)

    def __iter__(self) -> Iterator[Hashable]:
        return chain(super().__iter__(), repeat(self._key, self._missing * (self._key in self)))

    def keys(self) -> Any:
        return KeysView(self)

    def values(self) -> Any:
        return ValuesView(self)

    def items(self) -> Any:
        return ItemsView(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, ([*self.items()],)
