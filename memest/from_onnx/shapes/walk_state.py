"""What a walk through the graph is given, and what it notes on the way. The rules that need either get this."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from memest.from_onnx.reading.facts import Contradiction, Fact
from memest.from_onnx.reading.program import Program
from memest.from_onnx.reading.subgraph import Subgraph
from memest.from_onnx.shapes.trace import Trace
from memest.notes import Text


@dataclass
class WalkState(ABC):
    program: Program
    symbols: Mapping[str, int]  # the named sizes of the inputs
    dims: Mapping[str, int]  # the rest of --dim
    shapes: Mapping[str, tuple[int, ...]]
    batch: int  # the one it runs at
    stated_batch: int | None  # a --shape that starts with this size follows the batch; None for any size
    follows_batch: bool = False
    trusts_declared: bool = True  # the inputs have the sizes that the file's stored shapes were written for

    assumptions: dict[Text, None] = field(default_factory=dict)
    bounded: dict[str, None] = field(default_factory=dict)  # the --dim names of sizes taken at their upper bound
    unknown: dict[str, None] = field(default_factory=dict)  # operators
    used: set[str] = field(default_factory=set)  # names in --dim and --shape that meant something
    state_batch: int | None = None  # of a stored recurrent state, where that is not the walk's batch
    unrolled: int = 0  # nodes walked inside loops
    idle: dict[str, tuple[str, Subgraph]] = field(default_factory=dict)  # by If: its condition and the branch not taken

    @abstractmethod
    def extend(self, trace: Trace, subgraph: Subgraph) -> None:
        """Infers the shapes of the subgraph's nodes, and adds them to the trace."""

    def body(self, subgraph: Subgraph, outer: Trace, inputs: Sequence[Fact]) -> Trace:
        if len(inputs) != len(subgraph.inputs):
            raise Contradiction(f"its body takes {len(subgraph.inputs)} inputs, but gets {len(inputs)}")
        facts = ChainMap(dict(zip(subgraph.inputs, inputs)), outer.facts)
        live = ChainMap(dict.fromkeys(subgraph.inputs, True), outer.live)
        trace = Trace(facts, live, subgraph.inputs, subgraph.outputs, outer=outer)
        self.extend(trace, subgraph)
        return trace

    def attempt(self) -> Self:
        """A copy whose notes can be thrown away."""
        return replace(self, assumptions={}, bounded={}, unknown={}, idle={})

    def adopt(self, other: WalkState) -> None:
        self.assumptions |= other.assumptions
        self.bounded |= other.bounded
        self.unknown |= other.unknown
        self.idle |= other.idle
        self.unrolled, self.state_batch = other.unrolled, other.state_batch
