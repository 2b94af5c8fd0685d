"""When Python lets go of each tensor. No export records it, but the nesting of modules tells most of it."""

from __future__ import annotations

from memest.layers import Layer


def last_references(layers: list[Layer]) -> list[list[str]]:
    """For each layer, the tensors whose last variable goes once it has run."""
    returns = _returns(layers)
    made_in: dict[str, tuple[str, ...]] = {}
    last: dict[str, int] = {}
    for index, layer in enumerate(layers):
        for name in layer.inputs:
            if name in made_in:
                last[name] = max(last[name], _held_until(layer, index, made_in[name], returns[index]))
        for name in layer.outputs:
            made_in[name], last[name] = layer.scope, index
        made_in.pop("", None)
    released: list[list[str]] = [[] for _ in layers]
    for name, index in last.items():
        released[index].append(name)
    return released


def _held_until(reader: Layer, index: int, made_in: tuple[str, ...], returns: tuple[int, ...]) -> int:
    shared = 0
    while shared < min(len(made_in), len(reader.scope)) and made_in[shared] == reader.scope[shared]:
        shared += 1
    if shared < len(reader.scope):
        return returns[shared]  # an argument, which its caller holds until the module returns
    # Most variables are reassigned as the result moves on. Queries, keys, values and joined branches have their own.
    has_own_variable = reader.op == "Attention" or (reader.op == "Concat" and len(made_in) > shared)
    return returns[-1] if has_own_variable and returns else index


def _returns(layers: list[Layer]) -> list[tuple[int, ...]]:
    """For each layer and each module around it, the last layer of that call."""
    returns: list[tuple[int, ...]] = []
    scope: tuple[str, ...] = ()
    ends: tuple[int, ...] = ()
    for index in reversed(range(len(layers))):
        own = layers[index].scope
        if own != scope:
            ends = tuple(ends[d] if d < len(scope) and scope[d] == path else index for d, path in enumerate(own))
            scope = own
        returns.append(ends)
    return returns[::-1]
