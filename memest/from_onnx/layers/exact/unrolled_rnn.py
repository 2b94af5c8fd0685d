"""An nn.RNN, which the default exporter writes out step by step. PyTorch runs it as one cuDNN call."""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import replace

from memest.from_onnx.layers.draft import Draft
from memest.from_onnx.layers.network import VIEWS, Layer
from memest.notes import Note

_CLASS = "'torch.nn.modules.rnn.RNN'"
_CALL = re.compile(r"_VF\.rnn_(relu|tanh)\(")  # a subclass has another name, but this line
_WEIGHT = re.compile(r"weight_(ih|hh)_l(\d+)(_reverse)?\b")
_PRODUCTS = ("MatMul", "Gemm")


def fuse_unrolled_rnn(draft: Draft) -> None:
    nodes = draft.network.graph.nodes
    named = {node.name for node in nodes if _CLASS in node.metadata.get("pkg.torch.onnx.class_hierarchy", "")}
    by_module = defaultdict[str, list[Layer]](list)
    for layer in draft.network.layers:
        if layer.name in named or _CALL.search(layer.stack_trace):
            by_module[layer.module].append(layer)
    if not by_module:
        return
    for layers in by_module.values():
        starts = [at for at, layer in enumerate(layers) if _weight_of(layer) == ("ih", 0, False)]
        calls = [layers[start:end] for start, end in zip(starts, [*starts[1:], None])]
        weights = _add_weights(draft, calls[0]) if calls else []
        for steps in calls:
            _fuse(draft, steps, weights)
    draft.commit_replacements()
    products = set(draft.each(*_PRODUCTS))
    if unread := [module for module, layers in by_module.items() if not products.isdisjoint(layers)]:
        text = (
            "The file writes out the steps of an RNN ({}) in a form that memest can't read, and cuDNN takes more "
            "memory than those steps do. Export with dynamo=False, or give memest the module itself."
        )
        draft.network.doubts.append(Note(text, unread[0] or "the model"))


def _weight_of(layer: Layer) -> tuple[str, int, bool] | None:
    """Whether a product is with the input or the state, its stacked layer, and whether it runs backwards."""
    found = _WEIGHT.search(layer.recorded_call) if layer.op in _PRODUCTS else None
    return (found[1], int(found[2]), bool(found[3])) if found else None


def _add_weights(draft: Draft, steps: list[Layer]) -> list[tuple[str, str, str]]:
    """W, R and B of each stacked layer, as ONNX's RNN has them."""
    first, found = steps[0], [weight for layer in steps if (weight := _weight_of(layer))]
    directions, has_bias = 1 + any(backwards for _, _, backwards in found), "bias_ih_l0" in first.recorded_call
    width, hidden = draft.shape(first.inputs[0])[-1], draft.shape(first.outputs[0])[-1]

    def add(name: str, *shape: int) -> str:
        dtype = draft.tensors[first.inputs[1]].dtype
        return draft.add_weight(f"{first.module}.{name}", (directions, *shape), dtype, trained=True)

    return [
        (
            add(f"weight_ih_l{depth}", hidden, directions * hidden if depth else width),
            add(f"weight_hh_l{depth}", hidden, hidden),
            add(f"bias_l{depth}", 2 * hidden) if has_bias else "",
        )
        for depth in range(1 + max(depth for _, depth, _ in found))
    ]


def _fuse(draft: Draft, steps: list[Layer], weights: list[tuple[str, str, str]]) -> None:
    """The call takes over the output and the final states, so that nothing reads the steps any more."""
    first, (directions, hidden, _) = steps[0], draft.shape(weights[0][1])
    x, length_and_batch = first.inputs[0], draft.shape(first.inputs[0])[:-1]
    if len(length_and_batch) != 2:
        return
    whole, state = (*length_and_batch, directions * hidden), (directions, length_and_batch[1], hidden)
    last_start = max(at for at, layer in enumerate(steps) if (_weight_of(layer) or ("",))[0] == "ih")
    results = [layer for layer in steps[last_start:] if layer.op in ("Concat", "Tanh", "Relu")]
    joined = [layer for layer in results if layer.origin != "stack" and draft.shape(layer.outputs[0]) == whole][-1:]
    y = joined[0].outputs[0] if joined else draft.add_tensor(first.outputs[0], "output", whole)
    finals = [draft.add_tensor(first.outputs[0], f"state_{depth}", state) for depth in range(len(weights))]
    given = _given_state(draft, steps, state)
    inputs = [name for each in weights for name in (*each, "", "")]
    inputs[3] = given[-1].outputs[0] if given else ""
    activation = "Relu" if any(layer.op == "Relu" for layer in steps) else "Tanh"
    call = replace(first, op="RNN", inputs=(x, *inputs), outputs=(y, *(name for h in finals for name in (h, ""))))
    call.attributes, call.origin, call.recorded_call = {"activations": (activation,) * directions}, "", ""
    draft.replace(first, *given, call)
    for layer in joined:
        draft.replace(layer)
    for layer in [layer for layer in steps if layer.origin == "stack"][-1:]:
        if draft.shape(layer.outputs[0]) == (len(weights) * directions, *state[1:]):
            draft.replace(
                layer, replace(layer, op="Concat", inputs=tuple(finals), attributes={"axis": 0}, recorded_call="")
            )


def _given_state(draft: Draft, steps: list[Layer], shape: tuple[int, ...]) -> list[Layer]:
    """The layers that give the first layer's initial state, if the caller passes one that depends on the input."""
    name = next((layer.inputs[0] for layer in steps if _weight_of(layer) == ("hh", 0, False)), "")
    while (view := draft.maker(name, *VIEWS)) and view.scope == steps[0].scope:
        name = view.inputs[0]
    if not draft.is_activation(name) or draft.shape(name)[1:] != shape[1:] or draft.maker(name) in steps:
        return []
    dense, part = draft.add_tensor(name, "dense"), draft.add_tensor(name, "first_layer", shape)
    label, scope = steps[0].name, steps[0].scope
    return [
        Layer(f"{label}_dense", "Contiguous", (name,), (dense,), {}, scope[:-1]),  # cuDNN takes no other
        Layer(f"{label}_state", "Slice", (dense,), (part,), {"starts": (0,), "axes": (0,)}, scope),
    ]
