"""nn.LSTMCell and nn.GRUCell. The exporters write out their gates, but CUDA has a fused kernel that saves far more."""

from __future__ import annotations

from dataclasses import replace

from memest.from_onnx.layers.draft import Draft, other_input
from memest.from_onnx.layers.network import Layer


def fuse_cells(draft: Draft) -> None:
    for split in draft.each("Split"):
        if len(split.outputs) == 4 and (total := draft.maker(split.inputs[0], "Add")):
            _fuse_lstm(draft, split, total)
    for candidate in draft.each("Tanh"):
        if total := draft.maker(candidate.inputs[0], "Add"):
            _fuse_gru(draft, candidate, total)


def _fuse_lstm(draft: Draft, gates: Layer, total: Layer) -> None:
    """c = forget * c + input * candidate, and h = output * tanh(c)."""
    products = _products(draft, *total.inputs)
    forget = next(iter(draft.readers(gates.outputs[1])), None)
    kept = draft.next(forget, "Mul")
    new_c = draft.next(kept, "Add")
    if not (products and forget and kept and new_c):
        return
    squashed = next((layer for layer in draft.readers(new_c.outputs[0]) if layer.op == "Tanh"), None)
    if new_h := draft.next(squashed, "Mul"):
        cell = _cell("LSTMCell", new_c, products, other_input(kept, forget))
        draft.replace(new_c, replace(cell, outputs=(new_h.outputs[0], new_c.outputs[0])))
        draft.replace(new_h)


def _fuse_gru(draft: Draft, candidate: Layer, total: Layer) -> None:
    """candidate = tanh(of_input + of_state * reset), and h = (h - candidate) * update + candidate."""
    reset = draft.maker(total.inputs[1], "Mul")
    parts = [draft.maker(name, "Split") for name in (total.inputs[0], *(reset.inputs[:1] if reset else ()))]
    products = _products(draft, *(part.inputs[0] for part in parts if part))
    difference = next((layer for layer in draft.readers(candidate.outputs[0]) if layer.op == "Sub"), None)
    if products and (new_h := draft.next(draft.next(difference, "Mul"), "Add")):
        draft.replace(new_h, _cell("GRUCell", new_h, products, ""))


def _products(draft: Draft, *names: str) -> tuple[Layer, Layer] | None:
    """Those with the input and with the state. A cell that an author writes out has no such parameters."""
    layers = [layer for name in names if (layer := draft.maker(name, "Linear"))]

    def with_weight(name: str) -> Layer | None:
        return next((x for x in layers if x.inputs[1].endswith(name) or f"_{name}" in x.recorded_call), None)

    of_input, of_state = with_weight("weight_ih"), with_weight("weight_hh")
    return (of_input, of_state) if of_input and of_state and of_input.attributes == of_state.attributes else None


def _cell(op: str, last: Layer, products: tuple[Layer, Layer], c: str) -> Layer:
    (x, weight_ih, bias_ih), (h, weight_hh, bias_hh) = (product.inputs for product in products)
    inputs = (x, h, c, weight_ih, weight_hh, bias_ih, bias_hh)
    return replace(last, op=op, inputs=inputs, attributes=products[0].attributes, origin="", recorded_call="")
