"""Tells whether a graph can be trained, and which tensors are its key/value cache."""

from __future__ import annotations

import re

from memest.from_onnx.graph import is_float
from memest.from_onnx.reading.program import Program

_QUANTIZED = re.compile(r"^(Q[A-Z]|Quantize|Dequantize|DynamicQuantize)|Integer|NBits|Bnb4|FpQ4|Quantized")
# For fused attention: which inputs hold the past, and which outputs the present.
_CACHE_PLACES = {
    ("", "Attention"): ((4, 5), (1, 2)),
    ("com.microsoft", "Attention"): ((4,), (1,)),
    ("com.microsoft", "DecoderMaskedMultiHeadAttention"): ((5, 6), (1, 2)),
    ("com.microsoft", "GroupQueryAttention"): ((3, 4), (1, 2)),
    ("com.microsoft", "MultiHeadAttention"): ((6, 7), (1, 2)),
    ("", "TensorScatter"): ((0,), (0,)),
}
_CACHE_NAME = re.compile(r"(?i)^(past|present)|(key|value|kv?|v)_cache")


def why_untrainable(program: Program, cache: tuple[str, ...]) -> str | None:
    ops = sorted({(node.op, node.domain) for node in program.main.all_nodes()})
    if quantized := [op for op, domain in ops if domain in ("", "com.microsoft") and _QUANTIZED.search(op)]:
        return f"it is quantized ({', '.join(quantized[:3])})"
    if classical := [op for op, domain in ops if domain == "ai.onnx.ml"]:
        return f"it is a classical model, which has no gradients ({', '.join(classical[:3])})"
    if set(cache) & set(program.main.inputs):
        return "it is one step of a decoder, with a key/value cache"
    if program.outputs and all(each.dtype and not is_float(each.dtype) for each in program.outputs):
        return "none of its outputs is floating point"
    return None


def kv_cache(program: Program) -> tuple[str, ...]:
    """Inputs and outputs that fused attention uses as its cache, that Concat extends, or that are named so."""
    ends = [each for each in (*program.inputs, *program.outputs) if len(each.dims or "...") >= 3]
    found = {each.name for each in ends if _CACHE_NAME.search(each.name)}
    inputs, outputs = set(program.main.inputs), set(program.main.outputs)
    nodes = list(program.main.all_nodes())
    attends = any(node.op == "Softmax" for node in nodes)
    for node in nodes:
        if places := _CACHE_PLACES.get((node.domain, node.op)):
            found.update(name for index, name in enumerate(node.inputs) if index in places[0])
            found.update(name for index, name in enumerate(node.outputs) if index in places[1])
        elif attends and node.op == "Concat" and inputs & {*node.inputs[:1]} and outputs & {*node.outputs}:
            found.update((node.inputs[0], *node.outputs))
    return tuple(dict.fromkeys(each.name for each in ends if each.name in found))
