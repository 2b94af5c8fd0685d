"""Tells parameters from buffers, and both from the scalars and shape arithmetic that never reach the GPU."""

from __future__ import annotations

import re
from collections import defaultdict
from math import prod

from memest.from_onnx.graph import Graph, Node, Tensor, is_float
from memest.from_onnx.layers.network import Role
from memest.from_onnx.reading.signature import folded_from, signature_of

# The position from which an operator's inputs are sizes, axes or settings.
_SETTINGS_FROM = {
    **dict.fromkeys(("Shape", "Size", "ConstantOfShape", "Range", "EyeLike"), 0),
    **dict.fromkeys(("RandomUniformLike", "RandomNormalLike"), 0),
    **dict.fromkeys(("Reshape", "Expand", "Slice", "Squeeze", "Unsqueeze", "Split", "Tile", "Pad", "Trilu"), 1),
    **dict.fromkeys(("Resize", "Upsample", "CumSum", "TopK", "Dropout", "OneHot", "CastLike"), 1),
    **{f"Reduce{kind}": 1 for kind in ("Mean", "Sum", "Max", "Min", "Prod", "L1", "L2", "SumSquare", "LogSumExp")},
}
_WEIGHT_POSITIONS = {
    **dict.fromkeys(("Conv", "ConvTranspose", "Gemm", "BatchNormalization", "LayerNormalization"), (1, 2)),
    **dict.fromkeys(("LSTM", "GRU", "RNN"), (1, 2, 3)),
    **dict.fromkeys(("MatMul", "PRelu", "RMSNormalization"), (1,)),
    "GroupNormalization": (1, 2),
}
# What modules customarily register as buffers, where nothing but the name tells.
_BUFFER_NAME = re.compile(r"(^|[._])(running_(mean|var)|inv_freq|mask|mean|std|pe|cos|sin)(_cached?)?$")
_ATTRIBUTE_PATH = re.compile(r"(\w+\.)+[A-Za-z_]\w*")


def find_roles(graph: Graph) -> tuple[dict[str, Role], list[Node]]:
    """The role of each tensor that no layer makes, and the nodes that do work on the GPU."""
    uses: dict[str, list[tuple[str, int]]] = defaultdict(list)
    for node in graph.nodes:
        for position, name in enumerate(node.inputs):
            uses[name].append((node.op, position))
    declared = {path: kind for _, kind, path in signature_of(graph.metadata)}

    def role(tensor: Tensor) -> Role:
        return _stored_role(tensor, uses[tensor.name], declared, graph.producer == "pytorch")

    stored = (tensor for tensor in graph.tensors.values() if tensor.origin in ("initializer", "constant"))
    roles = {tensor.name: role(tensor) for tensor in stored}
    learned = {name for name, kind in roles.items() if kind == "parameter"}
    working = []
    for node in graph.nodes:
        output = graph.tensors.get(node.outputs[0])
        if output is None or output.depends_on_input or node.op.startswith("Random"):
            working.append(node)
        elif _is_own_weight(node, output, roles, uses[output.name]):
            roles[output.name] = role(output)
            if roles[output.name] == "parameter":
                learned.add(output.name)
        elif not learned.isdisjoint(node.inputs[: _SETTINGS_FROM.get(node.op)]):
            learned.update(node.outputs)
            working.append(node)
        elif len(node.outputs) == 1 and _is_host_value(output):
            roles[output.name] = "host"
        else:
            working.append(node)
    return roles, working


def has_parameters(graph: Graph) -> bool:
    plainly = any(t.origin == "initializer" and t.name.endswith(".weight") for t in graph.tensors.values())
    return plainly or "parameter" in find_roles(graph)[0].values()


def _is_own_weight(node: Node, output: Tensor, roles: dict[str, Role], uses: list[tuple[str, int]]) -> bool:
    """A weight that the file fills with a constant, or a vector that the exporter merged with an equal one."""
    if node.op == "Identity":
        return node.inputs[0] in roles and prod(output.shape) == max(output.shape, default=1)
    return node.op == "ConstantOfShape" and is_float(output.dtype) and _in_weight_position(uses, statistics=True)


def _in_weight_position(uses: list[tuple[str, int]], statistics: bool = False) -> bool:
    return any(
        position in _WEIGHT_POSITIONS.get(op, ()) or (statistics and op == "BatchNormalization" and position > 2)
        for op, position in uses
    )


def _is_host_value(tensor: Tensor) -> bool:
    """A scalar, or a list short enough to be a shape, a set of pads or the scales of a resize."""
    size = prod(tensor.shape)
    return size <= 1 or (size <= 16 and tensor.value is not None)


def _stored_role(tensor: Tensor, uses: list[tuple[str, int]], declared: dict[str, str], pytorch: bool) -> Role:
    untrained: Role = "host" if _is_host_value(tensor) else "buffer"
    if stated := tensor.metadata.get("memest.role"):
        return "parameter" if stated == "parameter" else "buffer"
    if not is_float(tensor.dtype) or all(position >= _SETTINGS_FROM.get(op, 99) for op, position in uses):
        return untrained
    if any(op == "BatchNormalization" and position > 2 for op, position in uses):
        return "buffer"
    if tensor.name in declared:
        return "parameter" if declared[tensor.name] == "PARAMETER" else untrained
    if any(declared.get(source) == "PARAMETER" for source in folded_from(tensor.metadata)):
        return "parameter"
    if pytorch and not declared and tensor.constant_node:
        return untrained
    if _in_weight_position(uses):
        return "parameter"
    if declared or _BUFFER_NAME.search(tensor.name):
        return untrained
    # A learned scale has one axis. A folded factor with more is a table, such as the sines of rotary positions.
    if tensor.name.startswith("onnx::Mul_") and sum(size > 1 for size in tensor.shape) > 1:
        return untrained
    is_module_attribute = pytorch and _ATTRIBUTE_PATH.fullmatch(tensor.name)
    return "parameter" if prod(tensor.shape) > 1 or is_module_attribute else untrained
