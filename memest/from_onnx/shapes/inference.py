"""Infers one node's outputs from its inputs, with memest's rule, else onnx's, else onnx-shape-inference's."""

from __future__ import annotations

import re
from functools import lru_cache

import onnx

from memest.from_onnx.graph import is_float
from memest.from_onnx.reading.facts import (
    DTYPE_CODES,
    DTYPE_NAMES,
    MALFORMED,
    MEMO_SIZE,
    NOTHING,
    Contradiction,
    Fact,
    Facts,
    Operator,
    text,
)
from memest.from_onnx.reading.limits import MAX_RANK
from memest.from_onnx.shapes import classical
from memest.from_onnx.shapes.contradictions import CHECKS
from memest.from_onnx.shapes.dialects import standardized
from memest.from_onnx.shapes.rules import RULES
from memest.from_onnx.shapes.small_values import ELEMENTWISE, with_values

_RUNTIME_DOMAINS = ("", "ai.onnx.ml", "com.microsoft")
_SHAPE_IGNORES_VALUES = ELEMENTWISE | {"Cast", "Concat", "Gather", "Shape", "Transpose", "Conv", "Gemm", "MatMul"}
_SIZED_BY_A_LIST = ("Reshape", "Expand", "ConstantOfShape")  # onnx would make an axis for each entry
_MAX_FLOAT_ARGUMENT = 16  # scales and limits may set a shape; a longer float tensor is a weight


class Undetermined(Exception):
    """No rule gives the outputs' shapes. `dtypes` holds what is known of them, or is None for an unknown operator."""

    def __init__(self, dtypes: tuple[str, ...] | None) -> None:
        self.dtypes = dtypes


@lru_cache(MEMO_SIZE)
def infer(operator: Operator, inputs: Facts) -> Facts:
    ours = operator.domain in _RUNTIME_DOMAINS
    try:
        if ours and operator.op in CHECKS and operator.version > (6 if not operator.domain else 0):
            CHECKS[operator.op](*inputs, **operator.attributes)
        rules = classical.RULES if operator.domain == "ai.onnx.ml" else RULES
        if ours and operator.op in rules and (outputs := rules[operator.op](*inputs, **operator.attributes)):
            return _sane(operator, outputs[: len(operator.outputs)])
        if operator.op in _SIZED_BY_A_LIST and operator.version > 4 and inputs[-1].size > MAX_RANK:
            raise Contradiction(f"its output would have more than {MAX_RANK} axes, which is memest's limit")
        standard, arguments = standardized(operator, inputs)
        outputs = _from_libraries(standard, tuple(_essence(standard, fact) for fact in arguments))
        return with_values(operator, inputs, outputs)
    except MALFORMED as error:
        raise Contradiction(f"it can't take {_listed(inputs)} ({error})") from None


def _essence(operator: Operator, fact: Fact) -> Fact:
    """Drops the values that can't change a shape, so that more nodes share one answer."""
    is_weight = is_float(fact.dtype) and fact.size > _MAX_FLOAT_ARGUMENT
    ignored = fact.dtype and (is_weight or operator.op in _SHAPE_IGNORES_VALUES)
    return Fact(fact.shape, fact.dtype, None if ignored else fact.data)


@lru_cache(MEMO_SIZE)
def _from_libraries(operator: Operator, inputs: Facts) -> Facts:
    node = onnx.NodeProto(
        op_type=operator.op,
        domain=operator.domain,
        attribute=operator.protos,
        input=[f"in{i}" if fact.dtype else "" for i, fact in enumerate(inputs)],
        output=[f"out{i}" if wanted else "" for i, wanted in enumerate(operator.outputs)],
    )
    types = {name: _type(fact.shape, fact.dtype) for name, fact in zip(node.input, inputs) if name}
    data = {
        name: onnx.numpy_helper.from_array(fact.value, name)
        for name, fact in zip(node.input, inputs)
        if fact.value is not None
    }
    found, refusal, schema = {}, None, _schema(operator)
    if schema:
        opsets = [onnx.helper.make_opsetid(operator.domain, operator.version)]
        try:
            found = onnx.shape_inference.infer_node_outputs(schema, node, types, data, opset_imports=opsets)
        except onnx.shape_inference.InferenceError as error:
            raise Contradiction(f"it can't take {_listed(inputs)} ({_reason(error)})") from None
        except onnx.checker.ValidationError as error:  # exporters bend the rules on dtypes and attributes
            refusal = _reason(error)
    # Where onnx gave up for want of a value, so would the second library, after a slow import.
    lacks_value = found and any(fact.data is None and len(fact.shape) < 2 and "int" in fact.dtype for fact in inputs)
    if (outputs := _concrete(node, found)) is None and operator.domain in _RUNTIME_DOMAINS and not lacks_value:
        second = _from_second_library(node, operator.version, types, data)
        found, outputs = found or second, _concrete(node, second)
    if outputs is not None:
        return _sane(operator, outputs)
    if refusal:
        raise Contradiction(f"it is not valid ONNX ({refusal})")
    dtypes = tuple(
        DTYPE_NAMES.get(found[name].tensor_type.elem_type, "") if name in found else "" for name in node.output
    )
    raise Undetermined(dtypes if schema or any(dtypes) else None)


@lru_cache(MEMO_SIZE)
def _schema(operator: Operator) -> onnx.defs.OpSchema | None:
    if not onnx.defs.has(operator.op, operator.version, operator.domain):
        return None
    schema = onnx.defs.get_schema(operator.op, operator.version, operator.domain)
    # Some operators got their rule only in a later opset.
    return (
        schema if schema.has_type_and_shape_inference_function else onnx.defs.get_schema(operator.op, operator.domain)
    )


def _from_second_library(
    node: onnx.NodeProto, version: int, types: dict[str, onnx.TypeProto], data: dict[str, onnx.TensorProto]
) -> dict[str, onnx.TypeProto]:
    import logging

    import onnx_ir
    import onnx_shape_inference

    for library in ("onnx_ir.serde", "onnx_shape_inference"):  # what they would warn of, memest reports itself
        logging.getLogger(library).setLevel(logging.ERROR)
    graph = onnx.GraphProto(
        node=[node],
        input=[onnx.ValueInfoProto(name=name, type=kind) for name, kind in types.items() if name not in data],
        initializer=data.values(),
        output=[onnx.ValueInfoProto(name=name) for name in node.output if name],
    )
    opsets = [onnx.helper.make_opsetid(*pair) for pair in {"": 21, node.domain: version}.items()]
    model = onnx_ir.from_proto(onnx.ModelProto(graph=graph, opset_import=opsets, ir_version=onnx.IR_VERSION))
    onnx_shape_inference.infer_symbolic_shapes(model, warn_on_missing=False)
    return {
        value.name: onnx_ir.serde.serialize_value(value).type
        for value in model.graph.outputs
        if value.name and value.type
    }


@lru_cache(MEMO_SIZE)
def _type(shape: tuple[int, ...], dtype: str) -> onnx.TypeProto:
    return onnx.helper.make_tensor_type_proto(DTYPE_CODES[dtype], shape)


def _concrete(node: onnx.NodeProto, types: dict[str, onnx.TypeProto]) -> Facts | None:
    facts = []
    for name in node.output:
        if not name:
            facts.append(NOTHING)
            continue
        if name not in types or not (tensor := types[name].tensor_type).HasField("shape") or not tensor.elem_type:
            return None
        if not all(dim.HasField("dim_value") for dim in tensor.shape.dim):
            return None
        facts.append(Fact(tuple([dim.dim_value for dim in tensor.shape.dim]), DTYPE_NAMES[tensor.elem_type]))
    return tuple(facts)


def _sane(operator: Operator, outputs: Facts) -> Facts:
    if len(outputs) != len(operator.outputs) or not outputs:
        raise Contradiction("it has the wrong number of outputs")
    for fact in outputs:
        if len(fact.shape) > MAX_RANK:
            raise Contradiction(f"its output would have more than {MAX_RANK} axes, which is memest's limit")
        if min(fact.shape, default=0) < 0:
            raise Contradiction(f"its output would be {text(fact.shape)}: its input is too small")
    return outputs


def _listed(inputs: Facts) -> str:
    return " and ".join(text(fact.shape) for fact in inputs[:6] if fact.dtype) or "no input"


def _reason(error: Exception) -> str:
    reason = re.sub(r"\[\w+Error\]|\(op_type:[^)]*\):?", "", str(error)).strip().partition("\n")[0].rstrip(".")
    return re.sub(r"Can't merge shape info.*Dimension=", "they differ on axis ", reason)
