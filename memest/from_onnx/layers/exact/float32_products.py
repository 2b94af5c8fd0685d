"""Products that the author runs in fp32 for their range, as in `q.float() @ k.float()` with autocast off.

An fp32 export has no cast there. The TorchScript exporter leaves one that changes nothing, and the default exporter
names it in the code that it generates for the `autocast` block.
"""

from __future__ import annotations

from dataclasses import replace

from memest.from_onnx.layers.draft import Draft
from memest.from_onnx.layers.network import VIEWS, Layer
from memest.from_onnx.layers.source.frames import follows_a_cast_in_a_block

_KEEP_THEIR_DTYPE = (*VIEWS, "Add", "Sub", "Mul", "Div", "Softmax")


def restore_float32_products(draft: Draft) -> None:
    in_blocks = {
        node.name for node in draft.network.graph.nodes if node.op == "MatMul" and follows_a_cast_in_a_block(node)
    }
    wide: set[str] = set()  # the tensors that are in fp32
    narrowed: dict[str, str] = {}
    for layer in draft.network.layers if in_blocks or draft.cast_to_own_dtype else ():
        still_wide = wide.intersection(layer.inputs) - draft.cast_to_own_dtype
        is_product = layer.op == "MatMul" and all(map(draft.is_activation, layer.inputs))
        if is_product and (layer.name in in_blocks or all(x in still_wide or _is_cast(draft, x) for x in layer.inputs)):
            casts = {x: _cast(draft, layer, x, to_float32=True) for x in layer.inputs if x not in wide}
            inputs = tuple(casts[x].outputs[0] if x in casts else x for x in layer.inputs)
            draft.replace(layer, *casts.values(), replace(layer, inputs=inputs, attributes={"autocast": False}))
            wide.update(layer.outputs)
        elif still_wide and layer.op in _KEEP_THEIR_DTYPE:
            wide.update(layer.outputs)
        elif not wide.isdisjoint(layer.inputs):
            casts = {x: _cast(draft, layer, x) for x in layer.inputs if x in wide and x not in narrowed}
            narrowed |= {name: cast.outputs[0] for name, cast in casts.items()}
            draft.replace(
                layer, *casts.values(), replace(layer, inputs=tuple(narrowed.get(x, x) for x in layer.inputs))
            )
    draft.commit_replacements()


def _is_cast(draft: Draft, name: str) -> bool:
    """A cast after a softmax goes the other way, back to the model's dtype."""
    while name not in draft.cast_to_own_dtype and (view := draft.maker(name, *VIEWS)):
        name = view.inputs[0]
    return name in draft.cast_to_own_dtype and not draft.maker(name, "Softmax")


def _cast(draft: Draft, reader: Layer, name: str, to_float32: bool = False) -> Layer:
    result = draft.add_tensor(name, "cast")
    attributes = {"to_float32": True} if to_float32 else {}
    return Layer(
        f"{reader.name}_cast_{reader.inputs.index(name)}", "Cast", (name,), (result,), attributes, reader.calling_scope
    )
