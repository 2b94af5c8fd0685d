"""Pretend CUDA streams and events. Nothing ever waits, but each stream has its own pools in the allocator."""

from __future__ import annotations

import time
from contextlib import nullcontext
from itertools import count
from typing import Any

import torch

from memest.from_torch.gpu.device.device import CUDA, active_recorder, marked
from memest.patching.patches import TracePatches
from memest.units import MIB

STREAM_POOL = 70 * MIB  # PyTorch makes its whole pool of streams at once; measured on an H100 by calibration/nccl.py
_numbers = count(1)
_RealStream: Any = torch.cuda.Stream
_RealEvent: Any = torch.cuda.Event


class Stream:
    device, device_index, device_type = CUDA, 0, 1

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """A library that was imported in a trace keeps this class, and needs a real stream afterwards."""
        return super().__new__(cls) if active_recorder() else _RealStream(*args, **kwargs)

    def __init__(self, device: Any = None, priority: int = 0, *, stream_id: int | None = None, **_: Any) -> None:
        self.stream_id = self.cuda_stream = next(_numbers) if stream_id is None else stream_id
        self.priority = priority
        if stream_id is None and (recorder := active_recorder()):
            recorder.outside_allocator["streams"] = STREAM_POOL
        self._outer: list[Stream] = []

    def __enter__(self) -> Stream:
        self._outer.append(current_stream())
        set_stream(self)
        return self

    def __exit__(self, *_: object) -> None:
        set_stream(self._outer.pop())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stream) and other.stream_id == self.stream_id

    def __hash__(self) -> int:
        return self.stream_id

    def wait_event(self, event: Event) -> None: ...

    def wait_stream(self, stream: Stream) -> None: ...

    def synchronize(self) -> None: ...

    def query(self) -> bool:
        return True

    def is_capturing(self) -> bool:
        return False

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record()
        return event

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, -1


class Event:
    device = CUDA

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return super().__new__(cls) if active_recorder() else _RealEvent(*args, **kwargs)

    def __init__(self, *_: Any, **__: Any) -> None:
        self._time = 0.0

    def record(self, stream: Stream | None = None) -> None:
        self._time = time.perf_counter()

    def wait(self, stream: Stream | None = None) -> None: ...

    def synchronize(self) -> None: ...

    def query(self) -> bool:
        return True

    def elapsed_time(self, end: Event) -> float:
        return 1000 * (end._time - self._time)


def current_stream(device: Any = None) -> Stream:
    recorder = active_recorder()
    return Stream(stream_id=recorder.stream if recorder else 0)


def set_stream(stream: Stream) -> None:
    if recorder := active_recorder():
        recorder.stream = stream.stream_id


def _for_any_device(real: type, pretend: type) -> type:
    """torch.Stream and torch.Event take the accelerator unless they are given another device."""

    class Either(type):
        def __call__(cls, device: Any = None, **kwargs: Any) -> Any:
            is_pretend = active_recorder() and (device is None or marked(device) == CUDA)
            return (pretend if is_pretend else real)(device, **kwargs)

        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, real | pretend)

    return Either(real.__name__, (), {"__module__": "torch"})


def pretend_streams(patches: TracePatches) -> None:
    for owner in (torch.cuda, torch.cuda.streams):
        patches.set(owner, "Stream", Stream)
        patches.set(owner, "Event", Event)
    patches.set(torch, "Stream", _for_any_device(torch.Stream, Stream))
    patches.set(torch, "Event", _for_any_device(torch.Event, Event))
    patches.answer(torch.cuda, "stream", lambda stream: nullcontext() if stream is None else stream)
    patches.answer(torch.cuda, "default_stream", lambda device=None: Stream(stream_id=0))
    for module in (torch.cuda, torch.accelerator):
        patches.answer(module, "current_stream", current_stream)
        patches.answer(module, "set_stream", set_stream)
