"""Tells what can run or train a graph, and which tensors are its key/value cache."""

from __future__ import annotations

import re

from memest.from_onnx.graph import RECURRENT, Node, is_float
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
_KEYS_OR_VALUES = re.compile(r"(?i)key|value|(^|[^a-z])(kv?|v)([^a-z]|$)")


def needs_onnxruntime(program: Program) -> str:
    """The operators for which PyTorch has nothing alike, or an empty string."""
    nodes = program.main.all_nodes()
    found = {
        node.op
        for node in nodes
        if node.domain in ("com.microsoft", "ai.onnx.ml") or (not node.domain and _QUANTIZED.search(node.op))
    }
    return ", ".join(sorted(found)[:3])


def is_for_one_cpu(program: Program) -> bool:
    return any(node.domain == "com.microsoft.nchwc" for node in program.main.all_nodes())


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
    inputs, outputs = set(program.main.inputs), set(program.main.outputs)
    nodes = list(program.main.all_nodes())
    attends = _attends(program, nodes)
    named = _KEYS_OR_VALUES if not attends or any(node.op in RECURRENT for node in nodes) else _CACHE_NAME
    found = {each.name for each in ends if _CACHE_NAME.search(each.name) and named.search(each.name)}
    for node in nodes:
        if places := _CACHE_PLACES.get((node.domain, node.op)):
            found.update(name for index, name in enumerate(node.inputs) if index in places[0])
            found.update(name for index, name in enumerate(node.outputs) if index in places[1])
        elif attends and node.op == "Concat" and inputs & {*node.inputs[:1]} and outputs & {*node.outputs}:
            found.update((node.inputs[0], *node.outputs))
    return tuple(dict.fromkeys(each.name for each in ends if each.name in found))


def _attends(program: Program, nodes: list[Node]) -> bool:
    """Attention multiplies two activations, where a classifier's softmax follows a product with weights."""
    stored = {name for subgraph in program.main.with_nested() for name in subgraph.stored}
    has_product = any(node.op.endswith(("MatMul", "Einsum")) and stored.isdisjoint(node.inputs) for node in nodes)
    return has_product and any(node.op == "Softmax" for node in nodes)
