"""Tells whether a model whose axes have no telling names takes its time axis first, as in [time, batch].

Samples never meet, while time steps do: in a recurrent layer, a Scan, a Loop that carries a state, or the softmax of
attention. So the graph is walked with each of the first two axes marked in turn, to see which of them
arrives at such a node.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Literal

from memest.errors import MemestError
from memest.from_onnx.graph import RECURRENT, Declared, Node, is_float
from memest.from_onnx.reading.facts import NOTHING, Fact
from memest.from_onnx.reading.program import Program
from memest.from_onnx.shapes.baked_batch import batched
from memest.from_onnx.shapes.trace import Trace
from memest.from_onnx.shapes.walk import Walk

_LEADING, _OTHER = 2, 64  # stand in for the sizes that the file leaves open


def first_axes(program: Program, lead: Declared) -> Literal["batch", "time, batch", "time"]:
    """The last is for one sequence of frames, whose second axis holds each frame's samples or features."""
    dims = lead.dims or ()
    if len(dims) < 2:
        return "batch"
    # Most files have a batch of 1 first, and are spared the walks.
    ops = (*RECURRENT, "Scan", *(("Softmax",) if dims[0] != 1 and len(dims) < 4 else ()))
    nodes = [node for node in program.main.all_nodes() if node.op in ops]
    nodes += _steps_through_inputs(program)
    if len(dims) == 2 and is_float(lead.dtype):  # only a recurrent layer tells a batch from the features here
        nodes = [node for node in nodes if node.op in RECURRENT]
    if not nodes or _meets(program, nodes, lead, 0) is not True:
        return "batch"
    if _meets(program, nodes, lead, 1) is False:
        return "time, batch"
    return "time" if any(node.op in RECURRENT for node in nodes) else "batch"


def _steps_through_inputs(program: Program) -> Iterator[Node]:
    """The nodes that take x[i] in a Loop that carries a state. A loop over the samples carries only lists."""
    for subgraph in program.main.with_nested():
        for step in subgraph.steps:
            if step.node.op == "Loop" and (body := step.bodies.get("body")):
                lists = {name for node in body.all_nodes() if node.op == "SequenceInsert" for name in node.inputs[:1]}
                if set(body.inputs[2:]) - lists:
                    yield from (
                        node for node in body.all_nodes() if node.op == "Gather" and node.inputs[1:] == body.inputs[:1]
                    )


def _meets(program: Program, nodes: list[Node], lead: Declared, axis: int) -> bool | None:
    """Whether positions along this axis meet in the first node that it reaches. None if that doesn't tell."""
    inputs = {each.name: _stand_in(each) for each in program.inputs}
    size = inputs[lead.name].shape[axis]
    inputs[lead.name] = batched(inputs[lead.name], axis)
    trace = Trace({"": NOTHING, **inputs}, dict.fromkeys(inputs, True), program.main.inputs)
    with suppress(MemestError):  # the stand-in sizes may fail later on
        Walk(program, {}, {}, {}, size, None, follows_batch=True).extend(trace, program.main)
    facts = {name: fact for each in _traces(trace) for name, fact in each.facts.items()}
    for node in nodes:
        for fact, time in _sequences(node, facts):
            if fact.probe and fact.probe.shape != fact.shape:
                marked = [size != other for size, other in zip(fact.shape, fact.probe.shape)]
                is_batch = size in (own for own, is_marked in zip(fact.shape, marked) if is_marked)
                are_features = node.op in RECURRENT and (marked[-1] or not (marked[time] or is_batch))
                return None if are_features else marked[time]
    return None


def _stand_in(each: Declared) -> Fact:
    sizes = (dim if isinstance(dim, int) else _LEADING if at < 2 else _OTHER for at, dim in enumerate(each.dims or ()))
    return Fact(tuple(sizes), each.dtype)


def _traces(trace: Trace) -> Iterator[Trace]:
    yield trace
    for node in trace.nodes:
        for body in node.attributes.values():
            if isinstance(body, Trace):
                yield from _traces(body)


def _sequences(node: Node, facts: Mapping[str, Fact]) -> Iterator[tuple[Fact, int]]:
    """The inputs that the node runs along, each with the axis."""
    attributes = node.attributes
    if node.op == "Scan":
        names = node.inputs[-attributes.get("num_scan_inputs", 1) :]
        axes = attributes.get("scan_input_axes") or [0] * len(names)
    else:
        axis = -1 if node.op == "Softmax" else attributes.get("axis" if node.op == "Gather" else "layout", 0)
        names, axes = node.inputs[:1], [axis]
    for name, axis in zip(names, axes):
        if name in facts and max(2, axis + 1, -axis) <= len(facts[name].shape):
            yield facts[name], axis
