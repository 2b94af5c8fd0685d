"""Single PyTorch calls that ONNX has no operator for, and that the exporters write as several nodes."""

from __future__ import annotations

from dataclasses import replace
from itertools import groupby

from memest.from_onnx.layers.draft import Draft, other_input
from memest.from_onnx.layers.network import Layer


def fuse_compound_calls(draft: Draft) -> None:
    for add in draft.each("Add"):
        for term in add.inputs:
            _fuse_added_product(draft, add, term)
    for scatter in draft.each("ScatterND"):
        _fuse_assignment(draft, scatter)
    for product in draft.each("Mul"):
        if product.inputs[0] == product.inputs[1] and not product.origin:  # how TorchScript writes torch.square
            draft.fuse(product, "Square", product.inputs[:1])
    unbound = (layer for layer in draft.each("Slice") if layer.origin == "unbind")
    for _, slices in groupby(unbound, lambda layer: layer.recorded_call):
        _fuse_unbind(draft, list(slices))


def _fuse_unbind(draft: Draft, slices: list[Layer]) -> None:
    first, axes = slices[0], draft.integers(slices[0], "axes", 3)
    if axes and len(slices) == draft.shape(first.inputs[0])[axes[0]]:
        for layer in slices[1:]:
            draft.replace(layer)
        parts = tuple(layer.outputs[0] for layer in slices)
        draft.replace(
            first, replace(first, op="Split", inputs=first.inputs[:1], outputs=parts, attributes={"axis": axes[0]})
        )


def _fuse_added_product(draft: Draft, add: Layer, term: str) -> None:
    """baddbmm and addcmul. The TorchScript exporter multiplies by their scalars even when those are 1."""
    scaled = draft.scaled(draft.maker(term))
    product = draft.maker(scaled[0] if scaled else term, "MatMul", "Mul")
    if not product or not draft.next(product, "Mul", "Add"):
        return
    addend, alpha = other_input(add, term), scaled[1] if scaled else 1.0
    scaled_addend = draft.scaled(draft.maker(addend))
    if product.op == "Mul":
        if add.origin == product.origin == "addcmul" or (scaled and scaled[1] == 1 and term == add.inputs[1]):
            draft.fuse(add, "AddProduct", (*product.inputs, addend), alpha=alpha)
    elif product.origin == "baddbmm" or (scaled and scaled_addend and _is_unrecorded_bmm(draft, product)):
        addend, beta = scaled_addend or (addend, 1.0)
        draft.fuse(add, "AddBatchedProduct", (*product.inputs, addend), alpha=alpha, beta=beta)


def _is_unrecorded_bmm(draft: Draft, product: Layer) -> bool:
    return not product.origin and all(len(draft.shape(name)) == 3 for name in product.inputs)


def _fuse_assignment(draft: Draft, scatter: Layer) -> None:
    """`x[:, 1:] = values` is exported with the index of every element, which PyTorch never builds."""
    x, indices, values = scatter.inputs
    whole, part = draft.shape(x), draft.shape(values)
    is_slice = len(part) == len(whole) and all(own <= size for own, size in zip(part, whole))
    if (
        is_slice
        and draft.is_activation(x)
        and draft.maker(indices, "Concat")
        and not draft.tensors[indices].depends_on_input
    ):
        draft.fuse(scatter, "AssignSlice", (x, values))
