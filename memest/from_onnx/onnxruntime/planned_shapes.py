"""What ONNX Runtime knows of each shape when it plans, which is before it has seen an input.

It folds a Shape node, or turns MatMul into Gemm, only where every size is a number. It lets two tensors share a
buffer only where every size is a number or a name such as "batch", and the names are the same.
"""

from __future__ import annotations

from collections.abc import Mapping

from memest.from_onnx.graph import RECURRENT, Declared, Graph, Node

# The axes whose sizes are no numbers, with their names; None where it isn't even known which those axes are.
Foresight = tuple[tuple[int, str], ...] | None
FIXED: Foresight = ()
NAMELESS = ""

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


def is_foreseen(foresight: Foresight) -> bool:
    """Whether every size is a number or a name."""
    return foresight is not None and all(name != NAMELESS for _, name in foresight)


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
    # A Concat takes a name from any of its pieces. Broadcasting can't, since a nameless size may be the larger one.
    free = sorted(filter(None, operands), key=is_foreseen, reverse=node.op == "Concat")
    if not free:
        return FIXED
    names = free[0]
    # ONNX does no arithmetic on a name.
    if _computes_with(node, graph, [axis for axis, _ in names]):
        return tuple((axis, NAMELESS) for axis, _ in names)
    target = graph.tensors[node.inputs[-1]].value if node.op == "Reshape" else None
    divides = target is not None and -1 in target and 0 not in target
    return None if divides or (node.op in WINDOWED and names[-1][0] > 1) else names


def _computes_with(node: Node, graph: Graph, axes: list[int]) -> bool:
    """Tile and Resize lose a name even where they multiply that size by 1."""
    shape = graph.tensors[node.inputs[0]].shape
    if node.op == "Flatten":
        return shape[0] != graph.tensors[node.outputs[0]].shape[0] or len(axes) > 1
    if node.op == "Concat":
        return node.attributes["axis"] % len(shape) == 0 and 0 in axes
    return node.op in ("Tile", "Upsample") or (node.op == "Resize" and not any(node.inputs[3:]))
