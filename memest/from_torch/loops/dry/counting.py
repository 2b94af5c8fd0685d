"""Iterators of numbers that a loop takes from with `next`, such as `itertools.count()` or a generator of lengths."""

from __future__ import annotations

import copy
import gc
import itertools
import math
import sys
from collections.abc import Iterator
from types import GeneratorType
from typing import Any

from memest.from_torch.loops.dry.values import is_plain
from memest.from_torch.loops.dry.variables import Variable
from memest.from_torch.loops.rewriting import WATCHER
from memest.patching.frames import variables_of

_MAX_DEPTH = 6


class Rewindable:
    """Gives the same items as the iterator that it replaces, and can go back after they were read ahead."""

    def __init__(self, items: Iterator[Any]) -> None:
        self.taken, self._items = 0, itertools.tee(items, 1)[0]

    def __iter__(self) -> Rewindable:
        return self

    def __next__(self) -> Any:
        self.taken += 1
        return next(self._items)

    def get_state(self) -> tuple[int, Iterator[Any]]:
        return self.taken, copy.copy(self._items)

    def set_state(self, state: tuple[int, Iterator[Any]]) -> None:
        self.taken, self._items = state


def make_rewindable(variable: Variable) -> None:
    items, alone = variable.read(), object()
    # Whoever else holds the iterator would miss the items that were read ahead.
    is_unshared = sys.getrefcount(items) <= sys.getrefcount(alone) + 1
    if isinstance(items, Iterator) and is_unshared and _gives_numbers(items):
        variable.write(Rewindable(items))


def _gives_numbers(value: Any, depth: int = 0) -> bool:
    """Whether its items are plain, and are the same whenever they are taken."""
    if isinstance(value, GeneratorType):
        frame, code = value.gi_frame, value.gi_code
        if frame is None or code.co_freevars:
            return False
        names = [frame.f_globals[name] for name in code.co_names if name in frame.f_globals and name != WATCHER]
        is_closed = all(each is math or each is itertools for each in names)
        does_io = not {"open", "input", "print"}.isdisjoint(code.co_names)
        held = variables_of(frame).values()
        return is_closed and not does_io and all(_gives_numbers(each, depth + 1) for each in held)
    if isinstance(value, Iterator) and type(value).__module__ in ("builtins", "itertools") and depth < _MAX_DEPTH:
        return all(_gives_numbers(each, depth + 1) for each in gc.get_referents(value) if not isinstance(each, type))
    if isinstance(value, tuple) and depth < _MAX_DEPTH:
        return all(_gives_numbers(each, depth + 1) for each in value)
    return is_plain(value)
