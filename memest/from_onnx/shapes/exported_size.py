"""Undoes what an export froze at its own image size, so that the graph takes the sizes that the network did."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from itertools import accumulate
from math import prod
from operator import mul

from memest.from_onnx.graph import Node, Shape, byte_size
from memest.from_onnx.reading.facts import Contradiction, Fact, Facts, text
from memest.from_onnx.reading.subgraph import ProgramNode
from memest.from_onnx.shapes.trace import Trace
from memest.notes import Text, deciding


@dataclass
class Refit:
    """Corrects a walk at new input sizes, by comparing it with the walk at the sizes of the export."""

    exported: Trace
    producer: str
    as_it_is: bool  # the file itself is run, not the network that it came from
    assumptions: dict[Text, None]
    # What the shapes, and the spatial sizes, of the tensors so far have turned into.
    _shapes: dict[Shape, Shape] = field(default_factory=dict)
    _sides: dict[Shape, Shape] = field(default_factory=dict)

    def __call__(self, step: ProgramNode, inputs: Facts, trace: Trace) -> tuple[Node, Facts] | None:
        node, was = step.node, self.exported.facts
        if not inputs or trace.outer or not all(name in was for name in (*node.inputs, *node.outputs)):
            return None
        old, new, result = was[node.inputs[0]].shape, inputs[0].shape, was[node.outputs[0]].shape
        if old != new and len(old) == len(new):
            self._shapes[old], self._sides[old[2:]] = new, new[2:]
        if node.op in ("AveragePool", "MaxPool") and old[2:] != new[2:] and self._was_adaptive(node, old):
            return self._pool(node, inputs[0], new[:2] + result[2:])
        if self.as_it_is or node.op not in ("Reshape", "Resize") or not self.exported.live.get(node.inputs[0]):
            return None
        target, old_target = inputs[-1].value, was[node.inputs[-1]].value
        if target is None or old_target is None or inputs[-1].dtype != "int64":
            return None
        if node.op == "Resize":
            frozen = target.tolist()[2 - len(old) :] == old_target.tolist()[2 - len(old) :]
            shape = self._resized(old, new, result) if frozen else None
        else:
            shape = self._reshaped(old, new, result, target.tolist()) if old != new else None
        if shape is None:
            return None
        self.assumptions[
            deciding(
                f"{node.op} nodes hold the sizes of the export. They are assumed to follow the input, as in the "
                "original network. Export at this size to be sure.",
                "activations",
            )
        ] = None
        return node, (Fact(shape, inputs[0].dtype),)

    def _was_adaptive(self, node: Node, exported_input: Shape) -> bool:
        window = node.attributes["kernel_shape"]
        if set(window) == {1} == set(node.attributes.get("strides", (1,))):
            return True  # nobody writes a pooling that does nothing
        if "namespace" in node.metadata:
            return "adaptive" in "/".join(node.metadata["namespace"].lower().split("/")[-2:])
        if self.producer != "pytorch":
            return False
        # TorchScript writes the padding of every true AvgPool, and a global max as one window.
        return "pads" not in node.attributes if node.op == "AveragePool" else window == exported_input[2:]

    def _pool(self, node: Node, x: Fact, shape: Shape) -> tuple[Node, Facts]:
        if self.as_it_is:
            raise Contradiction(
                "it was adaptive pooling, but the export froze it at one size, and ONNX Runtime runs the file as it is"
            )
        self.assumptions[
            deciding(
                f"'{node.name}' is assumed to be adaptive pooling to {text(shape[2:])}, exported as a fixed window. "
                "Export at this size to be sure.",
                size=byte_size(shape, x.dtype),
            )
        ] = None
        outputs = (Fact(shape, x.dtype), Fact(shape, "int64"))[: len(node.outputs)]
        return replace(node, attributes={**node.attributes, "adaptive": True}), outputs

    def _resized(self, old: Shape, new: Shape, result: Shape) -> Shape | None:
        """To the size of an earlier tensor, as in `interpolate(x, size=skip.shape[2:])`, or by a whole factor."""
        if result[2:] in self._sides:
            return new[:2] + self._sides[result[2:]]
        if old != new and all(old) and all(after % before == 0 for before, after in zip(old, result)):
            return tuple(size * after // before for size, before, after in zip(new, old, result))
        return None

    def _reshaped(self, old: Shape, new: Shape, result: Shape, target: list[int]) -> Shape | None:
        """Only where there is no doubt: the changed axes pass through whole, or an earlier shape comes back."""
        shape = _passed_through(old, new, result) or self._shapes.get(result)
        if not shape or prod(shape) != prod(new) or len(shape) != len(target):
            return None
        agrees = all(wanted in (size, 0, -1) for wanted, size in zip(target, shape))
        return None if agrees or any(wanted not in (size, 0, -1) for wanted, size in zip(target, result)) else shape


def _passed_through(old: Shape, new: Shape, result: Shape) -> Shape | None:
    if len(old) != len(new):
        return None
    places = {span: axis for axis, span in enumerate(zip(accumulate(result, mul, initial=1), result))}
    sizes = list(result)
    for span, size in zip(zip(accumulate(old, mul, initial=1), old), new):
        if size != span[1]:
            if span not in places:
                return None
            sizes[places[span]] = size
    return tuple(sizes)
