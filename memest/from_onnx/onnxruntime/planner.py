"""Which tensors share a buffer (framework/allocation_planner.cc), and the memory pattern that packs the buffers."""

from __future__ import annotations

from bisect import insort
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence

from memest.from_onnx.onnxruntime.placement import device_inputs, device_outputs
from memest.from_onnx.onnxruntime.session_graph import Operation, SessionGraph
from memest.timeline.arena import ALIGNMENT
from memest.timeline.events import Buffer, Event
from memest.units import round_up

ALIASES = {"Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"}
IN_PLACE = {
    *("Elu", "Gelu", "HardSigmoid", "HardSwish", "LeakyRelu", "QuickGelu", "Relu", "ScatterND", "Selu", "Shrink"),
    *("Sigmoid", "Softplus", "Softsign", "Tanh", "ThresholdedRelu", "Trilu"),
}


def share_buffers(session: SessionGraph, order: Sequence[Operation]) -> dict[str, str]:
    """Maps each tensor that a node leaves on the GPU to the first tensor that used the same buffer."""
    owner: dict[str, str] = {}
    uses = Counter([*session.inputs, *session.outputs, *session.constants])  # a use that never ends
    idle: defaultdict[Hashable, list[str]] = defaultdict(list)
    for operation in order:
        inputs = [owner.get(name, name) for name in device_inputs(operation)]
        outputs = device_outputs(operation)
        for name in outputs:
            form = session.form(name)
            if name in session.outputs:
                owner[name] = name
            elif operation.op in ALIASES or (_may_overwrite(session, operation) and uses[inputs[0]] == 1):
                owner[name] = inputs[0]
            else:
                owner[name] = idle[form].pop() if form and idle[form] else name
            uses[owner[name]] += len(session.readers(name)) + 1
        for name in inputs + [owner[name] for name in outputs]:
            uses[name] -= 1
            if not uses[name] and name in owner:
                idle[session.form(name)].append(name)
    return owner


def _may_overwrite(session: SessionGraph, operation: Operation) -> bool:
    form = session.form(operation.inputs[0]) if operation.op in IN_PLACE else None
    return form is not None and form == session.form(operation.outputs[0])


def pattern_size(events: Iterable[Event]) -> int:
    """The block that holds these buffers when each takes the tightest gap (framework/mem_pattern_planner.h)."""
    places: dict[Buffer, tuple[int, int]] = {}
    taken: list[tuple[int, int]] = []  # start and end
    size = 0
    for allocates, buffer, *_ in events:
        if not allocates:
            taken.remove(places.pop(buffer))
            continue
        need, ends = round_up(buffer.size, ALIGNMENT), [0, *(end for _, end in taken)]
        gaps = [(start - end, end) for end, (start, _) in zip(ends, [*taken, (size, size)]) if start - end >= need]
        start = min(gaps)[1] if gaps else ends[-1]
        places[buffer] = (start, start + need)
        insort(taken, places[buffer])
        size = max(size, start + need)
    return size
