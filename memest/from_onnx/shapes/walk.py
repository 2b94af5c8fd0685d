"""Walks the program node by node and gives every tensor a concrete shape."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from memest.from_onnx.graph import RECURRENT, Node
from memest.from_onnx.reading.facts import NOTHING, Contradiction, Fact, Facts, NodeError
from memest.from_onnx.reading.subgraph import ProgramNode, Subgraph
from memest.from_onnx.shapes import baked_batch, control_flow, unknown_sizes
from memest.from_onnx.shapes.inference import Undetermined, infer
from memest.from_onnx.shapes.trace import Trace
from memest.from_onnx.shapes.walk_state import WalkState

# Gets a node's inputs and may settle it in place of its rule: the node to record and its outputs.
Guide = Callable[[ProgramNode, Facts, Trace], tuple[Node, Facts] | None]


@dataclass
class Walk(WalkState):
    guide: Guide | None = None

    def run(self, inputs: Mapping[str, Fact]) -> Trace:
        main = self.program.main
        trace = Trace({"": NOTHING, **inputs}, dict.fromkeys(inputs, True), main.inputs, main.outputs)
        self.extend(trace, main)
        return trace

    def extend(self, trace: Trace, subgraph: Subgraph) -> None:
        trace.facts.update(subgraph.facts)
        trace.stored.update(subgraph.stored)
        facts = trace.facts
        for step in subgraph.steps:
            inputs = tuple([facts[name] for name in step.node.inputs])
            try:
                if step.bodies and step.node.op in control_flow.RULES and not step.node.domain:
                    control_flow.run(self, trace, step, inputs)
                else:
                    trace.record(*self._settle(trace, step, inputs))
            except Contradiction as cause:
                raise NodeError(f"Node '{step.node.name}' ({step.node.op}) fails: {cause}.") from None

    def _settle(self, trace: Trace, step: ProgramNode, inputs: Facts) -> tuple[Node, Facts]:
        if step.node.op in RECURRENT:
            inputs = self._without_stale_states(trace, step.node, inputs)
        try:
            guided = self.guide and self.guide(step, inputs, trace)
            node, outputs = guided or (step.node, infer(step.operator, inputs))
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
