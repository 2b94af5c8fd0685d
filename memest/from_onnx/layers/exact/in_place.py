"""Reads from the recorded source whether a call overwrites its input. The export's graph never does."""

from __future__ import annotations

from memest.from_onnx.layers.draft import Draft
from memest.from_onnx.layers.network import ACTIVATIONS, Layer
from memest.from_onnx.layers.source.frames import recorded_stack
from memest.from_onnx.layers.source.statements import Statement

_ARITHMETIC = ("Add", "Sub", "Mul", "Div")
_METHODS = ("Sigmoid", "Tanh", "Exp")


def mark_written_in_place(draft: Draft) -> None:
    position = {layer: index for index, layer in enumerate(draft.network.layers)}
    for layer in draft.each(*_ARITHMETIC, *ACTIVATIONS, *_METHODS):
        statement = layer.stack_trace and recorded_stack(layer.stack_trace, layer.scope)[-1].statement
        if statement and layer.inplace is None:
            x = layer.inputs[0]
            is_last_use = all(position[reader] <= position[layer] for reader in draft.readers(x))
            can_overwrite = is_last_use and x not in draft.roles and draft.shape(x) == draft.shape(layer.outputs[0])
            layer.inplace = can_overwrite and _as_written(draft, layer, statement)


def _as_written(draft: Draft, layer: Layer, statement: Statement) -> bool | None:
    """None where the line doesn't tell."""
    names = {layer.origin, layer.op.lower(), *(("clamp", "relu6") if layer.op == "Clip" else ())}
    if any(f"{name}_" in statement.calls for name in names):
        return True
    is_called = not names.isdisjoint(statement.calls)
    if layer.op not in _ARITHMETIC:
        return statement.in_place_argument if is_called and statement.is_complete else None
    if layer.op == statement.augmented:
        return all(reader.stack_trace != layer.stack_trace for reader in draft.readers(layer.outputs[0]))
    return False if is_called or layer.op in statement.operators else None
