"""Which rows a report shows: the layers, folded by module or cut to the largest."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from memest.notes import Text, worded
from memest.report.names import Name, names_of
from memest.report.text import counted
from memest.result import Estimate, LayerMemory

COLUMNS = ("activation", "saved", "weights", "gradient", "workspace")
PEAKS = ("allocated", "reserved", "process")
_DEEPEST = 16  # levels of modules in a tree


@dataclass
class View:
    result: Estimate
    depth: int | None = None
    top: int | None = None
    width: int = 0
    keywords: bool = False  # the reader calls memest from Python
    warnings: bool = True  # False when the caller prints the warnings and the script's traceback itself
    full: bool = False  # the terminal's report on code is not shortened
    has_short_names: bool = False  # its table shows those, so its sentences do too

    def __post_init__(self) -> None:
        layers, peak_layer = self.result.layers, self.result.peak.layer_index
        self.layer_names = names_of(layers)  # one for each of the result's layers
        groups = _group(layers, self.depth)
        shown = [Branch.of(name, members, layers, self.layer_names) for name, members in groups]
        if self.top is not None:
            shown = sorted(shown, key=lambda branch: -footprint(branch.row))[: self.top]
        self.rows, self.row_names = [branch.row for branch in shown], [branch.name for branch in shown]
        self.hidden = len(groups) - len(shown)  # how many rows `top` left out
        # It is -1 when the peak lies in none of the rows.
        self.peak_row = next((row for row, branch in enumerate(shown) if peak_layer in branch.members), -1)

    def worded(self, text: Text) -> str:
        """With its options as this reader would type them."""
        return worded(text, self.keywords)

    def name_in_table(self, index: int) -> str:
        name = self.layer_names[index]
        return name.short if self.has_short_names else name.full

    def index_of(self, layer: str) -> int:
        """-1 for a name that no layer has, such as that of a module in a real run."""
        return next((index for index, row in enumerate(self.result.layers) if row.name == layer), -1)

    def name_of(self, layer: str) -> Name:
        index = self.index_of(layer)
        return self.layer_names[index] if index >= 0 else Name(layer, layer)


class Branch(NamedTuple):
    """One layer, or a module with the sums of its layers."""

    row: LayerMemory
    name: Name
    members: list[int]  # the indices of its layers
    parent: int = -1  # in a tree, the index of its module's branch

    @classmethod
    def of(cls, module: str, members: list[int], layers: Sequence[LayerMemory], names: Sequence[Name]) -> Branch:
        if len(members) == 1:
            return cls(layers[members[0]], names[members[0]], members)
        return cls(merge(module, [layers[index] for index in members]), Name(module, module), members)


def footprint(layer: LayerMemory) -> int:
    """What `top` ranks by. What a layer saves is often its own output, so only the larger of the two counts."""
    return max(layer.activation, layer.saved) + layer.weights + layer.gradient + layer.workspace


def module_path(layer: LayerMemory) -> list[str]:
    """Files that don't come from PyTorch have no modules, but often scopes in their names."""
    return layer.module.split(".") if layer.module else [scope for scope in layer.name.split("/")[:-1] if scope]


def merge(name: str, layers: Sequence[LayerMemory]) -> LayerMemory:
    """One row for a module. Scratch buffers are alive one at a time, so its workspace is the largest."""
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


def tree(layers: Sequence[LayerMemory], names: Sequence[Name]) -> list[Branch]:
    """Every module of two layers or more, each followed by what it holds."""
    branches: list[Branch] = []

    def grow(members: list[int], depth: int, parent: int) -> None:
        groups = _group([layers[index] for index in members], depth if depth <= _DEEPEST else None)
        for name, places in groups:
            inside = [members[place] for place in places]
            if len(inside) == len(members) > 1:  # skip a level that holds only one module
                grow(inside, depth + 1, parent)
                continue
            branches.append(Branch.of(name, inside, layers, names)._replace(parent=parent))
            if len(inside) > 1:
                grow(inside, depth + 1, len(branches) - 1)

    grow(list(range(len(layers))), 1, -1)
    return branches
