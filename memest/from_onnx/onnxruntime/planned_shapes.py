"""What ONNX Runtime knows of each shape when it plans, which is before it has seen an input.

It folds a Shape node, or turns MatMul into Gemm, only where every size is a number. It lets two tensors share a
buffer only where every size is a number or a name such as "batch", and the names are the same.
"""

from __future__ import annotations

from collections.abc import Mapping

from memest.from_onnx.graph import RECURRENT, Declared, Graph, Node

# The axes whose sizes are names, with those names; None where some size is neither a number nor a name.
Foresight = tuple[tuple[int, str], ...] | None
FIXED: Foresight = ()

# The inputs whose values, and not just their shapes, settle the shape of the output.
SHAPE_OPERANDS = {
    **dict.fromkeys(("ConstantOfShape", "Range"), slice(0, None)),
    **dict.fromkeys(("Expand", "Reshape", "Resize", "Slice", "Split", "Tile", "TopK", "Upsample"), slice(1, None)),
    **dict.fromkeys(("Pad", "OneHot"), slice(1, 2)),
}
DATA_DEPENDENT = {"Compress", "NonMaxSuppression", "NonZero", "Unique"}
WINDOWED = {"AveragePool", "Conv", "ConvInteger", "ConvTranspose", "MaxPool", "QLinearConv"}


def foresee(graph: Graph, captured: Mapping[str, Foresight]) -> dict[str, Foresight]:
    """From the shapes that the file declares, and past those as far as ONNX's shape inference gets.

    For a body, `captured` holds what is known of the outer tensors that it reads, apart from constants.
    """
    stated = {each.name: _stated(each) for each in graph.declared}
    known = dict.fromkeys(graph.tensors, FIXED) | {name: stated.get(name) for name in graph.inputs}
    known.update(captured)
    varying = {*graph.inputs, *captured}  # tensors whose values can't be folded into constants
    for node in graph.nodes:
        inferred = _inferred(node, graph, known, varying)
        for name in node.outputs:
            known[name] = inferred if inferred == FIXED or stated.get(name) is None else stated[name]
        reads_shape = node.op in ("Shape", "Size")
        if known[node.inputs[0]] != FIXED if reads_shape else not varying.isdisjoint(node.inputs):
            varying.update(filter(None, node.outputs))
    return known


def _stated(declared: Declared) -> Foresight:
    if declared.dims is None or None in declared.dims:
        return None
    return tuple((axis, dim) for axis, dim in enumerate(declared.dims) if isinstance(dim, str))


def _inferred(node: Node, graph: Graph, known: dict[str, Foresight], varying: set[str]) -> Foresight:
    if node.op in ("Shape", "Size"):
        return FIXED
    operands = [known[name] for name in node.inputs[: 1 if node.op in RECURRENT else None] if name]
    steered = not varying.isdisjoint(node.inputs[SHAPE_OPERANDS.get(node.op, slice(0))])
    if None in operands or steered or node.op in DATA_DEPENDENT:
        return None
    if not (names := next(filter(None, operands), FIXED)):
        return FIXED
    # ONNX does no arithmetic on a name.
    target = graph.tensors[node.inputs[-1]].value if node.op == "Reshape" else None
    divides = target is not None and -1 in target and 0 not in target
    return None if divides or (node.op in WINDOWED and names[-1][0] > 1) else names
