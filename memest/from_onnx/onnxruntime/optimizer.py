"""Rewrites a graph as ONNX Runtime does for its CUDA provider, at the default optimisation level."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from memest.from_onnx.graph import CONTROL_FLOW, Declared, Graph
from memest.from_onnx.onnxruntime import fusions
from memest.from_onnx.onnxruntime.placement import device_inputs, insert_copies, place
from memest.from_onnx.onnxruntime.planned_shapes import foresee
from memest.from_onnx.onnxruntime.session_graph import Operation, SessionGraph
from memest.from_onnx.onnxruntime.simplify import simplify
from memest.from_onnx.onnxruntime.transposes import move_transposes


def optimize(graph: Graph) -> tuple[SessionGraph, list[Operation]]:
    """The rewritten graph, and those of its operations that have no CUDA kernel."""
    session = SessionGraph(graph, foresee(graph, {}))
    return session, _rewrite(session, graph.declared)


def _rewrite(session: SessionGraph, declared: Sequence[Declared]) -> list[Operation]:
    for _ in session.until_settled():
        simplify(session)
        fusions.apply(session, fusions.BASIC)
        move_transposes(session)
    inside = [each for node in session.of_type(CONTROL_FLOW) for each in _rewrite_bodies(session, node, declared)]
    _expand_mish(session)
    unsupported = place(session)
    for _ in session.until_settled():
        fusions.apply(session, fusions.EXTENDED)
    insert_copies(session)
    return unsupported + inside


def _expand_mish(session: SessionGraph) -> None:
    """It has no kernel, so ONNX Runtime runs the body of its function: x * tanh(softplus(x))."""
    for mish in [each for each in session if each.kernel == "Mish"]:
        (x,), (y,) = mish.inputs, mish.outputs
        smooth, gate = session.new_tensor(y), session.new_tensor(y)
        session.remove(mish)
        session.add("Softplus", [x], [smooth], mish.source)
        session.add("Tanh", [smooth], [gate], mish.source)
        session.add("Mul", [x, gate], [y], mish.source)


def _rewrite_bodies(outer: SessionGraph, operation: Operation, declared: Sequence[Declared]) -> list[Operation]:
    """A body folds the outer constants that it reads into its own. One that the GPU then never reads stays off it."""
    # The bodies know the captured tensors by their names in the file, which rewriting may have changed outside.
    given = {name: now for name, now in zip(operation.source.inputs, operation.inputs) if name}
    unsupported, bodies = [], []
    for body in operation.source.bodies:
        captured = given.keys() & body.tensors.keys()
        constants = {name for name in captured if given[name] in outer.constants}
        varying = {name: outer.foresight[given[name]] for name in captured - constants}
        bodies.append(SessionGraph(body, foresee(replace(body, declared=declared), varying), constants))
        unsupported += _rewrite(bodies[-1], declared)
    operation.bodies = bodies
    on_gpu = {name for body in bodies for each in body for name in device_inputs(each)}
    for position, name in enumerate(operation.source.inputs):
        is_captured = position >= operation.attributes.get("own_inputs", len(operation.inputs))
        is_read = name in on_gpu or any(name in body.outputs for body in bodies)
        if is_captured and given[name] in outer.constants and not is_read:
            outer.drop_input(operation, position)
    return unsupported
