"""Works out whether a call overwrites its input. The export's graph never does."""

from __future__ import annotations

from dataclasses import replace

from memest.from_onnx.layers.draft import Draft
from memest.from_onnx.layers.network import ACTIVATIONS, NORMS, VIEWS, Layer
from memest.from_onnx.layers.source.frames import recorded_stack
from memest.from_onnx.layers.source.statements import Statement

_ARITHMETIC = ("Add", "Sub", "Mul", "Div")
_METHODS = ("Sigmoid", "Tanh", "Exp")
_SAVE_THEIR_INPUT = ("Conv", "ConvTranspose", "Linear", *NORMS)


def mark_written_in_place(draft: Draft) -> None:
    position = {layer: index for index, layer in enumerate(draft.network.layers)}
    for layer in draft.each(*_ARITHMETIC, *ACTIVATIONS, *_METHODS):
        statement = layer.stack_trace and recorded_stack(layer.stack_trace, layer.scope)[-1].statement
        if statement and layer.inplace is None:
            x = layer.inputs[0]
            is_last_use = all(position[reader] <= position[layer] for reader in draft.readers(x))
            can_overwrite = is_last_use and x not in draft.roles and draft.shape(x) == draft.shape(layer.outputs[0])
            layer.inplace = can_overwrite and _as_written(draft, layer, statement)


def copy_before_assignments(draft: Draft) -> None:
    """Autograd refuses `x[:, :n] = conv(x[:, :n])`, so a model that trains clones x or joins the parts anew."""
    for assignment in draft.each("AssignSlice"):
        x, values = assignment.inputs
        if _is_saved(draft, x):
            own = draft.add_tensor(x, "copy")
            copy = replace(assignment, name=f"{assignment.name}_copy", op="Copy", inputs=(x,), outputs=(own,))
            draft.replace(assignment, copy, replace(assignment, inputs=(own, values)))
    draft.commit_replacements()


def _is_saved(draft: Draft, name: str) -> bool:
    return any(
        reader.op in _SAVE_THEIR_INPUT or (reader.op in VIEWS and _is_saved(draft, reader.outputs[0]))
        for reader in draft.readers(name)
        if reader.inputs[0] == name
    )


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
