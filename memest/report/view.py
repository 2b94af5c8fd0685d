"""Which rows a report shows: the layers, folded by module or cut to the largest."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from memest.report.text import counted
from memest.result import Estimate, LayerMemory

COLUMNS = ("activation", "saved", "weights", "gradient", "workspace")
PEAKS = ("allocated", "reserved", "process")
_DEEPEST = 16  # levels of modules in a tree


class View(NamedTuple):
    result: Estimate
    rows: Sequence[LayerMemory]
    peak_row: int  # -1 when the peak lies in none of the rows
    hidden: int  # how many rows `top` left out
    depth: int | None
    top: int | None
    width: int

    @classmethod
    def of(cls, result: Estimate, *, depth: int | None = None, top: int | None = None, width: int = 0) -> View:
        groups = _group(result.layers, depth)
        rows = [(merge(name, [result.layers[i] for i in members]), members) for name, members in groups]
        if top is not None:
            rows = sorted(rows, key=lambda row: -footprint(row[0]))[:top]
        peak_row = next((i for i, (_, members) in enumerate(rows) if result.peak.layer_index in members), -1)
        return cls(result, [row for row, _ in rows], peak_row, len(groups) - len(rows), depth, top, width)


def footprint(layer: LayerMemory) -> int:
    """What `top` ranks by. What a layer saves is often its own output, so only the larger of the two counts."""
    return max(layer.activation, layer.saved) + layer.weights + layer.gradient + layer.workspace


def module_path(layer: LayerMemory) -> list[str]:
    """Files that don't come from PyTorch have no modules, but often scopes in their names."""
    return layer.module.split(".") if layer.module else [scope for scope in layer.name.split("/")[:-1] if scope]


def merge(name: str, layers: Sequence[LayerMemory]) -> LayerMemory:
    """One row for a module. Scratch buffers are alive one at a time, so its workspace is the largest."""
    if len(layers) == 1:
        return layers[0]
    return LayerMemory(
        name=name,
        type=counted(len(layers), "layer"),
        outputs=layers[-1].outputs,
        activation=sum(layer.activation for layer in layers),
        saved=sum(layer.saved for layer in layers),
        weights=sum(layer.weights for layer in layers),
        gradient=sum(layer.gradient for layer in layers),
        workspace=max(layer.workspace for layer in layers),
        module=name,
    )


def _group(layers: Sequence[LayerMemory], depth: int | None) -> list[tuple[str, list[int]]]:
    """The indices of each module's layers. A layer that lies above `depth` keeps a row of its own."""
    groups: dict[str | int, list[int]] = {}
    for index, layer in enumerate(layers):
        path = module_path(layer) if depth else []
        groups.setdefault(".".join(path[:depth]) if depth and len(path) >= depth else index, []).append(index)
    return [(str(key), members) for key, members in groups.items()]


class Branch(NamedTuple):
    row: LayerMemory
    parent: int  # the index of its module's branch, or -1
    members: list[int]  # the indices of its layers


def tree(layers: Sequence[LayerMemory]) -> list[Branch]:
    """Every module of two layers or more, each followed by what it holds."""
    branches: list[Branch] = []

    def grow(members: list[int], depth: int, parent: int) -> None:
        groups = _group([layers[index] for index in members], depth if depth <= _DEEPEST else None)
        for name, places in groups:
            inside = [members[place] for place in places]
            if len(inside) == len(members) > 1:  # a level with one module says nothing
                grow(inside, depth + 1, parent)
                continue
            branches.append(Branch(merge(name, [layers[index] for index in inside]), parent, inside))
            if len(inside) > 1:
                grow(inside, depth + 1, len(branches) - 1)

    grow(list(range(len(layers))), 1, -1)
    return branches
