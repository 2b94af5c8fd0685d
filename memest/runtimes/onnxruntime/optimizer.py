"""A graph as the CUDA provider runs it, at the default optimisation level."""

from __future__ import annotations

from memest.graph.types import Graph
from memest.runtimes.onnxruntime import fusions
from memest.runtimes.onnxruntime.foresight import foresee
from memest.runtimes.onnxruntime.placement import insert_copies, place
from memest.runtimes.onnxruntime.program import Operation, Program
from memest.runtimes.onnxruntime.simplify import simplify
from memest.runtimes.onnxruntime.transposes import move_transposes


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
