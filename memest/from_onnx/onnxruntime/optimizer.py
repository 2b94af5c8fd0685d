"""Rewrites a graph as ONNX Runtime does for its CUDA provider, at the default optimisation level."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from memest.from_onnx.graph import CONTROL_FLOW, Declared, Graph
from memest.from_onnx.onnxruntime import fusions
from memest.from_onnx.onnxruntime.placement import device_inputs, insert_copies, place
from memest.from_onnx.onnxruntime.planned_shapes import foresee
from memest.from_onnx.onnxruntime.program import Operation, Program
from memest.from_onnx.onnxruntime.simplify import simplify
from memest.from_onnx.onnxruntime.transposes import move_transposes


def optimize(graph: Graph) -> tuple[Program, list[Operation]]:
    """The program, and those of its operations that have no CUDA kernel."""
    program = Program(graph, foresee(graph, {}))
    return program, _rewrite(program, graph.declared)


def _rewrite(program: Program, declared: Sequence[Declared]) -> list[Operation]:
    for _ in program.until_settled():
        simplify(program)
        fusions.apply(program, fusions.BASIC)
        move_transposes(program)
    inside = [each for node in program.of_type(CONTROL_FLOW) for each in _rewrite_bodies(program, node, declared)]
    unsupported = place(program)
    for _ in program.until_settled():
        fusions.apply(program, fusions.EXTENDED)
    insert_copies(program)
    return unsupported + inside


def _rewrite_bodies(outer: Program, operation: Operation, declared: Sequence[Declared]) -> list[Operation]:
    """A body folds the outer constants that it reads into its own. One that the GPU then never reads stays off it."""
    # The bodies know the captured tensors by their names in the file, which rewriting may have changed outside.
    given = {name: now for name, now in zip(operation.source.inputs, operation.inputs) if name}
    unsupported, bodies = [], []
    for body in operation.source.bodies:
        captured = given.keys() & body.tensors.keys()
        constants = {name for name in captured if given[name] in outer.constants}
        varying = {name: outer.foresight[given[name]] for name in captured - constants}
        bodies.append(Program(body, foresee(replace(body, declared=declared), varying), constants))
        unsupported += _rewrite(bodies[-1], declared)
    operation.bodies = bodies
    on_gpu = {name for body in bodies for each in body for name in device_inputs(each)}
    for position, name in enumerate(operation.source.inputs):
        is_captured = position >= operation.attributes.get("own_inputs", len(operation.inputs))
        is_read = name in on_gpu or any(name in body.outputs for body in bodies)
        if is_captured and given[name] in outer.constants and not is_read:
            outer.drop_input(operation, position)
    return unsupported
