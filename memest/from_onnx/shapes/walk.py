"""Walks the program node by node and gives every tensor a concrete shape."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, replace

from memest.from_onnx.graph import RECURRENT, Node, Tensor
from memest.from_onnx.reading.facts import NOTHING, Contradiction, Fact, Facts, NodeError
from memest.from_onnx.reading.program import Block, Program, Step
from memest.from_onnx.shapes import baked_batch, control_flow, unknown_sizes
from memest.from_onnx.shapes.inference import Undetermined, infer

# Gets a node's inputs and may settle it in place of its rule: the node to record and its outputs.
Guide = Callable[["Step", Facts, "Trace"], tuple[Node, Facts] | None]


@dataclass(slots=True)
class Trace:
    """A block as it ran."""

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


@dataclass
class Walk:
    program: Program
    symbols: Mapping[str, int]  # the named sizes of the inputs
    dims: Mapping[str, int]  # the rest of --dim
    shapes: Mapping[str, tuple[int, ...]]
    batch: int  # the one it runs at
    stated_batch: int | None  # a --shape that starts with this size follows the batch; None for any size
    follows_batch: bool = False
    trusts_declared: bool = True  # the inputs have the sizes that the file's stored shapes were written for
    guide: Guide | None = None

    assumptions: dict[str, None] = field(default_factory=dict)
    bounded: dict[str, None] = field(default_factory=dict)  # the --dim names of sizes taken at their upper bound
    unknown: dict[str, None] = field(default_factory=dict)  # operators
    used: set[str] = field(default_factory=set)  # names in --dim and --shape that meant something
    state_batch: int | None = None  # of a stored recurrent state, where that is not the walk's batch
    unrolled: int = 0  # nodes walked inside loops
    idle: dict[str, tuple[str, Block]] = field(default_factory=dict)  # by If: its condition and the branch not taken

    def run(self, inputs: Mapping[str, Fact]) -> Trace:
        main = self.program.main
        trace = Trace({"": NOTHING, **inputs}, dict.fromkeys(inputs, True), main.inputs, main.outputs)
        self.extend(trace, main)
        return trace

    def body(self, block: Block, outer: Trace, inputs: Sequence[Fact]) -> Trace:
        if len(inputs) != len(block.inputs):
            raise Contradiction(f"its body takes {len(block.inputs)} inputs, but gets {len(inputs)}")
        facts = ChainMap(dict(zip(block.inputs, inputs)), outer.facts)
        live = ChainMap(dict.fromkeys(block.inputs, True), outer.live)
        trace = Trace(facts, live, block.inputs, block.outputs, outer=outer)
        self.extend(trace, block)
        return trace

    def extend(self, trace: Trace, block: Block) -> None:
        trace.facts.update(block.facts)
        trace.stored.update(block.stored)
        facts = trace.facts
        for step in block.steps:
            inputs = tuple([facts[name] for name in step.node.inputs])
            try:
                if step.bodies and step.node.op in control_flow.RULES and not step.node.domain:
                    control_flow.run(self, trace, step, inputs)
                else:
                    self.record(trace, *self._settle(trace, step, inputs))
            except Contradiction as cause:
                raise NodeError(f"Node '{step.node.name}' ({step.node.op}) fails: {cause}.") from None

    def _settle(self, trace: Trace, step: Step, inputs: Facts) -> tuple[Node, Facts]:
        if step.node.op in RECURRENT:
            inputs = self._without_stale_states(trace, step.node, inputs)
        try:
            node, outputs = (self.guide and self.guide(step, inputs, trace)) or (
                step.node,
                infer(step.operator, inputs),
            )
        except Undetermined as gap:
            return step.node, unknown_sizes.fill(self, trace, step.node, inputs, gap.dtypes)
        if self.follows_batch:
            outputs = baked_batch.follow(step.operator, inputs, outputs, self.batch)
        if outputs[0].bound_axis is not None or (self.dims and unknown_sizes.is_unknown_number(outputs[0])):
            outputs = unknown_sizes.apply_dims(self, node, outputs)
        return node, outputs

    def _without_stale_states(self, trace: Trace, node: Node, inputs: Facts) -> Facts:
        """Exporters store a recurrent layer's initial state at the example's batch, even where the batch is free."""
        axis = 1 - node.attributes.get("layout", 0)
        stored = [x for name, x in zip(node.inputs[5:7], inputs[5:7]) if not trace.live.get(name) and len(x.shape) == 3]
        if not stored or stored[0].shape[axis] == self.batch or inputs[0].shape[axis : axis + 1] != (self.batch,):
            return inputs
        self.state_batch = stored[0].shape[axis]
        return inputs[:5]

    def record(self, trace: Trace, node: Node, outputs: Facts) -> None:
        is_live = node.op not in ("Shape", "Size") and any(map(trace.live.get, node.inputs))
        for name, fact in zip(node.outputs, outputs):
            if name:
                trace.facts[name], trace.live[name] = fact, is_live
        trace.nodes.append(node)

    def attempt(self) -> Walk:
        """A copy whose notes can be thrown away."""
        return replace(self, assumptions={}, bounded={}, unknown={}, idle={})

    def adopt(self, other: Walk) -> None:
        self.assumptions |= other.assumptions
        self.bounded |= other.bounded
        self.unknown |= other.unknown
        self.idle |= other.idle
        self.unrolled, self.state_batch = other.unrolled, other.state_batch
