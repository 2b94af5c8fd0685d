"""Takes out of a Loop or a Scan the values that it only hands on, as tf2onnx does with weights.

The body then reads them from outside, so they count once, and a weight stays a weight.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from memest.from_onnx.graph import Node
from memest.from_onnx.reading.subgraph import ProgramNode, Subgraph

Identity = Callable[[str, str], ProgramNode]  # makes the node that gives a tensor another name


def without_invariants(step: ProgramNode, identity: Identity) -> list[ProgramNode]:
    node, body = step.node, step.bodies["body"]
    # A Loop has a trip count and a condition before its carried values, and its body returns the condition first.
    first_input, first_result = (2, 1) if node.op == "Loop" else (0, 0)
    carried = zip(node.inputs[first_input:], body.inputs[first_input:], body.outputs[first_result:], node.outputs)
    count = len(node.inputs) - first_input - node.attributes.get("num_scan_inputs", 0)
    sources = _sources(body)
    fixed = {
        position: (given, inside, result)
        for position, (given, inside, returned, result) in zip(range(count), carried)
        if given and sources.get(returned, returned) == inside
    }
    if not fixed or len(fixed) == len(node.outputs):
        return [step]

    def without(names: tuple[str, ...], first: int) -> tuple[str, ...]:
        return tuple(name for position, name in enumerate(names, -first) if position not in fixed)

    body.inputs, body.outputs = without(body.inputs, first_input), without(body.outputs, first_result)
    body.captured = tuple(sorted({*body.captured, *(given for given, _, _ in fixed.values())}))
    body.steps[:0] = [identity(given, inside) for given, inside, _ in fixed.values()]
    loop: Node = replace(node, inputs=without(node.inputs, first_input), outputs=without(node.outputs, 0))
    results = (identity(given, result) for given, _, result in fixed.values() if result)
    return [replace(step, node=loop), *results]


def _sources(body: Subgraph) -> dict[str, str]:
    sources: dict[str, str] = {}
    for node in (step.node for step in body.steps):
        if node.op == "Identity" and node.inputs and node.outputs:
            sources[node.outputs[0]] = sources.get(node.inputs[0], node.inputs[0])
    return sources
