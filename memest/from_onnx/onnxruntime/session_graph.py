"""The graph as ONNX Runtime holds it while it rewrites it.

Edits apply at once, and the order of execution follows from the order in which nodes were made. That order decides the
peak, which is why this is not layers/draft.py: that editor keeps the order of the file.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

from memest.from_onnx.graph import DTYPE_BITS, Graph, Node, Shape
from memest.from_onnx.onnxruntime.planned_shapes import Foresight, is_foreseen

MICROSOFT = "com.microsoft"
MOST_ROUNDS = 10  # SessionOptions.max_num_graph_transformation_steps


@dataclass(slots=True, eq=False)
class Operation:
    index: int  # the order of creation, which settles the order of execution
    op: str
    inputs: list[str]
    outputs: list[str]
    attributes: Mapping[str, Any]
    domain: str
    source: Node  # the node of the file that it is named after
    on_gpu: bool = True
    bodies: Sequence[SessionGraph] = ()

    @property
    def kernel(self) -> str:
        return f"{self.domain}.{self.op}" if self.domain else self.op


class SessionGraph:
    def __init__(self, graph: Graph, foresight: dict[str, Foresight], outer_constants: Iterable[str] = ()) -> None:
        self.opset, self.idle_constants = graph.opset, graph.idle_constants
        self.inputs, self.outputs = graph.inputs, graph.outputs
        self.tensors = dict(graph.tensors)
        self.constants = {
            name for name, tensor in graph.tensors.items() if tensor.origin in ("initializer", "constant")
        }
        self.constants.update(outer_constants)
        self.foresight = foresight
        self._operations: dict[int, Operation] = {}
        self._maker: dict[str, Operation] = {}
        self._readers: defaultdict[str, list[Operation]] = defaultdict(list)  # once for each input that it is
        self._indices = count()
        for node in graph.nodes:
            self.add(node.op, node.inputs, node.outputs, node, node.attributes, node.domain)

    def __iter__(self) -> Iterator[Operation]:
        """The operations in order of execution, less those that are removed on the way."""
        return (operation for operation in self.execution_order() if operation.index in self._operations)

    def until_settled(self) -> Iterator[None]:
        """Yields for one more round of rewriting as long as the last one changed the number of operations."""
        for _ in range(MOST_ROUNDS):
            before = len(self._operations)
            yield
            if len(self._operations) == before:
                return

    def of_type(self, ops: Container[str]) -> Iterator[Operation]:
        if any(operation.op in ops for operation in self._operations.values()):
            yield from (operation for operation in self if operation.op in ops)

    def execution_order(self) -> list[Operation]:
        """Depth first from the last leaf, taking the newest producer first (graph/graph_viewer.cc)."""
        leaves = (each for each in self._operations.values() if not any(map(self._readers.get, each.outputs)))
        stack = [(leaf, False) for leaf in leaves]
        order, seen = [], set()
        while stack:
            operation, ready = stack.pop()
            if ready:
                order.append(operation)
            elif operation.index not in seen:
                seen.add(operation.index)
                stack.append((operation, True))
                makers = sorted(self._maker[name].index for name in operation.inputs if name in self._maker)
                stack += [(self._operations[index], False) for index in makers if index not in seen]
        return order

    def with_bodies(self) -> Iterator[tuple[SessionGraph, Operation]]:
        """Its operations and those of its bodies, each with the graph that it belongs to."""
        for operation in self.execution_order():
            yield self, operation
            for body in operation.bodies:
                yield from body.with_bodies()

    def shape(self, name: str) -> Shape:
        return self.tensors[name].shape

    def form(self, name: str) -> Hashable:
        """Equal for tensors that ONNX Runtime can tell are of one shape and width; None where it can't tell."""
        tensor, foresight = self.tensors[name], self.foresight[name]
        return (tensor.shape, DTYPE_BITS[tensor.dtype], foresight) if is_foreseen(foresight) else None

    def scalar(self, name: str) -> float | None:
        value = self.tensors[name].value if name in self.constants else None
        return float(value.item()) if value is not None and value.size == 1 else None

    def integers(self, name: str) -> tuple[int, ...] | None:
        value = self.tensors[name].value if name in self.constants else None
        return None if value is None else tuple(map(int, value.flat))

    def readers(self, name: str) -> Sequence[Operation]:
        return self._readers.get(name, ())

    def maker(self, name: str, *ops: str) -> Operation | None:
        """What computes the tensor, if it is one of `ops` or none are named."""
        maker = self._maker.get(name)
        return maker if maker and (not ops or maker.op in ops) else None

    def is_private(self, name: str) -> bool:
        return len(self.readers(name)) == 1 and name not in self.outputs

    def private_maker(self, name: str, *ops: str) -> Operation | None:
        return self.maker(name, *ops) if self.is_private(name) else None

    def only_reader(self, name: str, *ops: str) -> Operation | None:
        return self._readers[name][0] if self.is_private(name) and self._readers[name][0].op in ops else None

    def new_tensor(self, like: str, shape: Shape | None = None) -> str:
        name, model = f"{like}#{len(self.tensors)}", self.tensors[like]
        self.tensors[name] = replace(model, name=name, shape=model.shape if shape is None else shape, value=None)
        self.foresight[name] = self.foresight[like]
        if like in self.constants:
            self.constants.add(name)
        return name

    def add(
        self,
        op: str,
        inputs: Iterable[str],
        outputs: Iterable[str],
        source: Node,
        attributes: Mapping[str, Any] | None = None,
        domain: str = "",
    ) -> Operation:
        added = Operation(next(self._indices), op, list(inputs), list(outputs), attributes or {}, domain, source)
        self._operations[added.index] = added
        self._maker.update((name, added) for name in added.outputs if name)
        for name in filter(None, added.inputs):
            self._readers[name].append(added)
        return added

    def remove(self, operation: Operation) -> None:
        del self._operations[operation.index]
        for name in filter(None, operation.inputs):
            self._readers[name].remove(operation)
        for name in operation.outputs:
            if self._maker.get(name) is operation:
                del self._maker[name]

    def remove_unread(self, names: Iterable[str]) -> None:
        """Removes what computes these tensors if nothing needs them any more, and so on upstream."""
        names = list(names)
        while names:
            maker = self._maker.get(names.pop())
            if maker and not any(self.readers(name) or name in self.outputs for name in maker.outputs):
                self.remove(maker)
                names += maker.inputs

    def fuse(self, last: Operation, op: str, inputs: Iterable[str], domain: str = MICROSOFT, **attributes: Any) -> None:
        """Puts one operation in the place of those that lead from `inputs` to the outputs of `last`."""
        self.add(op, inputs, last.outputs, last.source, attributes, domain)
        self.remove(last)
        self.remove_unread(last.inputs)

    def set_input(self, operation: Operation, position: int, name: str) -> None:
        operation.inputs += [""] * (position + 1 - len(operation.inputs))
        if old := operation.inputs[position]:
            self._readers[old].remove(operation)
        operation.inputs[position] = name
        self._readers[name].append(operation)

    def drop_input(self, operation: Operation, position: int) -> None:
        name, operation.inputs[position] = operation.inputs[position], ""
        self._readers[name].remove(operation)
        self.remove_unread([name])

    def set_output(self, operation: Operation, position: int, name: str) -> None:
        if self._maker.get(old := operation.outputs[position]) is operation:
            del self._maker[old]
        operation.outputs[position] = name
        self._maker[name] = operation

    def redirect(self, old: str, new: str) -> None:
        for reader in self._readers.pop(old, ()):
            reader.inputs[reader.inputs.index(old)] = new
            self._readers[new].append(reader)

    def bypass(self, operation: Operation, kept: str) -> bool:
        """Removes an operation whose first output equals `kept`, unless the graph's outputs need it."""
        output, maker = operation.outputs[0], self.private_maker(kept)
        if output in self.outputs and not maker:
            return False
        self.remove(operation)
        if output in self.outputs and maker:
            self.set_output(maker, maker.outputs.index(kept), output)
        else:
            self.redirect(output, kept)
        self.remove_unread(operation.inputs)
        return True
