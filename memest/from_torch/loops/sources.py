"""What a `for` loop runs over: how long it is, whether items can be skipped, and which of them are the largest."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterable, Mapping, Sequence, Sized
from contextlib import suppress
from types import GeneratorType
from typing import Any, NamedTuple

import numpy as np
import torch

_IN_MEMORY = (range, list, tuple, np.ndarray)
_ITERATORS = tuple(type(iter(each)) for each in (range(1), range(1 << 70), [0], (0,)))
_MAX_ITEMS_MEASURED = 100_000
_MAX_CANDIDATES = 3


class Source(NamedTuple):
    length: int | None = None
    can_skip: bool = False  # taking an item costs nothing and changes nothing
    sequences: tuple[Sequence[Any], ...] = ()  # the lists that its items come from
    holds_layers: bool = False


def describe(items: Any) -> Source:
    """Looks through enumerate, zip, reversed and progress bars, and takes no item."""
    if isinstance(items, torch.nn.Module):
        return Source(holds_layers=True)
    if isinstance(items, _IN_MEMORY):
        return _in_memory(items, _length(items))
    if isinstance(items, itertools.count):
        return Source(can_skip=True)
    if isinstance(items, _ITERATORS):
        return _in_memory(items.__reduce__()[1][0], operator.length_hint(items))
    if isinstance(items, enumerate | zip):
        parts = [describe(each) for each in items.__reduce__()[1] if not isinstance(each, int)]
        return Source(
            min((part.length for part in parts if part.length is not None), default=None),
            all(part.can_skip for part in parts),
            tuple(each for part in parts for each in part.sequences),
            any(part.holds_layers for part in parts),
        )
    if isinstance(items, GeneratorType) and items.gi_frame and items.gi_code.co_name == "__iter__":
        return describe(items.gi_frame.f_locals.get("self"))
    if type(items).__module__.startswith("tqdm"):
        inner = describe(items.iterable)
        return inner if inner.length is not None else inner._replace(length=getattr(items, "total", None))
    return Source(_length(items))


def _in_memory(items: Any, length: int | None) -> Source:
    if not isinstance(items, list | tuple):
        return Source(length, can_skip=True)
    holds_layers = isinstance(next(iter(items), None), torch.nn.Module)  # a subclass may not take an index
    return Source(length, True, (items,) if len(items) == length else (), holds_layers)


def _length(items: Any) -> int | None:
    with suppress(TypeError, NotImplementedError, OverflowError):  # a DataLoader over a stream has no length
        return len(items) if isinstance(items, Sized) else operator.length_hint(items, 0) or None
    return None


def sizes_in(batch: Any, depth: int = 0) -> list[int]:
    """The number of elements of each tensor in a batch. A list of tensors, numbers or texts counts as one."""
    if isinstance(batch, torch.Tensor | np.ndarray):
        return [math.prod(batch.shape)]
    if isinstance(batch, str):
        return [len(batch)]
    if depth > 3:
        return []
    if isinstance(batch, Mapping):
        batch = list(batch.values())
    elif hasattr(batch, "__dict__") and not isinstance(batch, list | tuple):
        batch = [each for each in vars(batch).values() if not callable(each)]
    if not isinstance(batch, list | tuple) or not batch:
        return []
    if all(isinstance(each, int | float) for each in batch):
        return [len(batch)]
    sizes = [size for each in batch for size in sizes_in(each, depth + 1)]
    return [sum(sizes)] if depth and len({type(each) for each in batch}) == 1 and len(sizes) > 8 else sizes


class Largest:
    """Keeps the batch with the most elements, and those in which one part, such as the target text, is largest."""

    def __init__(self) -> None:
        self._records: dict[int, tuple[int, Any]] = {}  # by the part's position; -1 is the whole batch

    def note(self, sizes: list[int], batch: Any = None) -> None:
        """A batch that has already run is noted as None, so that only a larger one is kept."""
        for part, size in enumerate((sum(sizes), *sizes), -1):
            if size > self._records.get(part, (0, None))[0]:
                self._records[part] = size, batch

    def batches(self) -> list[Any]:
        ranked = sorted(self._records.values(), key=lambda record: -record[0])
        return list({id(batch): batch for _, batch in ranked if batch is not None}.values())[:_MAX_CANDIDATES]


def largest_positions(sequences: Iterable[Sequence[Any]], start: int) -> list[int]:
    """The positions, from `start` on, of the items that are larger than all those before `start`."""
    largest = Largest()
    for position, item in enumerate(itertools.islice(zip(*sequences), _MAX_ITEMS_MEASURED)):
        numbers = [each for each in item if type(each) is int]  # a length or an image side
        sizes = [*numbers, *sizes_in(item[0] if len(item) == 1 else item)]
        largest.note(sizes, position if position >= start else None)
    return sorted(largest.batches())
