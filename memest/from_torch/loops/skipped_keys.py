"""The items that skipped iterations would have stored under names from the data, as in `features[name] = model(x)`.

They get made-up keys, so that `features.values()` has its true length. If the script then fails, as it does when it
looks a name up, it runs again with a dict that answers any key.
"""

from __future__ import annotations

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Hashable, ItemsView, Iterator, KeysView, ValuesView
from itertools import chain, repeat
from numbers import Integral
from statistics import median_high
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from memest.from_torch.gpu.private import tree_leaves
from memest.from_torch.loops.dry.dry_loop import DryLoop
from memest.from_torch.loops.dry.variables import Variable
from memest.from_torch.loops.sizes import sizes_in

if TYPE_CHECKING:
    from memest.from_torch.loops.loop import Loop

_ANY_KEY = "The largest result of the loop at {} stands in for those that were skipped and then looked up."


class SkippedKeys:
    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._tables: dict[Hashable, Variable] = {}
        self._lengths: dict[Hashable, int] = {}
        self._added = defaultdict[Hashable, list[int]](list)  # by each real iteration
        self._missing = Counter[Hashable]()

    def review(self, dry: DryLoop) -> None:
        for key, followed in dry.read.variables.items():
            if isinstance(table := followed.variable.read(), dict):
                if key in self._lengths:
                    self._added[key].append(len(table) - self._lengths[key])
                self._tables[key], self._lengths[key] = followed.variable, len(table)

    def note_skip(self, count: int) -> None:
        """The dry loop has stored the items whose keys it can work out."""
        for key, variable in self._tables.items():
            before, self._lengths[key] = self._lengths[key], len(table) if isinstance(table := variable.read(), dict) else 0
            self._missing[key] += count if self._lengths[key] == before else 0

    def finish(self) -> None:
        progress = self._loop.progress
        for key, iterations in self._missing.items():
            # An iteration adds none if its batch has run before, as the largest one may have.
            table, count = self._tables[key].read(), iterations * median_high(self._added[key] or [0])
            if count <= 0 or not (table and isinstance(table, dict)):
                continue
            progress.has_skipped_keys = True
            largest = max(table.items(), key=lambda pair: sum(sizes_in(pair[1])))
            if progress.answers_any_key and type(table) in (dict, OrderedDict):
                self._tables[key].write(_WithAnyKey(table, largest, count))
                progress.remarks[f"{self._loop.site} keys"] = _ANY_KEY.format(self._loop.place)
            elif any(isinstance(each, torch.Tensor | np.ndarray) for each in tree_leaves(largest[1])):
                table.update(dict.fromkeys(_keys_like(next(iter(table)), count), largest[1]))


def _keys_like(key: Hashable, count: int) -> Iterator[Hashable]:
    """They are the same in each epoch, as the real ones are."""
    if isinstance(key, Integral):
        return iter(range(-count, 0))
    return (f"{key}~{number}" if isinstance(key, str) else (key, number) for number in range(count))


class _WithAnyKey(dict[Hashable, Any]):
    """It lists one of its real items in place of each that is missing."""

    def __init__(self, real: dict[Hashable, Any], stand_in: tuple[Hashable, Any], missing: int) -> None:
        super().__init__(real)
        self._key, self._missing = stand_in[0], missing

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
