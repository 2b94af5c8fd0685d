"""Turns the protobuf into plain nodes, once for each model: sorted, uniquely named, with local functions inlined.

Protobuf hands over a string that is not UTF-8 as bytes, so every name goes through `str` or an f-string.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from sys import intern
from typing import Any, Literal, NamedTuple

import numpy as np
import onnx
from onnx import AttributeProto

from memest.errors import ModelError
from memest.from_onnx.graph import Declared, Node, Tensor, is_float
from memest.from_onnx.reading.declarations import declared
from memest.from_onnx.reading.facts import DTYPE_NAMES, Fact, Operator, is_small
from memest.from_onnx.reading.limits import MAX_RANK
from memest.from_onnx.reading.loop_invariants import without_invariants
from memest.from_onnx.reading.running_order import Functions, check_size, in_running_order
from memest.from_onnx.reading.stored_values import Store
from memest.from_onnx.reading.subgraph import ProgramNode, Subgraph
from memest.from_onnx.reading.weights_as_inputs import weights_among_inputs

_CONSTANT_DTYPES = {"value_int": "int64", "value_float": "float32", "value_string": "object"}
_NO_BODIES: Mapping[str, Subgraph] = {}


class _Scope(NamedTuple):
    names: MutableMapping[str, str]  # the file's tensor names to unique ones
    opsets: Mapping[str, int]
    prefix: str = ""  # inside a function: the calling node
    arguments: Mapping[str, AttributeProto] = {}
    metadata: Mapping[str, str] = {}

    def nested(self) -> _Scope:
        return self._replace(names=ChainMap({}, self.names))


class Program:
    def __init__(self, model: onnx.ModelProto, store: Store) -> None:
        graph = model.graph
        self.store, self.producer = store, str(model.producer_name)
        self.metadata = _properties([*model.metadata_props, *graph.metadata_props])
        self.opsets = {"": 1} | _opsets(model.opset_import)
        self.tensor_metadata: dict[str, Mapping[str, str]] = {}
        self.value_info: dict[str, bytes] = {}  # serialized, because one message keeps its whole model in memory
        self._functions: Functions = {(f.domain, f.name, f.overload): f for f in model.functions}
        self._operators: dict[tuple[Any, ...], Operator] = {}
        self._facts: dict[bytes, Fact] = {}
        self._tensor_names: dict[str, int] = {}
        self._node_names: dict[str, int] = {}
        self._weights_in_nodes = not any(is_float(DTYPE_NAMES[t.data_type]) for t in graph.initializer)

        check_size(graph, self._functions)
        self.main = self._subgraph(graph, _Scope({"": ""}, self.opsets))
        self.inputs = tuple(map(self.declaration, self.main.inputs))
        self.outputs = tuple(map(declared, graph.output))
        self._tensor_names.clear()
        self._node_names.clear()

    def declaration(self, tensor: str) -> Declared:
        """Of a tensor in `value_info`."""
        return declared(onnx.ValueInfoProto.FromString(self.value_info[tensor]))

    def _subgraph(self, graph: onnx.GraphProto, scope: _Scope) -> Subgraph:
        subgraph = Subgraph()
        sparse = [_dense(tensor) for tensor in graph.sparse_initializer]
        weights = {proto.name: proto for proto in [*weights_among_inputs(graph), *graph.initializer, *sparse]}
        for name, proto in weights.items():
            self._store(subgraph, self._define(name, scope), proto, "initializer")
        # Old files list their weights as inputs too.
        fed = dict.fromkeys(value.name for value in graph.input if value.name not in weights)
        subgraph.inputs = tuple(self._define(name, scope) for name in fed)
        self._add_nodes(subgraph, graph.node, scope)
        subgraph.outputs = _look_up([value.name for value in graph.output], scope, "The graph's output")

        for value in [*graph.value_info, *graph.output, *graph.input]:
            if name := scope.names.get(value.name, ""):
                self.value_info[name] = value.SerializeToString()
                if value.metadata_props:
                    self.tensor_metadata[name] = _properties(value.metadata_props)
        for name in subgraph.stored.keys() & self.tensor_metadata.keys():
            subgraph.stored[name].metadata = self.tensor_metadata[name]

        reads = {step.node.name: _reads(step) for step in subgraph.steps}
        subgraph.steps = in_running_order(subgraph.steps, reads)
        own = {"", *subgraph.inputs, *subgraph.stored, *(name for step in subgraph.steps for name in step.node.outputs)}
        subgraph.captured = tuple(sorted(set(subgraph.outputs).union(*reads.values()) - own))
        return subgraph

    def _define(self, name: str, scope: _Scope) -> str:
        scope.names[name] = _unique(f"{scope.prefix}{name}", self._tensor_names)
        return scope.names[name]

    def _add_nodes(
        self, subgraph: Subgraph, nodes: Sequence[onnx.NodeProto], scope: _Scope, results: Mapping[str, str] = {}
    ) -> None:
        """`results` binds a function's outputs to its caller's names."""
        outputs = [node.output[:] for node in nodes]
        made = [name for names in outputs for name in names if name]
        if len(set(made)) < len(made):
            twice = next(name for name, after in zip(sorted(made), sorted(made)[1:]) if name == after)
            raise ModelError(f"Two nodes write the tensor '{twice}', so the model is damaged. Export it again.")
        for name in made:
            scope.names[name] = results.get(name) or self._define(name, scope)
        for proto, names in zip(nodes, outputs):
            self._add_node(subgraph, proto, tuple([scope.names[name] for name in names]), scope)

    def _add_node(self, subgraph: Subgraph, proto: onnx.NodeProto, outputs: tuple[str, ...], scope: _Scope) -> None:
        op, domain = intern(str(proto.op_type)), _domain(proto.domain)
        name = _unique(scope.prefix + str(proto.name or f"{op}_{len(self._node_names)}"), self._node_names)
        attributes = _bind(proto.attribute, scope.arguments) if scope.prefix else proto.attribute[:]
        if op == "Constant" and not domain:
            return self._add_constant(subgraph, name, outputs[0], attributes[0])
        inputs = _look_up(proto.input, scope, name)
        metadata = {**scope.metadata, **_properties(proto.metadata_props)} if proto.metadata_props else scope.metadata
        if self._functions and (function := self._functions.get((proto.domain, op, proto.overload))):
            names = dict.fromkeys(["", *function.input], "") | dict(zip(function.input, inputs))
            arguments = {a.name: a for a in [*function.attribute_proto, *attributes]}
            inner = _Scope(names, {**scope.opsets, **_opsets(function.opset_import)}, f"{name}/", arguments, metadata)
            return self._inline(subgraph, function, inner, outputs)
        bodies = {str(a.name): self._subgraph(a.g, scope.nested()) for a in attributes if a.type == a.GRAPH}
        if bodies:
            attributes = [a for a in attributes if a.name not in bodies]
        operator = self._operator(op, domain, scope.opsets.get(domain, 1), attributes, tuple(map(bool, outputs)))
        if op == "ConstantOfShape" and self._add_filled_weight(subgraph, inputs[0], outputs[0], operator):
            return None
        node = Node(name, op, inputs, outputs, operator.attributes, domain, metadata)
        step = ProgramNode(node, operator, bodies or _NO_BODIES)
        is_loop = "body" in bodies and not domain and (op == "Loop" or (op == "Scan" and operator.version >= 9))
        return subgraph.steps.extend(without_invariants(step, self._identity) if is_loop else (step,))

    def _identity(self, source: str, name: str) -> ProgramNode:
        node = Node(_unique(f"{name}/Identity", self._node_names), "Identity", (source,), (name,))
        return ProgramNode(node, self._operator("Identity", "", self.opsets[""], [], (True,)), {})

    def _inline(
        self, subgraph: Subgraph, function: onnx.FunctionProto, scope: _Scope, outputs: tuple[str, ...]
    ) -> None:
        self._add_nodes(subgraph, function.node, scope, dict(zip(function.output, outputs)))
        for result, output in zip(_look_up(function.output, scope, function.name), outputs):
            if output and result != output:  # an input handed straight back
                subgraph.steps.append(self._identity(result, output))

    def _operator(
        self, op: str, domain: str, version: int, attributes: Sequence[AttributeProto], outputs: tuple[bool, ...]
    ) -> Operator:
        key = (op, domain, version, outputs, *[a.SerializeToString() for a in attributes])
        if key not in self._operators:
            values = {str(a.name): self._plain(onnx.helper.get_attribute_value(a)) for a in attributes}
            copies = tuple(map(AttributeProto.FromString, key[4:]))  # the memo must not keep the model alive
            self._operators[key] = Operator(op, domain, version, values, copies, outputs)
        return self._operators[key]

    def _plain(self, value: Any) -> Any:
        if isinstance(value, list):
            are_numbers = value and isinstance(value[0], int | float)  # a forest of trees has millions
            return tuple(value if are_numbers else map(self._plain, value))
        if isinstance(value, bytes):
            return value.decode(errors="replace")
        if isinstance(value, onnx.TensorProto):
            return self.store.decode(value)
        return value if isinstance(value, int | float) else None

    def _add_constant(self, subgraph: Subgraph, node: str, name: str, attribute: AttributeProto) -> None:
        if attribute.name == "value":
            proto = attribute.t
        elif attribute.name == "sparse_value":
            proto = _dense(attribute.sparse_tensor)
        else:
            dtype = _CONSTANT_DTYPES[attribute.name.removesuffix("s")]
            proto = onnx.numpy_helper.from_array(np.array(onnx.helper.get_attribute_value(attribute), dtype))
        tensor = self._store(subgraph, name, proto, "constant")
        tensor.constant_node = node
        is_weight = self._weights_in_nodes and is_float(tensor.dtype) and any(size > 1 for size in tensor.shape)
        if is_weight or (tensor.value is None and not is_small(tensor.shape, tensor.dtype)):
            tensor.origin = "initializer"

    def _add_filled_weight(self, subgraph: Subgraph, shape: str, name: str, operator: Operator) -> bool:
        """Weightless test models make their weights with ConstantOfShape. PyTorch makes masks and states with it."""
        fill, source = operator.attributes.get("value", np.zeros(1, "float32")), subgraph.stored.get(shape)
        if self.producer == "pytorch" or not source or source.value is None or source.origin != "initializer":
            return False
        if not is_float(fill.dtype.name) or source.value.ndim != 1 or source.dtype != "int64":
            return False
        fact = subgraph.facts[name] = Fact(_checked(source.value.tolist()), fill.dtype.name)
        subgraph.stored[name] = Tensor(name, fact.shape, fact.dtype, "initializer")
        self.store.fills[name] = fill.reshape(()), fact.shape
        return True

    def _store(
        self, subgraph: Subgraph, name: str, proto: onnx.TensorProto, origin: Literal["initializer", "constant"]
    ) -> Tensor:
        shape, dtype = _checked(proto.dims[:]), DTYPE_NAMES[proto.data_type]
        fact = self._small_fact(proto, shape, dtype) if is_small(shape, dtype) else Fact(shape, dtype)
        self.store.add(name, proto)
        subgraph.facts[name] = fact
        subgraph.stored[name] = Tensor(name, shape, dtype, origin, value=fact.value)
        return subgraph.stored[name]

    def _small_fact(self, proto: onnx.TensorProto, shape: tuple[int, ...], dtype: str) -> Fact:
        """Thousands of Constant nodes hold the same few values."""
        if (key := proto.SerializeToString()) not in self._facts:
            value = self.store.decode(proto)
            self._facts[key] = Fact(shape, dtype, None if value is None else value.tobytes())
        return self._facts[key]


def _checked(dims: Sequence[int]) -> tuple[int, ...]:
    if len(dims) > MAX_RANK or (dims and min(dims) < 0):
        raise ValueError(f"a stored tensor has the shape {list(dims[: MAX_RANK + 1])}")
    return tuple(dims)


def _dense(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
    """Runtimes expand a sparse tensor as they load it, so its dense shape is what counts."""
    return onnx.TensorProto(name=sparse.values.name, dims=sparse.dims, data_type=sparse.values.data_type)


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else str(name)


def _opsets(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {_domain(opset.domain): opset.version for opset in imports}


def _properties(entries: Iterable[onnx.StringStringEntryProto]) -> dict[str, str]:
    return {str(entry.key): str(entry.value) for entry in entries}


def _unique(name: str, taken: dict[str, int]) -> str:
    unique = name
    while unique in taken:
        taken[name] += 1
        unique = f"{name}_{taken[name]}"
    taken[unique] = 0
    return unique


def _look_up(names: Iterable[str], scope: _Scope, reader: str) -> tuple[str, ...]:
    try:
        return tuple([scope.names[name] for name in names])
    except KeyError as missing:
        raise ModelError(
            f"{reader} reads the tensor {missing}, which nothing makes, so the model is damaged. Export it again."
        ) from None


def _bind(attributes: Iterable[AttributeProto], arguments: Mapping[str, AttributeProto]) -> list[AttributeProto]:
    """A function's attributes, with references to the caller's filled in."""
    bound = []
    for attribute in attributes:
        if not attribute.ref_attr_name:
            bound.append(attribute)
        elif attribute.ref_attr_name in arguments:
            bound.append(AttributeProto.FromString(arguments[attribute.ref_attr_name].SerializeToString()))
            bound[-1].name = attribute.name
    return bound


def _reads(step: ProgramNode) -> tuple[str, ...]:
    if not step.bodies:
        return step.node.inputs
    return (*step.node.inputs, *(name for body in step.bodies.values() for name in body.captured))
