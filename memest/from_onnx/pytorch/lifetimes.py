"""Finds when Python drops its last reference to each tensor. No export records that, so it follows the modules."""

from __future__ import annotations

from memest.from_onnx.layers import Layer


def last_references(layers: list[Layer]) -> list[list[str]]:
    """For each layer, the tensors whose last variable goes once it has run.

    Most variables are reassigned as the result moves on. An argument stays until the module that took it returns.
    """
    returns = _returns(layers)
    made_in: dict[str, tuple[str, ...]] = {}
    last: dict[str, int] = {}
    for index, layer in enumerate(layers):
        ends = returns[index]  # of the model's forward, then of each module around the layer, then of the layer
        for name in (*layer.inputs, *layer.holds, *layer.variables):
            if name in made_in:
                depth = _shared_depth(made_in[name], layer.scope)
                last[name] = max(last[name], ends[depth if name in layer.variables else depth + 1])
        for name in layer.outputs:
            made_in[name], last[name] = layer.scope, index
        made_in.pop("", None)
    released: list[list[str]] = [[] for _ in layers]
    for name, index in last.items():
        released[index].append(name)
    return released


def _shared_depth(a: tuple[str, ...], b: tuple[str, ...]) -> int:
    depth = min(len(a), len(b))
    while depth and a[depth - 1] != b[depth - 1]:
        depth -= 1
    return depth


def _returns(layers: list[Layer]) -> list[tuple[int, ...]]:
    returns: list[tuple[int, ...]] = []
    scope: tuple[str, ...] = ()
    ends: tuple[int, ...] = ()
    has_modules = any(layer.scope for layer in layers)
    for index in reversed(range(len(layers))):
        own = layers[index].scope
        if own != scope:
            shared = _shared_depth(own, scope)
            scope, ends = own, (*ends[:shared], *[index] * (len(own) - shared))
        # Without module paths nothing tells where a function ends, and all of the network would be one.
        returns.append((len(layers) - 1 if has_modules else index, *ends, index))
    return returns[::-1]
