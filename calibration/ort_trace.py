"""Logs every request that ONNX Runtime's CUDA provider makes, by standing in for its arena."""

from __future__ import annotations

import ctypes
import tempfile
import time
from bisect import bisect_right
from collections import defaultdict
from functools import cache
from pathlib import Path

from memest.measure.onnxruntime_pass import CUDA, load_onnxruntime, make_feed, node_events, open_session, with_weights

MOST_CACHED = 2 << 30  # cudaFree waits for the device, so freed blocks are kept for a while


class LoggingAllocator:
    """In the log, a positive number is a request's size, and -n frees the n-th request."""

    def __init__(self) -> None:
        self.runtime = ctypes.CDLL("libcudart.so.13")
        self.log: list[tuple[int, int]] = []
        self.requests = 0
        self.live: dict[int, tuple[int, int]] = {}
        self.cached: defaultdict[int, list[int]] = defaultdict(list)
        self.callbacks = {
            "gpu_external_alloc": ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)(self.allocate),
            "gpu_external_free": ctypes.CFUNCTYPE(None, ctypes.c_void_p)(self.free),
        }

    def provider(self) -> tuple[str, dict[str, str]]:
        self.log, self.requests = [], 0
        return CUDA, {name: str(ctypes.cast(call, ctypes.c_void_p).value) for name, call in self.callbacks.items()}

    def allocate(self, size: int) -> int:
        self.requests += 1
        self.log.append((time.time_ns(), size))
        pointer = ctypes.c_void_p(self.cached[size].pop() if self.cached[size] else None)
        if not pointer.value:
            if size + sum(each * len(blocks) for each, blocks in self.cached.items()) > MOST_CACHED:
                self.flush()
            self.runtime.cudaMalloc(ctypes.byref(pointer), ctypes.c_size_t(size))
        self.live[pointer.value or 0] = (self.requests, size)
        return pointer.value or 0

    def free(self, address: int | None) -> None:
        if address:
            request, size = self.live.pop(address)
            self.log.append((time.time_ns(), -request))
            self.cached[size].append(address)

    def flush(self) -> None:
        for blocks in self.cached.values():
            while blocks:
                self.runtime.cudaFree(ctypes.c_void_p(blocks.pop()))


allocator = cache(LoggingAllocator)  # it must outlive every session


def trace(model: Path, shapes: dict, values: dict, runs: int = 2, optimize: bool = True) -> dict:
    """The requests of the set-up, then for each run those before its first node and those from each node's start."""
    ort = load_onnxruntime()
    with tempfile.TemporaryDirectory() as folder:
        disabled = () if optimize else ("ConstantFolding", "CommonSubexpressionElimination")
        session = open_session(ort, with_weights(model, Path(folder)), allocator().provider(), Path(folder), disabled)
        feed, steps = make_feed(session, shapes, values), [(0, {"name": "setup", "requests": []})]
        for _ in range(runs):
            steps.append((time.time_ns(), {"name": "run", "requests": []}))
            session.run(None, feed)
        origin, log = session.get_profiling_start_time_ns(), list(allocator().log)
        for event in node_events(session):
            read = event["args"]
            node = {"name": event["name"].removesuffix("_kernel_time"), "op": read["op_name"], "requests": []}
            node |= {"inputs": read["input_type_shape"], "outputs": read["output_type_shape"]}
            steps.append((origin + 1000 * event["ts"], node | {"gpu": read["provider"] == CUDA}))
    steps.sort(key=lambda step: step[0])
    starts = [start for start, _ in steps]
    for moment, request in log:
        steps[bisect_right(starts, moment) - 1][1]["requests"].append(request)
    return {"steps": [step for _, step in steps]}
