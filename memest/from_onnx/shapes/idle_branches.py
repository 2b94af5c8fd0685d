"""The weights of the branches of If that don't run. They take memory all the same."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import suppress
from math import prod

from memest.from_onnx.graph import NOT_FOLDED, Tensor, is_float
from memest.from_onnx.reading.facts import NOTHING, Contradiction, Fact
from memest.from_onnx.reading.program import Program
from memest.from_onnx.reading.subgraph import ProgramNode, Subgraph
from memest.from_onnx.shapes.inference import Undetermined, infer

_LONGEST_SHAPE = 16  # an integer tensor up to this long is a list of sizes or axes, which stays on the host


class Constants:
    """What follows from stored tensors alone, in every branch. It needs no input shapes, which an idle branch lacks."""

    def __init__(self, program: Program) -> None:
        self._stored: dict[str, Tensor] = {}
        self._facts: dict[str, Fact] = {"": NOTHING}
        self._makers: dict[str, ProgramNode] = {}
        for subgraph in program.main.with_nested():
            self._stored |= subgraph.stored
            self._facts |= subgraph.facts
            for step in subgraph.steps:
                self._makers.update(dict.fromkeys(filter(None, step.node.outputs), step))
                self._fold(step)

    def _fold(self, step: ProgramNode) -> None:
        node = step.node
        if not step.bodies and node.op not in NOT_FOLDED and all(name in self._facts for name in node.inputs):
            with suppress(Contradiction, Undetermined):
                outputs = infer(step.operator, tuple(self._facts[name] for name in node.inputs))
                self._facts.update(zip(node.outputs, outputs))

    def weights_of(self, branches: Iterable[Subgraph]) -> dict[str, Tensor]:
        """The stored tensors that these branches are computed from, in them or outside."""
        waiting, seen = [name for branch in branches for name in branch.outputs], set()
        while waiting:
            if (name := waiting.pop()) not in seen:
                seen.add(name)
                if step := self._makers.get(name):
                    waiting += [*step.node.inputs, *(each for body in step.bodies.values() for each in body.outputs)]
        return _on_gpu(tensor for name, tensor in self._stored.items() if name in seen)

    def loaded_by(self, branches: Iterable[tuple[str, Subgraph]]) -> dict[str, Tensor]:
        """What ONNX Runtime holds for branches, each with its If's condition, once it has folded their constants.

        It drops the idle branch of an If whose condition is itself a constant.
        """
        subgraphs = (
            subgraph for condition, each in branches if condition not in self._facts for subgraph in each.with_nested()
        )
        read = (name for subgraph in subgraphs for name in self._read_at_run_time(subgraph))
        facts = {name: self._facts[name] for name in read if name and name in self._facts}
        return _on_gpu(Tensor(name, fact.shape, fact.dtype, "initializer") for name, fact in facts.items())

    def _read_at_run_time(self, subgraph: Subgraph) -> Iterator[str]:
        yield from subgraph.outputs
        for step in subgraph.steps:
            if not all(name in self._facts for name in step.node.outputs):
                yield from step.node.inputs


def _on_gpu(tensors: Iterable[Tensor]) -> dict[str, Tensor]:
    return {each.name: each for each in tensors if prod(each.shape) > (1 if is_float(each.dtype) else _LONGEST_SHAPE)}
