"""Gives the items that skipped iterations put in a list or a dict the memory that they would have had.

They get tensors of their own, so the script frees them as it would the real ones.
"""

from __future__ import annotations

import copy
import math
import operator
from collections.abc import Callable, Hashable, Iterable, Mapping
from itertools import islice
from typing import Any

import torch

from memest.from_torch.loops.dry.values import StandIn
from memest.from_torch.loops.tally import Tally, block_size
from memest.units import MIB

_MAX_COPIES, _MAX_SMALL_COPIES = 2000, 200  # past these, several items share one tensor that is as large as all of them
_ITEMS_MEASURED = 64
_MAX_DEPTH = 3


class Containers:
    def __init__(self, tally: Tally) -> None:
        self._tally = tally
        self._sizes: dict[Hashable, list[float]] = {}  # for each tensor of an item, the bytes that it keeps alive
        self._counts: dict[Hashable, dict[int, int]] = {}  # of the tensors in each item, by its id
        self._with_growing_items: set[Hashable] = set()
        self._filled_with: dict[Hashable, float] = {}

    @property
    def with_tensors(self) -> dict[Hashable, int]:
        """With the bytes of an item."""
        return {key: round(sum(sizes)) for key, sizes in self._sizes.items() if sum(sizes)}

    @property
    def were_filled_too_small(self) -> bool:
        return any(sum(self._sizes.get(key, ())) > 1.5 * size + MIB for key, size in self._filled_with.items())

    def bytes_for(self, items: Mapping[Hashable, int]) -> int:
        return round(sum(count * sum(self._sizes.get(key, ())) for key, count in items.items()))

    def review(self, containers: Mapping[Hashable, Any]) -> None:
        """Notes which buffers the containers hold, so that no other rule counts them."""
        for key, container in containers.items():
            distinct = {id(each): each for each in _values(container) if type(each) not in (int, float, str)}
            found = {address: _tensors_in(each) for address, each in distinct.items()}
            before, self._counts[key] = self._counts.get(key, {}), {x: len(tensors) for x, tensors in found.items()}
            if any(count > before.get(address, count) for address, count in self._counts[key].items()):
                self._with_growing_items.add(key)  # as a dict of lists has, whose length says little
            if key in self._with_growing_items:
                self._sizes.pop(key, None)
                continue
            rows = [*filter(None, found.values())]
            self._tally.hold(tensor for row in rows for tensor in row)
            real = list(islice((row for row in reversed(rows) if not self._tally.is_copy(row[0])), _ITEMS_MEASURED))
            if alike := [row for row in real if len(row) == len(real[0])]:
                self._sizes[key] = [self._bytes_each(column) for column in zip(*alike)]

    def fill(self, containers: Mapping[Hashable, Any], scale: float) -> None:
        """Replaces the stand-ins. Each counts `scale` times, since the dry loop may have run only a part of a skip."""
        for key, container in containers.items():
            if isinstance(container, set):
                continue
            pairs = list(container.items() if isinstance(container, dict) else enumerate(container))
            places = [at for at, (_, item) in enumerate(pairs) if type(item) is StandIn]
            sizes = [each * scale for each in self._sizes.get(key, ())]
            shared_by = math.ceil(len(places) / (_MAX_COPIES if sum(sizes) >= MIB else _MAX_SMALL_COPIES))
            for number, at in enumerate(places):
                if number % shared_by == 0:
                    count = min(shared_by, len(places) - number)
                    item = self._copy(pairs[at][1].item, [each * count for each in sizes])
                pairs[at] = pairs[at][0], item
            if places:
                self._filled_with[key] = sum(self._sizes.get(key, ()))
                _refill(container, pairs)
        self._tally.advance()

    def _bytes_each(self, tensors: Iterable[torch.Tensor]) -> float:
        """Items may be views of one batch, or of data that was there before the loop."""
        tensors = list(tensors)
        storages = {id(storage := each.untyped_storage()): (storage, each) for each in tensors}
        new = [block_size(storage.nbytes()) for storage, each in storages.values() if self._tally.is_from_a_loop(each)]
        return sum(new) / len(tensors)

    def _copy(self, item: Any, sizes: list[float]) -> Any:
        if not sum(sizes) or len(sizes) != len(_tensors_in(item)):
            return item
        remaining = iter(sizes)

        def copied(tensor: torch.Tensor) -> torch.Tensor:
            if not (size := next(remaining)):
                return tensor
            whole = torch.empty(max(tensor.numel(), round(size / tensor.itemsize)), dtype=tensor.dtype, device="cuda")
            self._tally.note_copy(whole, tensor)
            return whole[: tensor.numel()].view(tensor.shape)

        return _mapped(item, copied)


def _values(container: Any) -> Iterable[Any]:
    return container.values() if isinstance(container, dict) else container


def _refill(container: Any, pairs: list[tuple[Any, Any]]) -> None:
    if isinstance(container, dict):
        container.update(pairs)
    else:
        container.clear()
        container.extend(item for _, item in pairs)


def _tensors_in(item: Any) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []
    _mapped(item, lambda tensor: found.append(tensor) or tensor)  # type: ignore[func-returns-value]
    return found


def _mapped(item: Any, change: Callable[[torch.Tensor], torch.Tensor], depth: int = 0) -> Any:
    """The item with each tensor on the GPU changed. What holds none stays the same object."""
    if isinstance(item, torch.Tensor):
        is_plain = type(item) is torch.Tensor and item.layout == torch.strided and not item.is_nested
        return change(item) if is_plain and item.is_cuda else item
    if depth > _MAX_DEPTH or callable(item):
        return item
    if isinstance(item, tuple | list):
        parts = [each if type(each) in (int, float) else _mapped(each, change, depth + 1) for each in item]
        if all(map(operator.is_, parts, item)):
            return item
        return type(item)(*parts) if hasattr(item, "_fields") else type(item)(parts)
    members = item if isinstance(item, dict) else getattr(item, "__dict__", {})
    changed = {name: new for name, old in members.items() if (new := _mapped(old, change, depth + 1)) is not old}
    if changed:
        item = copy.copy(item)
        for name, value in changed.items():
            (item if isinstance(item, dict) else vars(item))[name] = value
    return item
