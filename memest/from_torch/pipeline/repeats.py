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


class _Output:
    """Stands for a tensor that a call returned, without keeping it alive."""

    def __init__(self, tensor: Tensor, buffer: Buffer) -> None:
        self.buffer, self.dtype = buffer, tensor.dtype
        self.layout = tensor.shape, tensor.stride(), tensor.storage_offset()


class _Known(NamedTuple):
    events: list[Event]
    result: Any  # with an _Output for each tensor


class Repeats:
    """Only a call that leaves nothing behind but its result is repeated. So one that fills a cache always runs."""

    def __init__(self, recorder: Recorder, turn: Callable[[], int]) -> None:
        """`turn` changes when another model has run, which may have moved this one off the GPU."""
        self._recorder, self._turn = recorder, turn
        self._known: dict[Hashable, _Known] = {}

    def call(self, run: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        recorder = self._recorder
        if recorder.layers.calls or torch.is_grad_enabled() or (key := self._key(module, args, kwargs)) is None:
            return run(module, *args, **kwargs)
        if known := self._known.get(key):
            return self._repeat(known)
        start, selections = recorder.mark(), recorder.selections
        result = run(module, *args, **kwargs)
        is_sized_by_shapes = recorder.selections == selections  # and not by values, such as those of a mask
        if is_sized_by_shapes and (known := self._learn(recorder.events[start:], result)):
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

    def _learn(self, events: list[Event], result: Any) -> _Known | None:
        left: set[Buffer] = set()
        for allocates, buffer, _, _ in events:
            if not allocates and buffer.size and buffer not in left:
                return None
            left.add(buffer) if allocates else left.discard(buffer)
        blocks = [
            self._recorder.block_of(x) if isinstance(x, Tensor) else x for x in tree_leaves(result) if _is_rich(x)
        ]
        if not left or left != {getattr(block, "buffer", None) for block in blocks}:
            return None
        return _Known(events, tree_map_only(Tensor, lambda x: _Output(x, self._buffer_of(x)), result))

    def _repeat(self, known: _Known) -> Any:
        events, outputs = self._recorder.events, {x.buffer for x in tree_leaves(known.result) if isinstance(x, _Output)}
        storages: dict[Buffer, Tensor] = {}
        for event in known.events:
            if (old := event[1]) in outputs:
                storages[old] = torch.empty(old.size, dtype=torch.uint8, device="cuda")
                block = self._recorder.block_of(storages[old])
                assert block is not None
                block.buffer.origin, block.value = old.origin, None
                events[-1] = (True, block.buffer, *event[2:])
            else:
                events.append(event)
        return tree_map_only(_Output, lambda x: storages[x.buffer].view(x.dtype).as_strided(*x.layout), known.result)

    def _buffer_of(self, tensor: Tensor) -> Buffer:
        block = self._recorder.block_of(tensor)
        assert block is not None
        return block.buffer


def _is_rich(leaf: object) -> bool:
    return not isinstance(leaf, _PLAIN)
