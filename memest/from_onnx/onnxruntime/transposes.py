"""Moves Transpose nodes downstream until they cancel (optimizer/transpose_optimization)."""

from __future__ import annotations

from collections.abc import Sequence

from memest.from_onnx.onnxruntime.session_graph import Operation, SessionGraph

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


def permutation(session: SessionGraph, transpose: Operation) -> Permutation:
    return tuple(transpose.attributes.get("perm") or reversed(range(len(session.shape(transpose.inputs[0])))))


def move_transposes(session: SessionGraph) -> None:
    order = session.execution_order()
    leads_to_transpose: set[str] = set()
    for operation in reversed(order):
        if operation.op == "Transpose" or (operation.op in MOVABLE and operation.outputs[0] in leads_to_transpose):
            leads_to_transpose.update(operation.inputs)
    for operation in session:
        transposes = (session.maker(name, "Transpose") for name in _data(operation))
        if not (transpose := next(filter(None, transposes), None)):
            continue
        perm = permutation(session, transpose)
        if operation.op == "Transpose":
            _compose(session, operation, transpose)
        elif operation.op == "Shape":
            _read_shape_upstream(session, operation, transpose)
        elif operation.op in MOVABLE and len(session.shape(operation.outputs[0])) == len(_after(operation, perm)):
            costs = [_cost(session, name, perm) for name in _data(operation)]
            after = 0 if operation.outputs[0] in leads_to_transpose else _rank(session, operation.outputs[0])
            if sum(costs) + after < 0:
                _move_past(session, operation, perm)


def _data(operation: Operation) -> Sequence[str]:
    return operation.inputs if operation.op in BROADCASTING or operation.op == "Concat" else operation.inputs[:1]


def _after(operation: Operation, perm: Permutation) -> Permutation:
    """The permutation once it is past the operation. It gets past a Gather only of one index, which drops an axis."""
    if operation.op != "Gather":
        return perm
    dropped = perm[operation.attributes.get("axis", 0)]
    return tuple(axis - (axis > dropped) for axis in perm if axis != dropped)


def _rank(session: SessionGraph, name: str) -> int:
    return sum(size != 1 for size in session.shape(name))


def _cost(session: SessionGraph, name: str, perm: Permutation) -> int:
    """The cost of undoing the permutation on this input: its rank if a Transpose is added, less if one goes."""
    if name in session.constants:
        return 0
    rank = _rank(session, name)
    if not (transpose := session.maker(name, "Transpose")):
        return rank
    removable = all(reader.op in MOVABLE or reader.op == "Transpose" for reader in session.readers(name))
    return -rank if permutation(session, transpose) == perm and removable else 0


def _compose(session: SessionGraph, second: Operation, first: Operation) -> None:
    perm = tuple(permutation(session, first)[axis] for axis in permutation(session, second))
    if perm == tuple(range(len(perm))) and session.bypass(second, first.inputs[0]):
        return
    second.attributes = {"perm": perm}
    session.set_input(second, 0, first.inputs[0])
    session.remove_unread(first.outputs)


def _read_shape_upstream(session: SessionGraph, shape: Operation, transpose: Operation) -> None:
    result, unordered = shape.outputs[0], session.new_tensor(shape.outputs[0])
    session.set_input(shape, 0, transpose.inputs[0])
    session.set_output(shape, 0, unordered)
    session.add("Gather", [unordered], [result], shape.source)
    session.remove_unread(transpose.outputs)


def _move_past(session: SessionGraph, operation: Operation, perm: Permutation) -> None:
    for position, name in enumerate(_data(operation)):
        if name not in session.constants:
            session.set_input(operation, position, _untransposed(session, name, perm, operation))
            session.remove_unread([name])
    result, after = operation.outputs[0], _after(operation, perm)
    if operation.op == "Gather":
        operation.attributes = {"axis": perm[operation.attributes.get("axis", 0)]}
    elif operation.op == "Slice":  # where the axes that its operands name now are
        axes = operation.attributes.get("moved_axes", range(len(perm)))
        operation.attributes = {**operation.attributes, "moved_axes": tuple(perm[axis] for axis in axes)}
    if after != tuple(range(len(after))):
        shape = tuple(session.shape(result)[axis] for axis in _inverse(after))
        session.set_output(operation, 0, moved := session.new_tensor(result, shape))
        session.add("Transpose", [moved], [result], operation.source, {"perm": after})


def _untransposed(session: SessionGraph, name: str, perm: Permutation, reader: Operation) -> str:
    transpose = session.maker(name, "Transpose")
    if transpose and permutation(session, transpose) == perm:
        return transpose.inputs[0]
    padded = (1,) * (len(perm) - len(session.shape(name))) + session.shape(name)
    result = session.new_tensor(name, tuple(padded[axis] for axis in _inverse(perm)))
    added = session.add("Transpose", [name], [result], reader.source, {"perm": _inverse(perm)})
    if transpose and len(session.shape(name)) == len(perm):
        _compose(session, added, transpose)
    return result


def _inverse(perm: Permutation) -> Permutation:
    return tuple(sorted(range(len(perm)), key=perm.__getitem__))
