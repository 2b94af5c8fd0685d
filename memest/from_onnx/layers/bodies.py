"""Spells out the bodies of If, Loop, Scan and SequenceMap, so that their layers are treated like any others.

A loop becomes its last trip, between two layers:

    EarlierIterations
                  (carried values, scanned inputs, what the body reads from outside) -> (a token, the body's inputs)
                  `trips`, `carried` and `scanned` (how many), `has_weights`. It stands for every trip but the last.
    LoopResults   (the token, the body's outputs, what the body reads from outside) -> the loop's outputs
                  `trips`, `carried`

An If on the data becomes its costlier branch, followed by:

    IfResults     (the branch's outputs, what only the other branch reads, the If's other inputs) -> the If's outputs
                  `trained`: how many of these inputs get a gradient
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from operator import mul

from memest.from_onnx.graph import CONTROL_FLOW, Graph, Node, Tensor, byte_size, is_float
from memest.from_onnx.layers.network import Layer
from memest.from_onnx.layers.roles import find_roles

EARLIER_TRIPS, LOOP_RESULTS, IF_RESULTS = "EarlierIterations", "LoopResults", "IfResults"


def inline_bodies(graph: Graph) -> Graph:
    """The graph without bodies. Its idle weights are then only those that no running node needs."""
    flat = _inlined(graph)
    if not graph.idle_weights:
        return flat
    needed = set(flat.outputs)
    for node in reversed(flat.nodes):
        if not needed.isdisjoint(node.outputs):
            needed.update(filter(None, node.inputs))
    return replace(flat, idle_weights={name: t for name, t in graph.idle_weights.items() if name not in needed})


def idle_sizes(graph: Graph, dtypes: Mapping[str, str]) -> list[int]:
    """A module also holds the weights of the branches that it doesn't take."""
    return [byte_size(each.shape, dtypes.get(each.dtype, each.dtype)) for each in graph.idle_weights.values()]


def repeats(layers: Iterable[Layer | Node]) -> list[int]:
    """How often each layer runs."""
    counts, stack = [], [1]
    for layer in layers:
        if layer.op == LOOP_RESULTS:
            stack.pop()
        counts.append(stack[-1])
        if layer.op == EARLIER_TRIPS:
            stack.append(stack[-1] * layer.attributes["trips"])
    return counts


def _inlined(graph: Graph) -> Graph:
    if not any(node.op in CONTROL_FLOW for node in graph.nodes):
        return graph
    flat = replace(graph, nodes=[], tensors=dict(graph.tensors))
    for node in graph.nodes:
        if bodies := [_inlined(body) for body in node.bodies]:
            (_inline_branch if node.op == "If" else _inline_loop)(flat, node, bodies)
        else:
            flat.nodes.append(node)
    return flat


def _inline_branch(flat: Graph, node: Node, branches: Sequence[Graph]) -> None:
    taken, *others = sorted(branches, key=_computed_bytes, reverse=True)
    flat.tensors |= taken.tensors | flat.tensors
    unrun = [name for name in node.inputs[1:] if name not in taken.tensors]
    for other in others:
        for name, role in find_roles(other)[0].items():
            tensor = other.tensors[name]
            if role != "host" and tensor.origin != "computed" and name not in taken.tensors:
                # No layer reads it, so nothing else would tell its role.
                flat.tensors[name] = replace(tensor, metadata={**tensor.metadata, "memest.role": role})
                unrun.append(name)
    trained = (*taken.outputs, *dict.fromkeys(unrun))
    held = [name for name in node.inputs if name not in unrun and flat.tensors[name].depends_on_input]
    flat.nodes += [*taken.nodes, _results(flat, node, IF_RESULTS, (*trained, *held), trained=len(trained))]


def _inline_loop(flat: Graph, node: Node, bodies: Sequence[Graph]) -> None:
    (body,) = bodies
    if node.op == "Loop":  # its first inputs are the trip's number and the condition, and so is its first output
        inside, given, results = body.inputs[2:], node.inputs[2:], (*body.outputs[1:], body.outputs[0])
        carried, counters = len(inside), body.inputs[:2]
    else:  # the first version of Scan has one more input, the lengths
        inside, given, results = body.inputs, node.inputs[node.op == "Scan" and flat.opset < 9 :], body.outputs
        carried, counters = len(inside) - node.attributes.get("num_scan_inputs", len(inside)), ()
    token = f"{node.name}/earlier_iterations"
    flat.tensors |= body.tensors | flat.tensors
    flat.tensors[token] = Tensor(token, (0,), "bool", "computed", depends_on_input=True)
    flat.tensors.update({name: replace(body.tensors[name], origin="computed") for name in body.inputs})
    facts = {"trips": max(node.attributes["trip_count"], 1), "carried": carried}
    has_weights = any(not t.depends_on_input and is_float(t.dtype) and t.shape for t in body.tensors.values())
    # A weight stays out of this list, where it would seem to have a second use.
    outside = [name for name in node.inputs[node.attributes["own_inputs"] :] if flat.tensors[name].depends_on_input]
    earlier = Node(token, EARLIER_TRIPS, (*given[: len(inside)], *outside), (token, *inside, *counters))
    earlier.attributes = {**facts, "scanned": len(inside) - carried, "has_weights": has_weights}
    earlier.metadata = node.metadata
    flat.nodes += [earlier, *body.nodes, _results(flat, node, LOOP_RESULTS, (token, *results, *outside), **facts)]


def _results(flat: Graph, node: Node, op: str, inputs: tuple[str, ...], **attributes: int) -> Node:
    # It does work on the GPU even where all its inputs are stored.
    flat.tensors.update({name: replace(flat.tensors[name], depends_on_input=True) for name in node.outputs if name})
    return replace(node, op=op, inputs=inputs, attributes=attributes)


def _computed_bytes(graph: Graph) -> int:
    sizes = (sum(graph.tensors[name].bytes for name in node.outputs if name) for node in graph.nodes)
    return sum(map(mul, sizes, repeats(graph.nodes)))
