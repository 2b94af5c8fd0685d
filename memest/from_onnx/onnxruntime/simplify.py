"""The basic optimisations that drop nodes: no-ops, duplicates, constants, and what folds into a convolution."""

from __future__ import annotations

from collections.abc import Hashable
from math import prod

from memest.from_onnx.graph import NOT_FOLDED
from memest.from_onnx.onnxruntime.planned_shapes import FIXED
from memest.from_onnx.onnxruntime.session_graph import Operation, SessionGraph

MOST_SHARED_ELEMENTS = 8
NEUTRAL = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1}


def simplify(session: SessionGraph) -> None:
    seen: dict[Hashable, Operation] = {}
    shared: dict[Hashable, str] = {}
    for operation in session:
        _share_small_constants(session, operation, shared)
        if (kept := _unchanged_input(session, operation)) and session.bypass(operation, kept):
            continue
        if _is_constant(session, operation):
            session.constants.update(filter(None, operation.outputs))
            session.foresight.update(dict.fromkeys(operation.outputs, FIXED))
            session.remove(operation)
            session.remove_unread(operation.inputs)
        else:
            _merge_duplicate(session, operation, seen)
    for operation in session:
        _fold_into_convolution(session, operation)
        _fold_padding(session, operation)
        _drop_redundant_step(session, operation)


def _share_small_constants(session: SessionGraph, operation: Operation, shared: dict[Hashable, str]) -> None:
    for name in session.constants.intersection(operation.inputs):
        tensor = session.tensors[name]
        if tensor.value is not None and tensor.value.size <= MOST_SHARED_ELEMENTS:
            first = shared.setdefault((tensor.dtype, tensor.shape, tensor.value.tobytes()), name)
            if first != name:
                session.redirect(name, first)


def _unchanged_input(session: SessionGraph, operation: Operation) -> str | None:
    """The input that the operation is known to hand on as it is."""
    op, inputs = operation.op, operation.inputs
    if op == "Identity" or (op == "Dropout" and not any(map(session.readers, operation.outputs[1:]))):
        return inputs[0]
    if op == "Cast" and session.tensors[inputs[0]].dtype == session.tensors[operation.outputs[0]].dtype:
        return inputs[0]
    if op == "Expand" and inputs[1] in session.constants and session.form(inputs[0]):
        return inputs[0] if session.shape(inputs[0]) == session.shape(operation.outputs[0]) else None
    if op in NEUTRAL:
        for kept, other in (inputs, inputs[::-1]) if op in ("Add", "Mul") else (inputs,):
            if session.scalar(other) == NEUTRAL[op] and len(session.shape(other)) <= len(session.shape(kept)):
                return kept
    return None


def _is_constant(session: SessionGraph, operation: Operation) -> bool:
    if operation.op == "Shape":
        return session.foresight[operation.inputs[0]] == FIXED
    return operation.op not in NOT_FOLDED and session.constants.issuperset(filter(None, operation.inputs))


def _merge_duplicate(session: SessionGraph, operation: Operation, seen: dict[Hashable, Operation]) -> None:
    if operation.op in NOT_FOLDED or any(name in session.outputs for name in operation.outputs):
        return
    key = (operation.op, *operation.inputs, *map(bool, operation.outputs), repr(sorted(operation.attributes.items())))
    first = seen.get(key)
    if first is None or not any(session.maker(name) is first for name in first.outputs):
        seen[key] = operation
        return
    session.remove(operation)
    for duplicate, original in zip(operation.outputs, first.outputs):
        session.redirect(duplicate, original)


def _fold_into_convolution(session: SessionGraph, operation: Operation) -> None:
    """BatchNormalization, or Add or Mul by one constant a channel, goes into the weight and the bias."""
    if operation.op not in ("BatchNormalization", "Add", "Mul") or any(map(session.readers, operation.outputs[1:])):
        return
    convolution, operand = session.private_maker(operation.inputs[0], "Conv"), operation.inputs[1]
    if not convolution or not session.constants.issuperset(filter(None, convolution.inputs[1:] + operation.inputs[1:])):
        return
    filters, *window = session.shape(convolution.inputs[1])
    per_channel = (filters, *[1] * (len(window) - 1))
    fits = session.shape(operand) in (per_channel, (1, *per_channel)) or operation.op == "BatchNormalization"
    if fits or (operation.op == "Mul" and prod(session.shape(operand)) == 1):
        if operation.op != "Add":  # other readers of the weight go on reading the old one
            session.set_input(convolution, 1, session.new_tensor(convolution.inputs[1]))
        if operation.op != "Mul" and not any(convolution.inputs[2:]):
            session.set_input(convolution, 2, session.new_tensor(operand, (filters,)))
        session.remove(operation)
        session.set_output(convolution, 0, operation.outputs[0])


def _fold_padding(session: SessionGraph, operation: Operation) -> None:
    """Zeros around the image become the padding of the convolution or the pooling that reads it."""
    if operation.op != "Pad" or operation.attributes.get("mode", "constant") != "constant":
        return
    reader = session.only_reader(operation.outputs[0], "Conv", "MaxPool", "AveragePool")
    data, *operands = operation.inputs
    if "" in operands:  # a value that is left out by name counts as no constant
        return
    pads = session.integers(operands[0]) if operands else operation.attributes.get("pads")
    filler = session.scalar(operands[1]) if any(operands[1:2]) else operation.attributes.get("value", 0)
    rank = len(session.shape(data))
    if not reader or not pads or filler != 0 or min(pads) < 0 or len(pads) != 2 * rank or any(reader.outputs[1:]):
        return
    if reader.attributes.get("auto_pad", "NOTSET") == "NOTSET" and not any((*pads[:2], *pads[rank : rank + 2])):
        added = (*pads[2:rank], *pads[rank + 2 :])
        own = reader.attributes.get("pads", (0,) * len(added))
        reader.attributes = {**reader.attributes, "pads": tuple(map(sum, zip(own, added)))}
        session.bypass(operation, data)


def _drop_redundant_step(session: SessionGraph, operation: Operation) -> None:
    if operation.op == "Clip" and (relu := session.private_maker(operation.inputs[0], "Relu")):
        session.bypass(relu, relu.inputs[0])
    elif operation.op == "Where" and (negation := session.maker(operation.inputs[0], "Not")):
        if all(reader.op == "Where" for reader in session.readers(operation.inputs[0])):
            for position, name in enumerate((negation.inputs[0], operation.inputs[2], operation.inputs[1])):
                session.set_input(operation, position, name)
            session.remove_unread(negation.outputs)
    elif operation.op == "Mul":  # (1 / x) * y is y / x
        for reciprocal, other in (operation.inputs, operation.inputs[::-1]):
            if (division := session.private_maker(reciprocal, "Div")) and session.scalar(division.inputs[0]) == 1:
                session.set_input(division, 0, other)
                session.remove(operation)
                session.set_output(division, 0, operation.outputs[0])
                return
