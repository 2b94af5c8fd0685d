"""A graph as the CUDA provider runs it, at the default optimisation level."""

from __future__ import annotations

from memest.from_onnx.graph import Graph
from memest.from_onnx.onnxruntime import fusions
from memest.from_onnx.onnxruntime.placement import insert_copies, place
from memest.from_onnx.onnxruntime.planned_shapes import foresee
from memest.from_onnx.onnxruntime.program import Operation, Program
from memest.from_onnx.onnxruntime.simplify import simplify
from memest.from_onnx.onnxruntime.transposes import move_transposes


def optimize(graph: Graph) -> tuple[Program, list[Operation]]:
    """The program, and those of its operations that have no CUDA kernel."""
    program = Program(graph, foresee(graph))
    for _ in program.until_settled():
        simplify(program)
        fusions.apply(program, fusions.BASIC)
        move_transposes(program)
    unsupported = place(program)
    for _ in program.until_settled():
        fusions.apply(program, fusions.EXTENDED)
    insert_copies(program)
    return program, unsupported
