"""The fusions that ONNX Runtime applies for its CUDA provider. Each looks upstream from its pattern's last node."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from math import isclose, pi, prod, sqrt

from memest.from_onnx.graph import is_float
from memest.from_onnx.onnxruntime.planned_shapes import FIXED
from memest.from_onnx.onnxruntime.session_graph import Operation, SessionGraph
from memest.from_onnx.onnxruntime.transposes import permutation

Fusion = Callable[[SessionGraph, Operation], None]
# In the order in which they are applied; with the operators that end the pattern.
BASIC: list[tuple[Fusion, tuple[str, ...]]] = []
EXTENDED: list[tuple[Fusion, tuple[str, ...]]] = []


def fusion(level: list[tuple[Fusion, tuple[str, ...]]], *ops: str) -> Callable[[Fusion], Fusion]:
    def register(rule: Fusion) -> Fusion:
        level.append((rule, ops))
        return rule

    return register


def apply(session: SessionGraph, level: list[tuple[Fusion, tuple[str, ...]]]) -> None:
    for rule, ops in level:
        for operation in session.of_type(ops):
            if operation.on_gpu:
                rule(session, operation)


def _either_way(operation: Operation | None) -> tuple[list[str], ...]:
    return (operation.inputs, operation.inputs[::-1]) if operation else ()


def _operand(session: SessionGraph, name: str, op: str, constant: float) -> str | None:
    """x, where the tensor is `x op constant` and has one reader."""
    maker = session.private_maker(name, op)
    for operand, other in _either_way(maker)[: 2 if op in ("Add", "Mul") else 1]:
        if isclose(session.scalar(other) or 0, constant, rel_tol=1e-3):
            return operand
    return None


def _gates(session: SessionGraph, last: Operation) -> Iterator[tuple[str, str]]:
    """(x, gate) for each way to read the Mul as 0.5 * x * (1 + gate)."""
    for first, second in _either_way(last):
        if (gate := _operand(session, second, "Add", 1)) and (x := _operand(session, first, "Mul", 0.5)):
            yield x, gate
        if (half := _operand(session, second, "Mul", 0.5)) and (gate := _operand(session, half, "Add", 1)):
            yield first, gate
        if session.scalar(second) == 0.5:
            for x, factor in _either_way(session.private_maker(first, "Mul")):
                if gate := _operand(session, factor, "Add", 1):
                    yield x, gate


def _split_bias(session: SessionGraph, name: str) -> tuple[str, str] | None:
    """(x, bias), where the tensor is x plus a vector along the last axis."""
    for x, bias in _either_way(session.private_maker(name, "Add")):
        if session.shape(bias) == session.shape(x)[-1:] and len(session.shape(x)) > 1:
            return x, bias
    return None


def _second_input(session: SessionGraph, name: str) -> str:
    return maker.inputs[1] if (maker := session.maker(name)) else ""


def _root_mean_square_of(session: SessionGraph, name: str) -> str | None:
    """x, where the tensor is sqrt(mean(x ** 2) + epsilon)."""
    root = session.private_maker(name, "Sqrt")
    for mean, _ in _either_way(root and session.private_maker(root.inputs[0], "Add")):
        if reduction := session.private_maker(mean, "ReduceMean"):
            return _operand(session, reduction.inputs[0], "Pow", 2)
    return None


def _uncast(session: SessionGraph, name: str) -> str:
    return cast.inputs[0] if (cast := session.maker(name, "Cast")) else name


def _normalized(session: SessionGraph, scaling: Operation | None) -> tuple[str, str] | None:
    """(x, weight), where the Mul gives x / rms(x) * weight."""
    for quotient, weight in _either_way(scaling):
        division = session.private_maker(_uncast(session, quotient), "Div")
        x = division and _root_mean_square_of(session, division.inputs[1])
        if x and division and _uncast(session, x) == _uncast(session, division.inputs[0]):
            return _uncast(session, x), weight
    return None


@fusion(BASIC, "Add")
def gemm(session: SessionGraph, addition: Operation) -> None:
    for name, bias in _either_way(addition):
        if not (product := session.private_maker(name, "MatMul")) or not is_float(session.tensors[name].dtype):
            continue
        x, weight = product.inputs
        *rows, columns = session.shape(name) or (1,)
        if len(session.shape(weight)) != 2:
            continue
        if len(rows) == 1 and session.shape(bias) in ((columns,), (1, columns), (*rows, 1), (*rows, columns)):
            session.fuse(addition, "Gemm", (x, weight, bias), "")
            return
        if session.foresight[x] == FIXED and session.shape(bias) == (columns,):
            flat = session.new_tensor(x, (prod(rows), session.shape(x)[-1]))
            result = session.new_tensor(name, (prod(rows), columns))
            session.add("Reshape", [x], [flat], product.source)
            session.fuse(addition, "Reshape", [result], "")
            session.add("Gemm", (flat, weight, bias), [result], product.source)
            return


@fusion(BASIC, "Mul")
def gelu(session: SessionGraph, last: Operation) -> None:
    for x, gate in _gates(session, last):
        if (erf := session.private_maker(gate, "Erf")) and _operand(session, erf.inputs[0], "Div", sqrt(2)) == x:
            session.fuse(last, "Gelu", [x])
            return


@fusion(BASIC, "Add")
def layer_normalization(session: SessionGraph, last: Operation) -> None:
    for scaled, bias in _either_way(last):
        found = _normalized(session, session.private_maker(scaled, "Mul"))
        if not found or not len(session.shape(bias)) == len(session.shape(found[1])) == 1:
            continue
        if (centring := session.maker(found[0], "Sub")) and session.maker(centring.inputs[1], "ReduceMean"):
            session.fuse(last, "LayerNormalization", (centring.inputs[0], found[1], bias), "")
            return


@fusion(EXTENDED, "Mul")
def root_mean_square_normalization(session: SessionGraph, last: Operation) -> None:
    if (found := _normalized(session, last)) and len(session.shape(found[1])) == 1:
        session.fuse(last, "SimplifiedLayerNormalization", found, "")


def _piece(session: SessionGraph, reader: Operation) -> tuple[int, int, int] | None:
    """(axis, start, end) of what a Gather or a Slice cuts out."""
    shape, operands = session.shape(reader.inputs[0]), [session.integers(name) for name in reader.inputs[1:] if name]
    if not operands or any(operand is None or len(operand) != 1 for operand in operands):
        return None
    values = [operand[0] for operand in operands if operand]
    if reader.op == "Gather":
        axis = reader.attributes.get("axis", 0) % len(shape)
        return axis, values[0] % shape[axis], values[0] % shape[axis] + 1
    start, end, axis, step = (*values, *(0, 1)[len(values) - 2 :])
    axis = reader.attributes.get("moved_axes", range(len(shape)))[axis]
    return (axis, *slice(start, end).indices(shape[axis])[:2]) if step == 1 else None


@fusion(EXTENDED, "Gather", "Slice")
def split(session: SessionGraph, first: Operation) -> None:
    """Gathers and Slices that between them take a whole tensor apart."""
    whole = first.inputs[0]
    cutters = (each for each in session.readers(whole) if each.op in ("Gather", "Slice") and each.inputs[0] == whole)
    if next(cutters) is not first or len(session.shape(whole)) < 2 or not session.form(whole):
        return
    readers = [first, *cutters]
    if not (own := _piece(session, first)):
        return
    pieces = {piece: each for each in readers if (piece := _piece(session, each)) and piece[0] == own[0]}
    axis, cuts = own[0], sorted(pieces)
    starts, ends = [start for _, start, _ in cuts], [end for _, _, end in cuts]
    if len(cuts) < 2 or [0, *ends] != [*starts, session.shape(whole)[axis]]:
        return
    outputs = []
    for reader in (pieces[cut] for cut in cuts):
        outputs += reader.outputs
        session.remove(reader)
        if len(shape := session.shape(outputs[-1])) < len(session.shape(whole)):
            outputs[-1] = session.new_tensor(outputs[-1], (*shape[:axis], 1, *shape[axis:]))
            session.add("Squeeze", outputs[-1:], reader.outputs, reader.source)
    session.add("Split", [whole], outputs, first.source)


def _is_matrix_layout(perm: tuple[int, ...]) -> bool:
    """Whether cuBLAS reads this by strides: the last two axes swapped, the first moved behind the batch, or both."""
    *batch, rows, columns = range(len(perm))
    moved = [*batch[1:], rows] if batch else []
    return list(perm) in ([*batch, columns, rows], [*moved, 0, columns], [*moved, columns, 0])


@fusion(EXTENDED, "MatMul", "FusedMatMul")
def transposed_product(session: SessionGraph, product: Operation) -> None:
    inputs, ranks = list(product.inputs), {len(session.shape(name)) for name in product.inputs}
    for position, name in enumerate(product.inputs):
        transpose = session.maker(name, "Transpose")
        if transpose and name not in session.outputs and min(ranks) > 1 and is_float(session.tensors[name].dtype):
            perm = permutation(session, transpose)
            if _is_matrix_layout(perm) and (len(ranks) == 1 or perm[0] == 0 or len(perm) == 2):
                inputs[position] = transpose.inputs[0]
    if inputs != product.inputs:
        session.fuse(product, "FusedMatMul", inputs)


@fusion(EXTENDED, "Gelu")
def bias_gelu(session: SessionGraph, last: Operation) -> None:
    if found := _split_bias(session, last.inputs[0]):
        session.fuse(last, "FastGelu" if last.attributes.get("approximate") == "tanh" else "BiasGelu", found)


@fusion(EXTENDED, "LayerNormalization")
def skip_layer_normalization(session: SessionGraph, last: Operation) -> None:
    addition = session.private_maker(last.inputs[0], "Add")
    if not addition or not all(map(session.form, addition.inputs)):
        return
    first, second = addition.inputs
    if len(session.shape(first)) != 3 or session.form(first) != session.form(second):
        return
    for biased, skip in _either_way(addition):
        if (found := _split_bias(session, biased)) and _second_input(session, biased) in session.constants:
            session.fuse(last, "SkipLayerNormalization", (found[0], skip, *last.inputs[1:], found[1]))
            return
    session.fuse(last, "SkipLayerNormalization", (first, second, *last.inputs[1:]))


@fusion(EXTENDED, "Mul")
def fast_gelu(session: SessionGraph, last: Operation) -> None:
    """0.5 * x * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x ** 3)))"""
    for x, gate in _gates(session, last):
        tanh = session.private_maker(gate, "Tanh")
        inner = tanh and _operand(session, tanh.inputs[0], "Mul", sqrt(2 / pi))
        for linear, cubic in _either_way(session.private_maker(inner, "Add") if inner else None):
            cube = _operand(session, cubic, "Mul", 0.044715)
            if cube and linear == x == _operand(session, cube, "Pow", 3):
                session.fuse(last, "FastGelu", [x])
                if (found := _split_bias(session, x)) and (fused := session.maker(last.outputs[0])):
                    session.fuse(fused, "FastGelu", found)
                return


@fusion(EXTENDED, "Mul")
def quick_gelu(session: SessionGraph, last: Operation) -> None:
    """x * sigmoid(alpha * x), which SiLU is too."""
    for x, gate in _either_way(last):
        if sigmoid := session.private_maker(gate, "Sigmoid"):
            scaling = session.private_maker(sigmoid.inputs[0], "Mul")
            if x in (sigmoid.inputs[0], _unscaled(session, scaling)):
                session.fuse(last, "QuickGelu", [x])
                return


@fusion(EXTENDED, "Softmax")
def bias_softmax(session: SessionGraph, last: Operation) -> None:
    """The bias must be broadcast along one run of axes, at the front or just before the softmax's axis."""
    addition, shape = session.private_maker(last.inputs[0], "Add"), session.shape(last.inputs[0])
    axis = last.attributes.get("axis", -1 if session.opset >= 13 else 1) % len(shape)
    if not addition or axis != len(shape) - 1 or not all(map(session.form, addition.inputs)):
        return
    for x, bias in _either_way(addition):
        padded = (1,) * (len(shape) - len(session.shape(bias))) + session.shape(bias)
        inner = any(padded == (*shape[:cut], *[1] * (axis - cut), shape[-1]) for cut in range(axis + 1))
        outer = any(padded == (*[1] * cut, *shape[cut:]) for cut in range(axis + 1))
        if session.shape(x) == shape and (inner or outer):
            session.fuse(last, "BiasSoftmax", (x, bias))
            return


def _unscaled(session: SessionGraph, scaling: Operation | None) -> str | None:
    """x, where the operation multiplies or divides x by a constant number."""
    for x, factor in _either_way(scaling)[: 2 if scaling and scaling.op == "Mul" else 1]:
        if session.scalar(factor) is not None:
            return x
    return None


@fusion(EXTENDED, "MatMul", "FusedMatMul")
def scaled_product(session: SessionGraph, product: Operation) -> None:
    if not is_float(session.tensors[product.outputs[0]].dtype):
        return
    inputs = [_unscaled(session, session.maker(name, "Mul", "Div")) or name for name in product.inputs]
    after = session.only_reader(product.outputs[0], "Mul", "Div")
    last = after if after and _unscaled(session, after) == product.outputs[0] else product
    if last is not product or inputs != product.inputs:
        session.fuse(last, "FusedMatMul", inputs)
