"""Pretend CUDA graphs. The captured code runs once, in a private pool, and a replay allocates nothing."""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache
from itertools import count
from typing import Any

import torch

from memest.from_torch.gpu.device.streams import Stream
from memest.from_torch.gpu.record.ledger import Block
from memest.from_torch.gpu.record.private_pools import PrivatePool
from memest.from_torch.gpu.record.recorder import Recorder
from memest.notes import Note, deciding
from memest.patching.patches import TracePatches
from memest.timeline.allocator_settings import SMALLEST_BLOCK

Handle = tuple[int, int]

_GENERATOR_STATE = 2 * SMALLEST_BLOCK  # the seed and the offset that captured kernels read, in a tensor each
_KEPT = deciding(
    "CUDA graphs keep their memory in private pools. It stays reserved, though PyTorch counts it as free.", "gaps"
)
_SEARCH = (
    "cudnn.benchmark searches in the private pool of the CUDA graph at {}, where what it takes of the free memory "
    "stays reserved. Run the model once before that, without graphs, or turn cudnn.benchmark off."
)
_DRIVER_POOL = (
    "The memory of the CUDA graph at {} is not modelled under backend:cudaMallocAsync. Use the native backend, or "
    "`memest verify`."
)


@contextmanager
def allocating_in(pool: PrivatePool, recorder: Recorder, is_replay: bool = False) -> Iterator[None]:
    recorder.assume(_KEPT)
    if recorder.allocator_setup.start().backend != "native":
        recorder.doubt(Note(_DRIVER_POOL, recorder.lines.place()))
    searches, outer = len(recorder.searches.done), (recorder.private_pool, recorder.optional_workspaces)
    recorder.private_pool, recorder.optional_workspaces = pool, {}
    pool.kernels.clear()
    try:
        with nullcontext() if is_replay else recorder.captures.running_in(pool, recorder.lines.user_line()):
            yield
    finally:
        recorder.private_pool, recorder.optional_workspaces = outer
    if len(recorder.searches.done) > searches:
        recorder.doubt(Note(_SEARCH, recorder.lines.place()))


def pretend_graphs(patches: TracePatches, recorder: Recorder) -> None:
    pools, numbers = defaultdict[Handle, PrivatePool](PrivatePool), count(1)
    capture_stream = cache(Stream)

    def new_handle() -> Handle:
        return 0, next(numbers)

    def leave(handle: Handle, in_the_driver: list[object]) -> None:
        in_the_driver.clear()
        recorder.captures.count_graph(-1)
        pools[handle].graphs -= 1
        if not pools[handle].graphs and not recorder.is_closed:
            recorder.end_private_pool(pools.pop(handle))

    class CUDAGraph:
        def __init__(self, keep_graph: bool = False) -> None:
            self._capturing = ExitStack()
            self._leave: Callable[[], object] = lambda: None
            self._written: list[Block] = []

        def capture_begin(self, pool: Handle | None = None, *_: Any, **__: Any) -> None:
            self._handle = pool or new_handle()
            pools[self._handle].graphs += 1
            recorder.captures.count_graph(1)
            self._in_the_driver: list[object] = []
            self._leave = weakref.finalize(self, leave, self._handle, self._in_the_driver)
            recorder.keep("generator of CUDA graphs", _GENERATOR_STATE)
            self._values = {key: block.value for key, block in recorder.blocks.items()}
            self._capturing.enter_context(allocating_in(pools[self._handle], recorder))

        def capture_end(self) -> None:
            self._capturing.close()
            kernels = pools[self._handle].kernels
            self._in_the_driver.append(recorder.captures.hold_graph(kernels, recorder.lines.user_line()))
            before, self._values = self._values, {}
            self._written = [x for key, x in recorder.blocks.items() if x.value is not before.get(key)]
            self._forget_values()

        def replay(self) -> None:
            recorder.note_work()
            self._forget_values()

        def _forget_values(self) -> None:
            """No operator is seen in a replay, so what the graph writes is unknown, like a model's results."""
            for block in self._written:
                block.value = None

        def pool(self) -> Handle:
            return self._handle

        def reset(self) -> None:
            self._leave()

        def _do_nothing(self, *_: Any, **__: Any) -> None: ...

        instantiate = register_generator_state = enable_debug_mode = debug_dump = _do_nothing

    @contextmanager
    def graph(
        cuda_graph: CUDAGraph, pool: Handle | None = None, stream: Any = None, *_: Any, **__: Any
    ) -> Iterator[None]:
        recorder.empty_cache()
        with stream or capture_stream():
            cuda_graph.capture_begin(pool)
            try:
                yield
            finally:
                cuda_graph.capture_end()

    for module in (torch.cuda, torch.cuda.graphs):
        patches.set(module, "CUDAGraph", CUDAGraph)
        patches.answer(module, "graph", graph)
        patches.answer(module, "graph_pool_handle", new_handle)
        patches.answer(module, "is_current_stream_capturing", lambda: recorder.private_pool is not None)
