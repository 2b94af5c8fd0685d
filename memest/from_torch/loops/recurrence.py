"""Notices that the reading of long data has come round to the same samples again."""

from __future__ import annotations

import dis
import gc
import operator
import sys
from collections.abc import Collection, Hashable, Iterator, Sized
from copy import copy
from functools import cache
from io import IOBase
from itertools import islice, pairwise
from types import CellType, CodeType, GeneratorType
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

READS_PER_SAMPLE = 5  # random draws have then come to over 99% of the samples
_WITHOUT_SAMPLES = (torch.Tensor, np.ndarray, range, torch.nn.Module)  # that could differ in shape
_RANGE_ITERATOR = type(iter(range(0)))
_MAX_DEPTH = 4


class Recurrence:
    """Notices that an iterator is back where it has been, with the same numbers, as an endless generator soon is."""

    def __init__(self, items: Iterator[Any]) -> None:
        self._items, self._reads, self._has_recurred = items, 0, False
        self._earlier: Hashable = None
        self._samples = 0  # in the longest collection that it refers to
        self.note_read()

    @property
    def has_come_round(self) -> bool:
        return self._has_recurred and self._reads >= READS_PER_SAMPLE * self._samples

    def note_read(self) -> None:
        """Brent's method: each state is compared with the one at the last power of two."""
        self._reads += 1
        if not self._has_recurred:
            state = self._state_of(self._items, _MAX_DEPTH)
            self._has_recurred = self._reads > 1 and state == self._earlier
            if self._reads.bit_count() == 1:
                self._earlier = state

    def _state_of(self, value: Any, depth: int) -> Hashable:
        if isinstance(value, int | str):
            return value
        if isinstance(value, CellType):
            return tuple(self._state_of(each, depth) for each in gc.get_referents(value))
        if isinstance(value, IOBase) or hasattr(type(value), "get_nowait"):  # a file or a queue moves on out of sight
            return object()
        is_indexed = isinstance(value, Sized) and hasattr(type(value), "__getitem__")
        if (is_indexed or isinstance(value, Collection | Dataset)) and not isinstance(value, _WITHOUT_SAMPLES):
            self._samples = max(self._samples, len(value) if isinstance(value, Sized) else sys.maxsize)
            return None
        is_ours = type(value).__module__.startswith("memest.")  # the watcher of its branches
        if not depth or is_ours or callable(value) or isinstance(value, (*_WITHOUT_SAMPLES, type(sys))):
            return None
        if not isinstance(value, Iterator):
            return tuple(self._state_of(each, depth - 1) for each in getattr(value, "__dict__", {}).values())
        parts, place = [*gc.get_referents(value), *getattr(value, "__dict__", {}).values()], operator.length_hint(value)
        if isinstance(value, GeneratorType) and (frame := value.gi_frame):
            parts = parts if _reads_a_loop_variable(frame.f_code) else _without_counters(parts)
            parts, place = parts + [frame.f_globals.get(name) for name in frame.f_code.co_names], frame.f_lasti
        return place, *(self._state_of(each, depth - 1) for each in parts)


@cache
def _reads_a_loop_variable(code: CodeType) -> bool:
    instructions = list(dis.get_instructions(code))
    stores = [store for step, store in pairwise(instructions) if step.opname == "FOR_ITER"]
    loads = (each.argval for each in instructions if "LOAD_FAST" in each.opname)
    loaded = {name for names in loads for name in (names if isinstance(names, tuple) else (names,))}
    return any(store.opname != "STORE_FAST" or store.argval in loaded for store in stores)


def _without_counters(parts: list[Any]) -> list[Any]:
    """`for _ in range(n)` only counts the items, so neither the range nor `_` can change one."""
    for counter in [each for each in parts if isinstance(each, _RANGE_ITERATOR)]:
        coming = list(islice(copy(counter), 2)) or [0]
        present = [at for at, each in enumerate(parts) if type(each) is int and each == 2 * coming[0] - coming[-1]]
        parts = [each for at, each in enumerate(parts) if each is not counter and at not in present[:1]]
    return parts
