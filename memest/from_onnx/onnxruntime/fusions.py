"""The fusions that ONNX Runtime applies for its CUDA provider. Each looks upstream from its pattern's last node."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from math import isclose, pi, prod, sqrt

from memest.from_onnx.graph import is_float
from memest.from_onnx.onnxruntime.planned_shapes import FIXED
from memest.from_onnx.onnxruntime.program import Operation, Program
from memest.from_onnx.onnxruntime.transposes import permutation

Fusion = Callable[[Program, Operation], None]
# In the order in which they are applied; with the operators that end the pattern.
BASIC: list[tuple[Fusion, tuple[str, ...]]] = []
EXTENDED: list[tuple[Fusion, tuple[str, ...]]] = []


def fusion(level: list[tuple[Fusion, tuple[str, ...]]], *ops: str) -> Callable[[Fusion], Fusion]:
    def register(rule: Fusion) -> Fusion:
        level.append((rule, ops))
        return rule

    return register


def apply(program: Program, level: list[tuple[Fusion, tuple[str, ...]]]) -> None:
    for rule, ops in level:
        for operation in program.of_type(ops):
            if operation.on_gpu:
                rule(program, operation)


def _either_way(operation: Operation | None) -> tuple[list[str], ...]:
    return (operation.inputs, operation.inputs[::-1]) if operation else ()


def _operand(program: Program, name: str, op: str, constant: float) -> str | None:
    """x, where the tensor is `x op constant` and has one reader."""
    maker = program.private_maker(name, op)
    for operand, other in _either_way(maker)[: 2 if op in ("Add", "Mul") else 1]:
        if isclose(program.scalar(other) or 0, constant, rel_tol=1e-3):
            return operand
    return None


def _gates(program: Program, last: Operation) -> Iterator[tuple[str, str]]:
    """(x, gate) for each way to read the Mul as 0.5 * x * (1 + gate)."""
    for first, second in _either_way(last):
        if (gate := _operand(program, second, "Add", 1)) and (x := _operand(program, first, "Mul", 0.5)):
            yield x, gate
        if (half := _operand(program, second, "Mul", 0.5)) and (gate := _operand(program, half, "Add", 1)):
            yield first, gate
        if program.scalar(second) == 0.5:
            for x, factor in _either_way(program.private_maker(first, "Mul")):
                if gate := _operand(program, factor, "Add", 1):
                    yield x, gate


def _split_bias(program: Program, name: str) -> tuple[str, str] | None:
    """(x, bias), where the tensor is x plus a vector along the last axis."""
    for x, bias in _either_way(program.private_maker(name, "Add")):
        if program.shape(bias) == program.shape(x)[-1:] and len(program.shape(x)) > 1:
            return x, bias
    return None


def _second_input(program: Program, name: str) -> str:
    return maker.inputs[1] if (maker := program.maker(name)) else ""


def _root_mean_square_of(program: Program, name: str) -> str | None:
    """x, where the tensor is sqrt(mean(x ** 2) + epsilon)."""
    root = program.private_maker(name, "Sqrt")
    for mean, _ in _either_way(root and program.private_maker(root.inputs[0], "Add")):
        if reduction := program.private_maker(mean, "ReduceMean"):
            return _operand(program, reduction.inputs[0], "Pow", 2)
    return None


def _uncast(program: Program, name: str) -> str:
    return cast.inputs[0] if (cast := program.maker(name, "Cast")) else name


def _normalized(program: Program, scaling: Operation | None) -> tuple[str, str] | None:
    """(x, weight), where the Mul gives x / rms(x) * weight."""
    for quotient, weight in _either_way(scaling):
        division = program.private_maker(_uncast(program, quotient), "Div")
        x = division and _root_mean_square_of(program, division.inputs[1])
        if x and division and _uncast(program, x) == _uncast(program, division.inputs[0]):
            return _uncast(program, x), weight
    return None


@fusion(BASIC, "Add")
def gemm(program: Program, addition: Operation) -> None:
    for name, bias in _either_way(addition):
        if not (product := program.private_maker(name, "MatMul")) or not is_float(program.tensors[name].dtype):
            continue
        x, weight = product.inputs
        *rows, columns = program.shape(name) or (1,)
        if len(program.shape(weight)) != 2:
            continue
        if len(rows) == 1 and program.shape(bias) in ((columns,), (1, columns), (*rows, 1), (*rows, columns)):
            program.fuse(addition, "Gemm", (x, weight, bias), "")
            return
        if program.foresight[x] == FIXED and program.shape(bias) == (columns,):
            flat = program.new_tensor(x, (prod(rows), program.shape(x)[-1]))
            result = program.new_tensor(name, (prod(rows), columns))
            program.add("Reshape", [x], [flat], product.source)
            program.fuse(addition, "Reshape", [result], "")
            program.add("Gemm", (flat, weight, bias), [result], product.source)
            return


@fusion(BASIC, "Mul")
def gelu(program: Program, last: Operation) -> None:
    for x, gate in _gates(program, last):
        if (erf := program.private_maker(gate, "Erf")) and _operand(program, erf.inputs[0], "Div", sqrt(2)) == x:
            program.fuse(last, "Gelu", [x])
            return


@fusion(BASIC, "Add")
def layer_normalization(program: Program, last: Operation) -> None:
    for scaled, bias in _either_way(last):
        found = _normalized(program, program.private_maker(scaled, "Mul"))
        if not found or not len(program.shape(bias)) == len(program.shape(found[1])) == 1:
            continue
        if (centring := program.maker(found[0], "Sub")) and program.maker(centring.inputs[1], "ReduceMean"):
            program.fuse(last, "LayerNormalization", (centring.inputs[0], found[1], bias), "")
            return


@fusion(EXTENDED, "Mul")
def root_mean_square_normalization(program: Program, last: Operation) -> None:
    if (found := _normalized(program, last)) and len(program.shape(found[1])) == 1:
        program.fuse(last, "SimplifiedLayerNormalization", found, "")


def _piece(program: Program, reader: Operation) -> tuple[int, int, int] | None:
    """(axis, start, end) of what a Gather or a Slice cuts out."""
    shape, operands = program.shape(reader.inputs[0]), [program.integers(name) for name in reader.inputs[1:] if name]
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
def split(program: Program, first: Operation) -> None:
    """Gathers and Slices that between them take a whole tensor apart."""
    whole = first.inputs[0]
    cutters = (each for each in program.readers(whole) if each.op in ("Gather", "Slice") and each.inputs[0] == whole)
    if next(cutters) is not first or len(program.shape(whole)) < 2 or not program.form(whole):
        return
    readers = [first, *cutters]
    if not (own := _piece(program, first)):
        return
    pieces = {piece: each for each in readers if (piece := _piece(program, each)) and piece[0] == own[0]}
    axis, cuts = own[0], sorted(pieces)
    if len(cuts) < 2 or [0, *(end for *_, end in cuts)] != [
        *(start for _, start, _ in cuts),
        program.shape(whole)[axis],
    ]:
        return
    outputs = []
    for reader in (pieces[cut] for cut in cuts):
        outputs += reader.outputs
        program.remove(reader)
        if len(shape := program.shape(outputs[-1])) < len(program.shape(whole)):
            outputs[-1] = program.new_tensor(outputs[-1], (*shape[:axis], 1, *shape[axis:]))
            program.add("Squeeze", outputs[-1:], reader.outputs, reader.source)
    program.add("Split", [whole], outputs, first.source)


def _is_matrix_layout(perm: tuple[int, ...]) -> bool:
    """Whether cuBLAS reads this by strides: the last two axes swapped, the first moved behind the batch, or both."""
    *batch, rows, columns = range(len(perm))
    moved = [*batch[1:], rows] if batch else []
    return list(perm) in ([*batch, columns, rows], [*moved, 0, columns], [*moved, columns, 0])


@fusion(EXTENDED, "MatMul", "FusedMatMul")
def transposed_product(program: Program, product: Operation) -> None:
    inputs, ranks = list(product.inputs), {len(program.shape(name)) for name in product.inputs}
    for position, name in enumerate(product.inputs):
        transpose = program.maker(name, "Transpose")
        if transpose and name not in program.outputs and min(ranks) > 1 and is_float(program.tensors[name].dtype):
            perm = permutation(program, transpose)
            if _is_matrix_layout(perm) and (len(ranks) == 1 or perm[0] == 0 or len(perm) == 2):
                inputs[position] = transpose.inputs[0]
    if inputs != product.inputs:
        program.fuse(product, "FusedMatMul", inputs)


@fusion(EXTENDED, "Gelu")
def bias_gelu(program: Program, last: Operation) -> None:
    if found := _split_bias(program, last.inputs[0]):
        program.fuse(last, "FastGelu" if last.attributes.get("approximate") == "tanh" else "BiasGelu", found)


@fusion(EXTENDED, "LayerNormalization")
def skip_layer_normalization(program: Program, last: Operation) -> None:
    addition = program.private_maker(last.inputs[0], "Add")
    if not addition or not all(map(program.form, addition.inputs)):
        return
    first, second = addition.inputs
    if len(program.shape(first)) != 3 or program.form(first) != program.form(second):
        return
    for biased, skip in _either_way(addition):
        if (found := _split_bias(program, biased)) and _second_input(program, biased) in program.constants:
            program.fuse(last, "SkipLayerNormalization", (found[0], skip, *last.inputs[1:], found[1]))
            return
    program.fuse(last, "SkipLayerNormalization", (first, second, *last.inputs[1:]))


@fusion(EXTENDED, "Mul")
def fast_gelu(program: Program, last: Operation) -> None:
    """0.5 * x * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x ** 3)))"""
    for x, gate in _gates(program, last):
        tanh = program.private_maker(gate, "Tanh")
        inner = tanh and _operand(program, tanh.inputs[0], "Mul", sqrt(2 / pi))
        for linear, cubic in _either_way(program.private_maker(inner, "Add") if inner else None):
            cube = _operand(program, cubic, "Mul", 0.044715)
            if cube and linear == x == _operand(program, cube, "Pow", 3):
                program.fuse(last, "FastGelu", [x])
                if (found := _split_bias(program, x)) and (fused := program.maker(last.outputs[0])):
                    program.fuse(fused, "FastGelu", found)
                return


@fusion(EXTENDED, "Mul")
def quick_gelu(program: Program, last: Operation) -> None:
    """x * sigmoid(alpha * x), which SiLU is too."""
    for x, gate in _either_way(last):
        if sigmoid := program.private_maker(gate, "Sigmoid"):
            scaling = program.private_maker(sigmoid.inputs[0], "Mul")
            if x in (sigmoid.inputs[0], _unscaled(program, scaling)):
                program.fuse(last, "QuickGelu", [x])
                return


@fusion(EXTENDED, "Softmax")
def bias_softmax(program: Program, last: Operation) -> None:
    """The bias must be broadcast along one run of axes, at the front or just before the softmax's axis."""
    addition, shape = program.private_maker(last.inputs[0], "Add"), program.shape(last.inputs[0])
    axis = last.attributes.get("axis", -1 if program.opset >= 13 else 1) % len(shape)
    if not addition or axis != len(shape) - 1 or not all(map(program.form, addition.inputs)):
        return
    for x, bias in _either_way(addition):
        padded = (1,) * (len(shape) - len(program.shape(bias))) + program.shape(bias)
        inner = any(padded == (*shape[:cut], *[1] * (axis - cut), shape[-1]) for cut in range(axis + 1))
        outer = any(padded == (*[1] * cut, *shape[cut:]) for cut in range(axis + 1))
        if program.shape(x) == shape and (inner or outer):
            program.fuse(last, "BiasSoftmax", (x, bias))
            return


def _unscaled(program: Program, scaling: Operation | None) -> str | None:
    """x, where the operation multiplies or divides x by a constant number."""
    for x, factor in _either_way(scaling)[: 2 if scaling and scaling.op == "Mul" else 1]:
        if program.scalar(factor) is not None:
            return x
    return None


@fusion(EXTENDED, "MatMul", "FusedMatMul")
def scaled_product(program: Program, product: Operation) -> None:
    if not is_float(program.tensors[product.outputs[0]].dtype):
        return
    inputs = [_unscaled(program, program.maker(name, "Mul", "Div")) or name for name in product.inputs]
    after = program.only_reader(product.outputs[0], "Mul", "Div")
    last = after if after and _unscaled(program, after) == product.outputs[0] else product
    if last is not product or inputs != product.inputs:
        program.fuse(last, "FusedMatMul", inputs)
