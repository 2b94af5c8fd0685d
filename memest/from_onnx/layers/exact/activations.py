"""Activations and other one-kernel functions that the exporters spell out as arithmetic."""

from __future__ import annotations

from math import isclose, pi, sqrt

from memest.from_onnx.layers.draft import Draft, other_input
from memest.from_onnx.layers.network import Layer
from memest.from_onnx.layers.source.frames import recorded_stack
from memest.notes import deciding

_CUSTOM_GELU = deciding(
    "A GELU is written out in the form that custom autograd functions use, so it is assumed to save only its input. "
    "As plain arithmetic it would save four more tensors of that size.",
    layer_types=("Gelu",),
)


def fuse_activations(draft: Draft, keeps_most: bool) -> None:
    for gate in draft.each("Sigmoid", "HardSigmoid", "Tanh"):
        _fuse_gated(draft, gate)
    for curve in draft.each("Erf", "Tanh"):
        _fuse_gelu(draft, curve, keeps_most)
    for root in draft.each("Sqrt"):
        inverse = draft.next(root, "Reciprocal", "Div")
        if inverse and (inverse.op == "Reciprocal" or draft.scalar(inverse.inputs[0]) == 1):
            draft.fuse(inverse, "Rsqrt", root.inputs)


def _written_by_hand(layer: Layer) -> bool:
    """Whether the exporter's record shows that the author called this primitive."""
    return layer.origin in ("sigmoid", "hardsigmoid", "tanh", "erf")


def _fuse_gated(draft: Draft, gate: Layer) -> None:
    """x * sigmoid(x), x * hardsigmoid(x) and x * tanh(softplus(x))."""
    source: Layer | None = draft.maker(gate.inputs[0], "Softplus") if gate.op == "Tanh" else gate
    product = draft.next(gate, "Mul")
    if not source or not product or _written_by_hand(gate) or other_input(product, gate) != source.inputs[0]:
        return
    if gate.op != "HardSigmoid" or isclose(gate.attributes.get("alpha", 0.2), 1 / 6, rel_tol=1e-3):
        draft.fuse(product, {"Sigmoid": "Silu", "HardSigmoid": "HardSwish", "Tanh": "Mish"}[gate.op], source.inputs)


def _fuse_gelu(draft: Draft, curve: Layer, keeps_most: bool) -> None:
    """0.5 x (1 + erf(x / √2)), or with tanh(√(2/π) (x + 0.044715 x³)), in any order of the factors."""
    custom = _factored_gelu_input(draft, curve)
    is_applied = _runs_in_a_custom_function(curve) if custom else None
    if custom and (keeps_most if is_applied is None else not is_applied):
        return
    x = custom or _gelu_input(draft, curve)
    shifted = draft.next(curve, "Add")
    first = draft.next(shifted, "Mul")
    if x is None or not shifted or not first or (_written_by_hand(curve) and not custom):
        return
    if draft.scalar(other_input(shifted, curve)) != 1:
        return
    factor = other_input(first, shifted)
    last: Layer | None = first
    if draft.scaled(draft.maker(factor)) != (x, 0.5):
        last = draft.next(first, "Mul")
        factors = (factor, other_input(last, first)) if last else ()
        if x not in factors or 0.5 not in map(draft.scalar, factors):
            return
    elif curve.op == "Erf" and curve.scope and not curve.origin:
        return  # the TorchScript exporter halves last, so `x * 0.5 * (1 + erf(...))` is the author's own formula
    if last and custom:
        draft.fuse(last, "CustomGelu", (x,))
        if is_applied is None and _CUSTOM_GELU not in draft.network.assumptions:
            draft.network.assumptions.append(_CUSTOM_GELU)
    elif last:
        draft.fuse(last, "Gelu", (x,), approximate="tanh" if curve.op == "Tanh" else "none")


def _runs_in_a_custom_function(curve: Layer) -> bool | None:
    """None where the file has no source for the formula."""
    calls = [frame.statement.calls for frame in recorded_stack(curve.stack_trace, curve.scope) if frame.statement]
    if any("apply" in each for each in calls):
        return True
    return False if calls and "tanh" in calls[-1] else None


def _factored_gelu_input(draft: Draft, curve: Layer) -> str | None:
    """tanh(√(2/π) x (1 + 0.044715 x x)): the form written for fusing, which often has a backward of its own."""
    product = draft.maker(curve.inputs[0], "Mul") if curve.op == "Tanh" else None
    if not product or not draft.maker(product.inputs[1], "Add"):
        return None
    scaled = draft.scaled(draft.maker(product.inputs[0]))
    return scaled[0] if scaled and isclose(scaled[1], sqrt(2 / pi), rel_tol=1e-3) else None


def _gelu_input(draft: Draft, curve: Layer) -> str | None:
    scaled = draft.scaled(draft.maker(curve.inputs[0]))
    if not scaled or not isclose(scaled[1], sqrt(0.5 if curve.op == "Erf" else 2 / pi), rel_tol=1e-3):
        return None
    if curve.op == "Erf":
        return scaled[0]
    total = draft.maker(scaled[0], "Add")
    for x in total.inputs if total else ():
        term = total and draft.scaled(draft.maker(other_input(total, x)))
        # The exporter cubes by multiplying. A Pow shows that the author wrote the formula, which then runs as written.
        cube = draft.maker(term[0], "Pow" if curve.origin == "gelu" else "Mul") if term else None
        if cube and x in cube.inputs:
            return x
    return None
