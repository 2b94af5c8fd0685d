"""The record of one pass through a graph or a body: its nodes, and the shape of each tensor."""

from __future__ import annotations

from collections.abc import MutableMapping
from dataclasses import dataclass, field

from memest.from_onnx.graph import Node, Tensor
from memest.from_onnx.reading.facts import Fact, Facts


@dataclass(slots=True)
class Trace:
    facts: MutableMapping[str, Fact]
    live: MutableMapping[str, bool]  # whether a tensor depends on the inputs' values
    inputs: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()
    nodes: list[Node] = field(default_factory=list)
    stored: dict[str, Tensor] = field(default_factory=dict)
    outer: Trace | None = None

    @property
    def results(self) -> Facts:
        return tuple(self.facts[name] for name in self.outputs)

    def maker(self, tensor: str) -> Node | None:
        node = next((node for node in reversed(self.nodes) if tensor in node.outputs), None)
        return node or (self.outer.maker(tensor) if self.outer else None)

    def record(self, node: Node, outputs: Facts) -> None:
        is_live = node.op not in ("Shape", "Size") and any(map(self.live.get, node.inputs))
        for name, fact in zip(node.outputs, outputs):
            if name:
                self.facts[name], self.live[name] = fact, is_live
        self.nodes.append(node)
