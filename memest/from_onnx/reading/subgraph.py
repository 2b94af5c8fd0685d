"""The main graph and the bodies of a model, as they are read from the file and before any shape is known."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from memest.from_onnx.graph import Node, Tensor
from memest.from_onnx.reading.facts import Fact, Operator


@dataclass(slots=True)
class ProgramNode:
    """A node, with what its shapes are inferred from."""

    node: Node
    operator: Operator
    bodies: Mapping[str, Subgraph]


@dataclass(slots=True)
class Subgraph:
    """The main graph, a branch or a loop's body."""

    inputs: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()
    steps: list[ProgramNode] = field(default_factory=list)
    stored: dict[str, Tensor] = field(default_factory=dict)
    facts: dict[str, Fact] = field(default_factory=dict)  # of the stored tensors
    captured: tuple[str, ...] = ()  # the outer tensors that it reads

    def with_nested(self) -> Iterator[Subgraph]:
        """Itself, and then the bodies inside it, at any depth."""
        yield self
        for step in self.steps:
            for body in step.bodies.values():
                yield from body.with_nested()

    def all_nodes(self) -> Iterator[Node]:
        """Its own and those of its bodies, in running order."""
        for step in self.steps:
            yield step.node
            for body in step.bodies.values():
                yield from body.all_nodes()
