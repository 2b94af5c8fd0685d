"""The basic optimisations that drop nodes: no-ops, duplicates, constants, and what folds into a convolution."""

from __future__ import annotations

from collections.abc import Hashable
from math import prod

from memest.from_onnx.graph import NOT_FOLDED
from memest.from_onnx.onnxruntime.planned_shapes import FIXED
from memest.from_onnx.onnxruntime.program import Operation, Program

MOST_SHARED_ELEMENTS = 8
NEUTRAL = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1}


def simplify(program: Program) -> None:
    seen: dict[Hashable, Operation] = {}
    shared: dict[Hashable, str] = {}
    for operation in program:
        _share_small_constants(program, operation, shared)
        if (kept := _unchanged_input(program, operation)) and program.bypass(operation, kept):
            continue
        if _is_constant(program, operation):
            program.constants.update(filter(None, operation.outputs))
            program.foresight.update(dict.fromkeys(operation.outputs, FIXED))
            program.remove(operation)
            program.remove_unread(operation.inputs)
        else:
            _merge_duplicate(program, operation, seen)
    for operation in program:
        _fold_into_convolution(program, operation)
        _fold_padding(program, operation)
        _drop_redundant_step(program, operation)


def _share_small_constants(program: Program, operation: Operation, shared: dict[Hashable, str]) -> None:
    for name in program.constants.intersection(operation.inputs):
        tensor = program.tensors[name]
        if tensor.value is not None and tensor.value.size <= MOST_SHARED_ELEMENTS:
            first = shared.setdefault((tensor.dtype, tensor.shape, tensor.value.tobytes()), name)
            if first != name:
                program.redirect(name, first)


def _unchanged_input(program: Program, operation: Operation) -> str | None:
    """The input that the operation is known to hand on as it is."""
    op, inputs = operation.op, operation.inputs
    if op == "Identity" or (op == "Dropout" and not any(map(program.readers, operation.outputs[1:]))):
        return inputs[0]
    if op == "Cast" and program.tensors[inputs[0]].dtype == program.tensors[operation.outputs[0]].dtype:
        return inputs[0]
    if op == "Expand" and inputs[1] in program.constants and program.form(inputs[0]):
        return inputs[0] if program.shape(inputs[0]) == program.shape(operation.outputs[0]) else None
    if op in NEUTRAL:
        for kept, other in (inputs, inputs[::-1]) if op in ("Add", "Mul") else (inputs,):
            if program.scalar(other) == NEUTRAL[op] and len(program.shape(other)) <= len(program.shape(kept)):
                return kept
    return None


def _is_constant(program: Program, operation: Operation) -> bool:
    if operation.op == "Shape":
        return program.foresight[operation.inputs[0]] == FIXED
    return operation.op not in NOT_FOLDED and program.constants.issuperset(filter(None, operation.inputs))


def _merge_duplicate(program: Program, operation: Operation, seen: dict[Hashable, Operation]) -> None:
    if operation.op in NOT_FOLDED or any(name in program.outputs for name in operation.outputs):
        return
    key = (operation.op, *operation.inputs, *map(bool, operation.outputs), repr(sorted(operation.attributes.items())))
    first = seen.get(key)
    if first is None or not any(program.maker(name) is first for name in first.outputs):
        seen[key] = operation
        return
    program.remove(operation)
    for duplicate, original in zip(operation.outputs, first.outputs):
        program.redirect(duplicate, original)


def _fold_into_convolution(program: Program, operation: Operation) -> None:
    """BatchNormalization, or Add or Mul by one constant a channel, goes into the weight and the bias."""
    if operation.op not in ("BatchNormalization", "Add", "Mul") or any(map(program.readers, operation.outputs[1:])):
        return
    convolution, operand = program.private_maker(operation.inputs[0], "Conv"), operation.inputs[1]
    if not convolution or not program.constants.issuperset(filter(None, convolution.inputs[1:] + operation.inputs[1:])):
        return
    filters, *window = program.shape(convolution.inputs[1])
    per_channel = (filters, *[1] * (len(window) - 1))
    fits = program.shape(operand) in (per_channel, (1, *per_channel)) or operation.op == "BatchNormalization"
    if fits or (operation.op == "Mul" and prod(program.shape(operand)) == 1):
        if operation.op != "Add":  # other readers of the weight go on reading the old one
            program.set_input(convolution, 1, program.new_tensor(convolution.inputs[1]))
        if operation.op != "Mul" and not any(convolution.inputs[2:]):
            program.set_input(convolution, 2, program.new_tensor(operand, (filters,)))
        program.remove(operation)
        program.set_output(convolution, 0, operation.outputs[0])


def _fold_padding(program: Program, operation: Operation) -> None:
    """Zeros around the image become the padding of the convolution or the pooling that reads it."""
    if operation.op != "Pad" or operation.attributes.get("mode", "constant") != "constant":
        return
    reader = program.only_reader(operation.outputs[0], "Conv", "MaxPool", "AveragePool")
    data, *operands = operation.inputs
    pads = program.integers(operands[0]) if operands else operation.attributes.get("pads")
    filler = program.scalar(operands[1]) if any(operands[1:2]) else operation.attributes.get("value", 0)
    rank = len(program.shape(data))
    if not reader or not pads or filler != 0 or min(pads) < 0 or len(pads) != 2 * rank or any(reader.outputs[1:]):
        return
    if reader.attributes.get("auto_pad", "NOTSET") == "NOTSET" and not any((*pads[:2], *pads[rank : rank + 2])):
        added = (*pads[2:rank], *pads[rank + 2 :])
        own = reader.attributes.get("pads", (0,) * len(added))
        reader.attributes = {**reader.attributes, "pads": tuple(map(sum, zip(own, added)))}
        program.bypass(operation, data)


def _drop_redundant_step(program: Program, operation: Operation) -> None:
    if operation.op == "Clip" and (relu := program.private_maker(operation.inputs[0], "Relu")):
        program.bypass(relu, relu.inputs[0])
    elif operation.op == "Where" and (negation := program.maker(operation.inputs[0], "Not")):
        if all(reader.op == "Where" for reader in program.readers(operation.inputs[0])):
            for position, name in enumerate((negation.inputs[0], operation.inputs[2], operation.inputs[1])):
                program.set_input(operation, position, name)
            program.remove_unread(negation.outputs)
    elif operation.op == "Mul":  # (1 / x) * y is y / x
        for reciprocal, other in (operation.inputs, operation.inputs[::-1]):
            if (division := program.private_maker(reciprocal, "Div")) and program.scalar(division.inputs[0]) == 1:
                program.set_input(division, 0, other)
                program.remove(operation)
                program.set_output(division, 0, operation.outputs[0])
                return
