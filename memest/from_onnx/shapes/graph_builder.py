"""Builds a Graph from the inferred shapes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Literal

from memest.from_onnx.graph import CONTROL_FLOW, Graph, Node, Tensor
from memest.from_onnx.reading.facts import Fact
from memest.from_onnx.reading.program import Program
from memest.from_onnx.shapes.trace import Trace

_NO_METADATA: dict[str, str] = {}


def build(program: Program, trace: Trace, batch: int, scale: Callable[[Fact], Fact]) -> Graph:
    """`scale` takes a tensor from the batch of the walk to the one asked for."""
    metadata, facts, live = program.tensor_metadata, trace.facts, trace.live

    def tensor(name: str, origin: Literal["input", "computed"] = "computed") -> Tensor:
        fact = facts[name]
        is_sequence = fact.items is not None
        if fact.probe:
            fact = scale(fact)
        value = None if fact.data is None else fact.value
        is_live, properties = live.get(name, False), metadata.get(name, _NO_METADATA)
        return Tensor(name, fact.shape, fact.dtype, origin, is_live, value, properties, "", is_sequence)

    def with_bodies(node: Node) -> Node:
        bodies = {k: build(program, v, batch, scale) for k, v in node.attributes.items() if isinstance(v, Trace)}
        return replace(node, attributes={**node.attributes, **bodies}) if bodies else node

    tensors = {name: tensor(name, "input") for name in trace.inputs} | trace.stored
    tensors.update({name: tensor(name) for node in trace.nodes for name in node.outputs if name})
    if trace.outer:
        reads = {*trace.outputs, *(name for node in trace.nodes for name in node.inputs if name)}
        tensors.update({name: _outer_stored(trace, name) or tensor(name) for name in sorted(reads - tensors.keys())})
    nodes = [with_bodies(node) if node.op in CONTROL_FLOW else node for node in trace.nodes]
    return Graph(
        nodes,
        tensors,
        trace.inputs,
        trace.outputs,
        batch,
        program.opsets[""],
        program.producer,
        program.metadata,
        stored=program.store,
    )


def _outer_stored(trace: Trace, name: str) -> Tensor | None:
    return trace.stored.get(name) or (_outer_stored(trace.outer, name) if trace.outer else None)
