"""Tensors without data, on a device that only records their allocations and frees.

As in PyTorch, memory is freed when the last reference to it goes, so a rule reads like the code that it
models. A backward function must therefore close over layouts, never over tensors.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass

from memest.from_onnx.graph import Shape
from memest.from_onnx.rows import Tally
from memest.hardware.gpu import Gpu
from memest.kernels.layout import Layout, dense, size_of
from memest.options import Options
from memest.timeline.events import Buffer, Event


class Storage:
    __slots__ = ("buffer", "counted_as_saved", "device", "layer")

    def __init__(self, device: Device, buffer: Buffer) -> None:
        self.device, self.buffer, self.layer = device, buffer, device.layer
        self.counted_as_saved = False
        device.events.append((True, buffer, device.layer, device.phase))

    def __del__(self) -> None:
        device = self.device
        device.events.append((False, self.buffer, device.layer, device.phase))


@dataclass(slots=True, eq=False)
class Tensor:
    storage: Storage
    layout: Layout
    is_view: bool = False
    edge: tuple[Node, int] | None = None  # where its gradient goes; None when it needs none

    @property
    def shape(self) -> Shape:
        return self.layout.shape

    @property
    def dtype(self) -> str:
        return self.layout.dtype

    @property
    def device(self) -> Device:
        return self.storage.device

    @property
    def on_host(self) -> bool:
        """A Python number, which kernels take as an argument."""
        return self.storage is self.storage.device.host

    def new(self, layout: Layout) -> Tensor:
        return self.storage.device.empty(layout)

    def view(self, layout: Layout) -> Tensor:
        return Tensor(self.storage, layout, True)


@dataclass(slots=True, eq=False)
class Node:
    """An operator on the tape, or a parameter. autograd.py records and runs these."""

    backward: Callable[..., Sequence[Tensor | None]] | None  # None for a parameter
    edges: Sequence[tuple[Node, int] | None]
    wanted: Sequence[Layout | None]
    saved: list[Storage]
    gradients: list[Tensor | None]  # as they arrive, for each output
    layer: int
    saves: bool = False
    recompute: Callable[[], None] | None = None  # refills `saved` under checkpointing
    readers: int = 0  # of a parameter: the nodes that have yet to send a gradient
    grad: Tensor | None = None  # of a parameter: its .grad

    def discard(self) -> None:
        """For a node that will never run."""
        for edge in self.edges:
            if edge:
                edge[0].readers -= 1


class Device:
    """Meets memest.kernels.memory.Memory, so the kernels' shared rules allocate on it."""

    def __init__(self, gpu: Gpu, options: Options, training: bool) -> None:
        self.gpu, self.options, self.training = gpu, options, training
        self.events: list[Event] = []
        self.layer, self.phase, self.kind = -1, "setup", "weights"
        self.tape: list[Node] = []
        self.autocast: str | None = None  # the low precision, while autocast is on
        self.cast_weights: dict[Tensor, Tensor] = {}
        self.handles: set[tuple[str, str]] = set()  # (library, thread)
        self.notes: set[str] = set()  # what the rules assumed
        self.tallies: dict[int, Tally] = defaultdict(Tally)  # by layer
        self.discards_saved = False  # inside a checkpoint
        self._kept: set[str] = set()
        self.host = Storage(self, Buffer(0, "inputs"))

    def fork(self) -> Device:
        """A copy to carry on with, which leaves this one as it is."""
        other = copy(self)
        other.handles, other._kept = set(self.handles), set(self._kept)
        return other

    def empty(self, layout: Layout, kind: str | None = None) -> Tensor:
        return Tensor(Storage(self, Buffer(size_of(layout), kind or self.kind)), layout)

    def raw(self, size: int) -> Tensor:
        return self.empty(dense((size,), "uint8"))

    def scratch(self, size: int, optional: bool = False) -> Storage | None:
        """A workspace, which is freed at once unless the caller holds on to it."""
        if not size:
            return None
        tally = self.tallies[self.layer]
        tally.workspace = max(tally.workspace, size)
        return Storage(self, Buffer(size, "workspace", optional))

    @property
    def thread(self) -> str:
        return "backward" if self.phase == "backward" else "main"

    def use_library(self, name: str) -> None:
        self.handles.add((name, self.thread))

    def keep(self, name: str, size: int, kind: str = "workspace") -> None:
        """Allocates on first use, for the rest of the process."""
        if name not in self._kept:
            self._kept.add(name)
            self.events.append((True, Buffer(size, kind), self.layer, self.phase))

    def count_as_saved(self, storages: list[Storage]) -> None:
        for storage in storages:
            if not storage.counted_as_saved and storage.buffer.kind != "weights":
                storage.counted_as_saved = True
                self.tallies[self.layer].saved += storage.buffer.size

    def new_events(self) -> list[Event]:
        """Starts a new list of events and returns it."""
        self.events = []
        return self.events

    def enter(self, phase: str, kind: str) -> None:
        self.layer, self.phase, self.kind = -1, phase, kind

    @contextmanager
    def autocasting(self, dtype: str | None) -> Iterator[None]:
        outer, self.autocast = self.autocast, dtype
        yield
        self.autocast = outer
        if outer is None:
            self.cast_weights.clear()
