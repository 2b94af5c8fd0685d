"""Restates what runtimes accept beyond the standard, so that onnx's own shape rules take it."""

from __future__ import annotations

from dataclasses import replace

from memest.from_onnx.reading.facts import Fact, Facts, Operator, known

# ONNX Runtime's operators that have a standard one's shapes: its name and opset, and how many inputs it takes.
_STANDARD = {
    "FusedConv": ("Conv", 11, 3),
    "FusedGemm": ("Gemm", 13, 3),
    "QuantizeLinear": ("QuantizeLinear", 21, 3),
    "DequantizeLinear": ("DequantizeLinear", 21, 3),
    "GatherND": ("GatherND", 13, 2),
    "GridSample": ("GridSample", 16, 2),
    "Trilu": ("Trilu", 14, 2),
    "DynamicQuantizeMatMul": ("MatMul", 13, 2),
    "MatMulIntegerToFloat": ("MatMul", 13, 2),
}
# ONNX Runtime runs these in the default domain before the opset that brought them.
_STANDARD_SINCE = {"LayerNormalization": 17, "MeanVarianceNormalization": 9, "ThresholdedRelu": 10}
# It also runs these elementwise operators, which never became standard.
_KEEP_THE_SHAPE = ("Affine", "ImageScaler", "ParametricSoftplus", "Scale", "ScaledTanh")


def standardized(operator: Operator, inputs: Facts) -> tuple[Operator, Facts]:
    op = operator.op
    if operator.domain == "com.microsoft" and op in _STANDARD:
        name, version, count = _STANDARD[op]
        if name == "MatMul":  # the product has its scale's dtype
            inputs = tuple(Fact(fact.shape, inputs[2].dtype) for fact in inputs)
        protos = tuple(proto for proto in operator.protos if not proto.name.startswith("activation"))
        return replace(operator, op=name, domain="", version=version, protos=protos), inputs[:count]
    if not operator.domain and operator.version < _STANDARD_SINCE.get(op, 0):
        protos = operator.protos if op == "LayerNormalization" else ()
        return replace(operator, version=_STANDARD_SINCE[op], protos=protos), inputs
    if not operator.domain and op in _KEEP_THE_SHAPE:
        return replace(operator, op="Identity", protos=()), inputs
    if op == "Range":  # [n] for a scalar
        return operator, tuple(fact._replace(shape=()) if fact.size == 1 else fact for fact in inputs)
    if op == "Pad" and len(inputs) == 4 and inputs[3].value is not None:  # axes in int32
        return operator, (*inputs[:3], known(inputs[3].value, "int64"))
    if op in ("STFT", "DFT") and len(inputs[0].shape) == 2:  # a real signal without its last axis
        return operator, (Fact((*inputs[0].shape, 1), inputs[0].dtype), *inputs[1:])
    return operator, inputs
