"""A job's timeline as a PyTorch memory snapshot, which pytorch.org/memory_viz opens. It needs no torch.

The layout is the one that the docstring of `torch.cuda.memory._snapshot` gives.
"""

from __future__ import annotations

import pickle
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from memest.result import KINDS
from memest.snapshot.frames import Frames
from memest.snapshot_file import PROTOCOL, SIGNATURE
from memest.timeline.allocator import Allocator
from memest.timeline.front_end import Simulation
from memest.timeline.history import Action, History, Segment
from memest.units import GIB
from memest.version import VERSION

_FIRST_ADDRESS = 0x7F00_0000_0000  # where CUDA's are on Linux; JavaScript still counts them exactly


def snapshot_of(simulation: Simulation, allocator: Allocator) -> bytes:
    history, frames = History(simulation.timeline, allocator), Frames(simulation)
    offsets = history.offsets(_FIRST_ADDRESS, GIB)
    trace = [entry for action in history.actions for entry in _entries(action, offsets, frames)]
    # The viewer fails on a trace that has categories unless one of them is "unknown".
    trace.append({"action": "snapshot", "addr": 0, "size": 0, "stream": 0, "frames": [], "category": "unknown"})
    alive = sorted(history.alive.values(), key=lambda action: (action.pool, action.address))
    is_expandable = any(action.name == "segment_map" for action in history.actions)
    segments = [
        _segment(segment, offsets[segment.pool], alive, frames) | {"is_expandable": is_expandable}
        for segment in history.segments()
    ]
    segments.sort(key=lambda segment: segment["address"])
    return pickle.dumps({SIGNATURE: VERSION, "segments": segments, "device_traces": [trace]}, PROTOCOL)


def _entries(action: Action, offsets: Mapping[int, int], frames: Frames) -> Iterator[dict[str, Any]]:
    """A size is that of the block, not of the request, so that the top of the plot is max_memory_allocated."""
    place = {"addr": offsets[action.pool] + action.address, "size": action.size, "stream": _stream(action.pool)}
    place_and_frames = place | {"frames": frames.of(action)}
    if action.name == "free":
        yield {"action": "free_requested", **place_and_frames}
        yield {"action": "free_completed", **place_and_frames}
    else:
        kind = action.event[1].kind
        yield {"action": action.name, **place_and_frames, "category": kind if kind in KINDS else "workspace"}


def _segment(segment: Segment, offset: int, alive: Sequence[Action], frames: Frames) -> dict[str, Any]:
    pool, start, size = segment
    first, last = (bisect_left(alive, (pool, edge), key=lambda action: action[1:3]) for edge in (start, start + size))
    inside, blocks, end = alive[first:last], [], start
    for action in inside:
        if end < action.address:
            blocks.append(_block(offset + end, action.address - end))
        active = {"state": "active_allocated", "requested_size": action.event[1].size, "frames": frames.of(action)}
        blocks.append(_block(offset + action.address, action.size) | active)
        end = action.address + action.size
    if end < start + size:
        blocks.append(_block(offset + end, start + size - end))
    allocated = sum(action.size for action in inside)
    return {
        "device": 0,
        "address": offset + start,
        "total_size": size,
        "allocated_size": allocated,
        "active_size": allocated,
        "requested_size": sum(action.event[1].size for action in inside),
        "stream": _stream(pool),
        "segment_type": "small" if pool % 2 else "large",
        "segment_pool_id": (max(-(pool // 2), 0), 0),  # a CUDA graph's private pool has a negative number
        "frames": [],
        "blocks": blocks,
    }


def _block(address: int, size: int) -> dict[str, Any]:
    return {"address": address, "size": size, "requested_size": 0, "state": "inactive", "frames": []}


def _stream(pool: int) -> int:
    return max(pool // 2, 0)
