"""Moves Transpose nodes downstream until they cancel (optimizer/transpose_optimization)."""

from __future__ import annotations

from collections.abc import Sequence

from memest.from_onnx.onnxruntime.program import Operation, Program

Permutation = tuple[int, ...]

# Operators that work as well on transposed data. Only the first input of the unary ones is data.
UNARY = {
    *("Abs", "Cast", "Ceil", "Clip", "Cos", "Elu", "Erf", "Exp", "Floor", "Gelu", "HardSigmoid", "HardSwish", "IsNaN"),
    *("LeakyRelu", "Log", "Neg", "Not", "Reciprocal", "Relu", "Round", "Selu", "Sigmoid", "Sign", "Sin", "Softplus"),
    *("Softsign", "Sqrt", "Tanh"),
}
BROADCASTING = {
    "Add",
    "And",
    "Div",
    "Equal",
    "Greater",
    "Less",
    "Max",
    "Min",
    "Mul",
    "Or",
    "Pow",
    "PRelu",
    "Sub",
    "Where",
}
MOVABLE = UNARY | BROADCASTING | {"Concat", "Gather", "Slice"}


def permutation(program: Program, transpose: Operation) -> Permutation:
    return tuple(transpose.attributes.get("perm") or reversed(range(len(program.shape(transpose.inputs[0])))))


def move_transposes(program: Program) -> None:
    order = program.execution_order()
    leads_to_transpose: set[str] = set()
    for operation in reversed(order):
        if operation.op == "Transpose" or (operation.op in MOVABLE and operation.outputs[0] in leads_to_transpose):
            leads_to_transpose.update(operation.inputs)
    for operation in program:
        transposes = (program.maker(name, "Transpose") for name in _data(operation))
        if not (transpose := next(filter(None, transposes), None)):
            continue
        perm = permutation(program, transpose)
        if operation.op == "Transpose":
            _compose(program, operation, transpose)
        elif operation.op == "Shape":
            _read_shape_upstream(program, operation, transpose)
        elif operation.op in MOVABLE and len(program.shape(operation.outputs[0])) == len(_after(operation, perm)):
            costs = [_cost(program, name, perm) for name in _data(operation)]
            after = 0 if operation.outputs[0] in leads_to_transpose else _rank(program, operation.outputs[0])
            if sum(costs) + after < 0:
                _move_past(program, operation, perm)


def _data(operation: Operation) -> Sequence[str]:
    return operation.inputs if operation.op in BROADCASTING or operation.op == "Concat" else operation.inputs[:1]


def _after(operation: Operation, perm: Permutation) -> Permutation:
    """The permutation once it is past the operation. It gets past a Gather only of one index, which drops an axis."""
    if operation.op != "Gather":
        return perm
    dropped = perm[operation.attributes.get("axis", 0)]
    return tuple(axis - (axis > dropped) for axis in perm if axis != dropped)


def _rank(program: Program, name: str) -> int:
    return sum(size != 1 for size in program.shape(name))


def _cost(program: Program, name: str, perm: Permutation) -> int:
    """The cost of undoing the permutation on this input: its rank if a Transpose is added, less if one goes."""
    if name in program.constants:
        return 0
    rank = _rank(program, name)
    if not (transpose := program.maker(name, "Transpose")):
        return rank
    removable = all(reader.op in MOVABLE or reader.op == "Transpose" for reader in program.readers(name))
    return -rank if permutation(program, transpose) == perm and removable else 0


def _compose(program: Program, second: Operation, first: Operation) -> None:
    perm = tuple(permutation(program, first)[axis] for axis in permutation(program, second))
    if perm == tuple(range(len(perm))) and program.bypass(second, first.inputs[0]):
        return
    second.attributes = {"perm": perm}
    program.set_input(second, 0, first.inputs[0])
    program.remove_unread(first.outputs)


def _read_shape_upstream(program: Program, shape: Operation, transpose: Operation) -> None:
    result, unordered = shape.outputs[0], program.new_tensor(shape.outputs[0])
    program.set_input(shape, 0, transpose.inputs[0])
    program.set_output(shape, 0, unordered)
    program.add("Gather", [unordered], [result], shape.source)
    program.remove_unread(transpose.outputs)


def _move_past(program: Program, operation: Operation, perm: Permutation) -> None:
    for position, name in enumerate(_data(operation)):
        if name not in program.constants:
            program.set_input(operation, position, _untransposed(program, name, perm, operation))
            program.remove_unread([name])
    result, after = operation.outputs[0], _after(operation, perm)
    if operation.op == "Gather":
        operation.attributes = {"axis": perm[operation.attributes.get("axis", 0)]}
    elif operation.op == "Slice":  # where the axes that its operands name now are
        axes = operation.attributes.get("moved_axes", range(len(perm)))
        operation.attributes = {**operation.attributes, "moved_axes": tuple(perm[axis] for axis in axes)}
    if after != tuple(range(len(after))):
        shape = tuple(program.shape(result)[axis] for axis in _inverse(after))
        program.set_output(operation, 0, moved := program.new_tensor(result, shape))
        program.add("Transpose", [moved], [result], operation.source, {"perm": after})


def _untransposed(program: Program, name: str, perm: Permutation, reader: Operation) -> str:
    transpose = program.maker(name, "Transpose")
    if transpose and permutation(program, transpose) == perm:
        return transpose.inputs[0]
    padded = (1,) * (len(perm) - len(program.shape(name))) + program.shape(name)
    result = program.new_tensor(name, tuple(padded[axis] for axis in _inverse(perm)))
    added = program.add("Transpose", [name], [result], reader.source, {"perm": _inverse(perm)})
    if transpose and len(program.shape(name)) == len(perm):
        _compose(program, added, transpose)
    return result


def _inverse(perm: Permutation) -> Permutation:
    return tuple(sorted(range(len(perm)), key=perm.__getitem__))
