"""The names that rows are shown by. No two rows share one."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from memest.result import LayerMemory


class Name(NamedTuple):
    full: str
    short: str  # for a narrow column


def names_of(layers: Sequence[LayerMemory]) -> list[Name]:
    """The torch.export exporter only numbers its nodes, as in node_linear_210, so their modules stand in for them.

    A name like /features/features.0/Conv only repeats the module's path and the type, so the path is its short form.
    """
    return list(map(Name, _distinct(layers, ("node_",)), _distinct(layers, ("node_", "/"))))


def _distinct(layers: Sequence[LayerMemory], replaced: tuple[str, ...]) -> list[str]:
    """The rows of one module are told apart by their type, and then by a count: attn/MatMul, attn/MatMul#2."""
    by_module = [bool(layer.module) and layer.name.startswith(replaced) for layer in layers]
    plain = [layer.module if stands_in else layer.name for layer, stands_in in zip(layers, by_module)]
    types, seen = Counter(name for name, _ in set(zip(plain, (layer.type for layer in layers)))), Counter[str]()
    names = []
    for layer, name, stands_in in zip(layers, plain, by_module):
        typed = f"{name}/{layer.type}" if stands_in and types[name] > 1 else name
        seen[typed] += 1
        names.append(typed if seen[typed] == 1 else f"{typed}#{seen[typed]}")
    return names
