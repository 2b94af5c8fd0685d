"""Refuses graphs that are cyclic or past the limits, and puts nodes in running order."""

from __future__ import annotations

import heapq
from collections.abc import Mapping, Sequence

import onnx

from memest.errors import ModelError
from memest.from_onnx.graph import CONTROL_FLOW
from memest.from_onnx.reading.limits import MAX_NESTING, MAX_NODES
from memest.from_onnx.reading.subgraph import ProgramNode

Functions = Mapping[tuple[str, str, str], onnx.FunctionProto]


def check_size(graph: onnx.GraphProto, functions: Functions) -> None:
    """Counts without expanding, since a few functions that call each other twice stand for billions of nodes."""
    sizes: dict[tuple[tuple[str, str, str], int], int] = {}

    def count(nodes: Sequence[onnx.NodeProto], depth: int) -> int:
        if depth > MAX_NESTING:
            raise ModelError(
                f"Branches, loops or functions nest more than {MAX_NESTING} deep, which is past memest's limit, "
                "or a function calls itself. Export the model again with less nesting."
            )
        total = len(nodes)
        for node in nodes if total <= MAX_NODES else ():
            if functions and (key := (node.domain, node.op_type, node.overload)) in functions:
                if (key, depth) not in sizes:
                    sizes[key, depth] = count(functions[key].node, depth + 1)
                total += sizes[key, depth]
            if node.domain or node.op_type in CONTROL_FLOW:
                total += sum(count(a.g.node, depth + 1) for a in node.attribute if a.type == a.GRAPH)
        return total

    if count(graph.node, 0) > MAX_NODES:
        raise ModelError(
            f"The model has more than {MAX_NODES:,} nodes, which is past memest's limit. Estimate it in parts."
        )


def in_running_order(steps: list[ProgramNode], reads: Mapping[str, Sequence[str]]) -> list[ProgramNode]:
    """The file's order, changed only where a node comes before what it reads."""
    makers = {name: index for index, step in enumerate(steps) for name in step.node.outputs if name}
    if all(makers.get(name, -1) < index for index, step in enumerate(steps) for name in reads[step.node.name]):
        return steps
    waiting = [{makers[name] for name in reads[step.node.name] if name in makers} for step in steps]
    readers: list[list[int]] = [[] for _ in steps]
    for index, sources in enumerate(waiting):
        for source in sources:
            readers[source].append(index)
    ready, order = [index for index, sources in enumerate(waiting) if not sources], []
    while ready:
        order.append(done := heapq.heappop(ready))
        for reader in readers[done]:
            waiting[reader].remove(done)
            if not waiting[reader]:
                heapq.heappush(ready, reader)
    if len(order) < len(steps):
        index, seen = next(index for index, sources in enumerate(waiting) if sources), set()
        while index not in seen:
            seen.add(index)
            index = min(waiting[index])
        raise ModelError(
            f"The graph has a cycle: node '{steps[index].node.name}' depends on its own output. Export the model again."
        )
    return [steps[index] for index in order]
