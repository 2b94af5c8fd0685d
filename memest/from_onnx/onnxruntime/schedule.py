"""Lists what the CUDA provider allocates for the weights, the first run, and the runs that have a memory pattern."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from math import prod
from typing import Any

from memest.from_onnx.layers.scopes import Scopes
from memest.from_onnx.onnxruntime.capped_arena import PatternSize
from memest.from_onnx.onnxruntime.placement import device_inputs, device_outputs
from memest.from_onnx.onnxruntime.planner import pattern_size, share_buffers
from memest.from_onnx.onnxruntime.scratch import SCRATCH_WITHOUT_STREAM, kept_buffers, scratch
from memest.from_onnx.onnxruntime.session_graph import Operation, SessionGraph
from memest.hardware.gpu import Gpu
from memest.result import LayerMemory, TensorInfo
from memest.timeline.arena import NO_STREAM
from memest.timeline.events import Buffer, Event

PHASE = "forward"
_LARGE_SCRATCH = 0.1  # of the memory pattern's block


@dataclass(slots=True)
class Schedule:
    weights: list[Buffer] = field(default_factory=list)
    first_run: list[Event] = field(default_factory=list)
    later_run: list[Event] = field(default_factory=list)
    layers: list[LayerMemory] = field(default_factory=list)
    most_elements: int = 0  # of any tensor on the GPU


def make_schedule(session: SessionGraph, order: Sequence[Operation], gpu: Gpu, loaded: Iterable[str] = ()) -> Schedule:
    owner = share_buffers(session, order)
    read = {name for operation in order for name in device_inputs(operation)}
    inputs = [Buffer(session.tensors[name].bytes, "inputs") for name in session.inputs if name in read]
    buffers = {name: Buffer(session.tensors[name].bytes, "activations") for name in owner if owner[name] == name}
    unloaded = session.constants.difference(loaded)
    released = _released_after(session, order, owner)

    schedule, scopes = Schedule(), Scopes(sorted(session.constants))
    schedule.most_elements = max(
        (prod(session.shape(name)) for name in (read - session.constants) | owner.keys()), default=0
    )
    events: list[Event] = []
    for row, operation in enumerate(order):
        names = [name for name in dict.fromkeys(device_inputs(operation)) if name in unloaded]
        unloaded.difference_update(names)
        passes = [
            make_schedule(body, body.execution_order(), gpu, operation.source.inputs) for body in operation.bodies
        ]
        inner_weights = [buffer.size for each in passes for buffer in each.weights]
        schedule.most_elements = max([schedule.most_elements, *(each.most_elements for each in passes)])
        sizes = [
            *(session.tensors[name].bytes for name in names),
            *kept_buffers(session, operation, gpu),
            *inner_weights,
        ]
        if row == 0 and session.idle_constants:  # both branches of an If are loaded
            shared = {name for _, each in session.with_bodies() for name in device_inputs(each)}
            sizes += [tensor.bytes for name, tensor in session.idle_constants.items() if name not in shared]
        schedule.weights += [Buffer(size, "weights") for size in sizes]
        new = [buffers[name] for name in device_outputs(operation) if name in buffers]
        inner_scratch = max((pattern_size(each.first_run) for each in passes), default=0)
        if operation.op == "If":  # a branch writes its results straight into the node's outputs
            inner_scratch = max(inner_scratch - _total(new), 0)
        stream = NO_STREAM if operation.op in SCRATCH_WITHOUT_STREAM else 0
        scratch_sizes = (*scratch(session, operation, gpu), inner_scratch)
        temporary = [Buffer(size, "workspace", stream=stream) for size in scratch_sizes if size]
        events += [(True, buffer, row, PHASE) for buffer in new + temporary]
        events += [
            (False, buffer, row, PHASE) for buffer in temporary[::-1] + [buffers[name] for name in released[row]]
        ]
        schedule.layers.append(
            _row(session, operation, scopes, activation=_total(new), weights=sum(sizes), workspace=_total(temporary))
        )

    outputs = [buffers[name] for name in dict.fromkeys(session.outputs) if name in buffers]
    planned = set(buffers.values()).difference(outputs)
    block = Buffer(PatternSize(pattern_size(e for e in events if e[1] in planned)), "activations", optional=True)
    unplanned = _unplanned(events, planned, block, schedule.layers)
    start, end = _outside(True, inputs), _outside(False, outputs + inputs)
    schedule.first_run = start + events + end
    schedule.later_run = start + _outside(True, [block]) + unplanned + _outside(False, [block]) + end
    return schedule


def _unplanned(events: list[Event], planned: set[Buffer], block: Buffer, rows: list[LayerMemory]) -> list[Event]:
    """What is allocated beside the block. Unless that is much, it counts for the row in which the block is fullest."""
    in_block = list(accumulate(x.size * (x in planned) * (1 if allocates else -1) for allocates, x, _, _ in events))
    fullest = events[in_block.index(max(in_block))][2] if events else -1
    return [
        (allocates, buffer, row if rows[row].workspace > _LARGE_SCRATCH * block.size else fullest, phase)
        for allocates, buffer, row, phase in events
        if buffer not in planned
    ]


def _released_after(session: SessionGraph, order: Sequence[Operation], owner: dict[str, str]) -> dict[int, list[str]]:
    """A buffer is freed after the last read of the last tensor in it. If nothing reads that, it stays to the end."""
    last: dict[str, int] = {}
    for row, operation in enumerate(order):
        last.update((owner[name], row) for name in device_inputs(operation) if name in owner)
        last.update((owner[name], len(order) - 1) for name in device_outputs(operation) if not session.readers(name))
    released = defaultdict(list)
    for name, row in last.items():
        if name in owner and name not in session.outputs:
            released[row].append(name)
    return released


def _outside(allocates: bool, buffers: list[Buffer]) -> list[Event]:
    return [(allocates, buffer, -1, PHASE) for buffer in buffers]


def _total(buffers: list[Buffer]) -> int:
    return sum(buffer.size for buffer in buffers)


def _row(session: SessionGraph, operation: Operation, scopes: Scopes, **sizes: Any) -> LayerMemory:
    outputs = (session.tensors[name] for name in operation.outputs if name)
    modules, _ = scopes.of(operation.source)
    return LayerMemory(
        name=operation.source.name,
        type=operation.op if operation.on_gpu else f"{operation.op} (CPU)",
        outputs=tuple(TensorInfo(tensor.name, tensor.shape, tensor.dtype) for tensor in outputs),
        module=modules[-1] if modules else "",
        **sizes,
    )
