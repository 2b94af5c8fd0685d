"""Runs a model once for each shape. A later denoising step, or another tile, gets a copy of that call's events."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from memest.from_torch.gpu.private import tree_leaves, tree_map_only
from memest.from_torch.gpu.record.recorder import Recorder
from memest.timeline.events import Buffer, Event

_PLAIN = (type(None), bool, int, float, str, torch.dtype, torch.device)


class _Outline:
    """Stands for a tensor without keeping it alive."""

    def __init__(self, tensor: Tensor, buffer: Buffer | None) -> None:
        self.buffer, self.dtype = buffer, tensor.dtype
        self.layout = tensor.shape, tensor.stride(), tensor.storage_offset()


class _Known(NamedTuple):
    events: list[Event]
    given: list[Buffer | None]  # of the tensors in the lists among the arguments
    made: set[Buffer]  # and still alive afterwards
    outcome: Any  # the result, and those lists as the call left them, with an _Outline for each tensor


class Repeats:
    """A call is repeated only if all that it leaves is in its result, or in a list that it was given.

    The decoders of videos keep their last frames in such a list. A call that fills any other cache always runs.
    """

    def __init__(self, recorder: Recorder, turn: Callable[[], int]) -> None:
        """`turn` changes when another model has run, which may have moved this one off the GPU."""
        self._recorder, self._turn = recorder, turn
        self._known: dict[Hashable, _Known] = {}

    def call(self, run: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        recorder = self._recorder
        if recorder.layers.calls or torch.is_grad_enabled() or (key := self._key(module, args, kwargs)) is None:
            return run(module, *args, **kwargs)
        lists = [each for each in (*args, *kwargs.values()) if type(each) is list]
        if known := self._known.get(key):
            return self._repeat(known, lists)
        start, selections, given = recorder.mark(), recorder.selections, self._buffers_in(lists)
        result = run(module, *args, **kwargs)
        is_sized_by_shapes = recorder.selections == selections  # and not by values, such as those of a mask
        if is_sized_by_shapes and (known := self._learn(recorder.events[start:], given, (result, lists))):
            self._known[key] = known
        return result

    def _key(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Hashable:
        """None if an argument is an object, which may hold any state."""
        key: list[Hashable] = [self._turn(), id(module), *kwargs]
        for leaf in tree_leaves((args, kwargs)):
            if not isinstance(leaf, (Tensor, *_PLAIN)):
                return None
            key.append((leaf.shape, leaf.stride(), leaf.dtype, leaf.device) if isinstance(leaf, Tensor) else leaf)
        return tuple(key)

    def _learn(self, events: list[Event], given: list[Buffer | None], outcome: Any) -> _Known | None:
        made: set[Buffer] = set()
        for allocates, buffer, _, _ in events:
            if not allocates and buffer.size and buffer not in made and buffer not in given:
                return None
            made.add(buffer) if allocates else made.discard(buffer)
        returned = set(self._buffers_in(outcome))
        has_objects = not all(isinstance(leaf, (Tensor, *_PLAIN)) for leaf in tree_leaves(outcome))
        if has_objects or None in returned or not made or made != returned.difference(given):
            return None
        return _Known(events, given, made, tree_map_only(Tensor, lambda x: _Outline(x, self._buffer_of(x)), outcome))

    def _repeat(self, known: _Known, lists: list[list[Any]]) -> Any:
        """The tensors of the lists are let go at the same events as before, and so the recorder sees them freed."""
        alive = dict(zip(known.given, (leaf for leaf in tree_leaves(lists) if isinstance(leaf, Tensor))))
        for each in lists:
            each.clear()
        events, handled = self._recorder.events, known.made.union(known.given)
        for event in known.events:
            if (old := event[1]) not in handled:
                events.append(event)
            elif event[0]:
                alive[old] = self._allocate_like(event)
            else:
                del alive[old]
        result, contents = tree_map_only(_Outline, lambda x: _viewed(alive[x.buffer], x), known.outcome)
        for each, content in zip(lists, contents):
            each.extend(content)
        return result

    def _allocate_like(self, event: Event) -> Tensor:
        _, old, row, phase = event
        storage = torch.empty(old.size, dtype=torch.uint8, device="cuda")
        block = self._recorder.block_of(storage)
        assert block is not None
        block.buffer.origin, block.value = old.origin, None
        self._recorder.events[-1] = True, block.buffer, row, phase
        return storage

    def _buffers_in(self, tree: Any) -> list[Buffer | None]:
        return [self._buffer_of(leaf) for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]

    def _buffer_of(self, tensor: Tensor) -> Buffer | None:
        block = self._recorder.block_of(tensor)
        return block.buffer if block else None


def _viewed(tensor: Tensor, outline: _Outline) -> Tensor:
    return (tensor if tensor.dtype == outline.dtype else tensor.view(outline.dtype)).as_strided(*outline.layout)
