"""Folds any number of layers into a few rows that still add up: repeated blocks together, and small rows in one."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from string import digits

from memest.report.names import Name
from memest.report.view import Branch, footprint, merge, module_path
from memest.result import LayerMemory

_MOST_IN_THE_REST = 0.05  # of all the rows' memory; a module stays whole if opening it would leave more unnamed
_LATER_CALL = re.compile(r"_\d+$")
_MOST_RANGES = 3


class Folding:
    def __init__(self, layers: Sequence[LayerMemory], names: Sequence[Name], peak: int) -> None:
        """`peak` is the index of the layer that keeps its own row, or -1."""
        self._layers, self._names, self._peak = layers, names, peak
        self._root = _Group(layers, (), list(range(len(layers))), peak)

    def rows(self, most: int) -> list[Branch]:
        """At most this many, where three is the least: the peak's, the largest, and the rest."""
        if len(self._layers) <= most:
            return [self._branch(index) for index in range(len(self._layers))]
        peak = [self._branch(self._peak)] if self._peak >= 0 else []
        room = max(most - len(peak), 2)
        shown, rest = _split(self._opened(room), room)
        rows = sorted([*map(self._branch_of, shown), *peak], key=lambda branch: branch.members[0])
        if members := [index for group in rest for index in group.members]:
            row = replace(merge("(smaller rows)", [self._layers[index] for index in members]), outputs=())
            rows.append(Branch(row, Name(row.name, row.name), members))
        return rows

    def _opened(self, room: int) -> list[_Group]:
        """Opens the largest group that it can, again and again."""
        groups = self._root.children
        while True:
            shown, rest = _split(groups, room)
            allowed = max(_size(rest), _MOST_IN_THE_REST * self._root.size)
            tries = ([*(each for each in groups if each is not x), *x.children] for x in shown if x.children)
            if not (opened := next((each for each in tries if _size(_split(each, room)[1]) <= allowed), None)):
                return groups
            groups = opened

    def _branch(self, index: int) -> Branch:
        return Branch(self._layers[index], self._names[index], [index])

    def _branch_of(self, group: _Group) -> Branch:
        if len(group.members) == 1:
            return self._branch(group.members[0])
        layers, name = [self._layers[index] for index in group.members], ".".join(group.path)
        row = merge(name, layers)
        if len({layer.type for layer in layers}) == 1:
            shapes = {tuple(output.shape for output in layer.outputs) for layer in layers}
            row = replace(row, type=f"{len(layers)} x {layers[0].type}", outputs=row.outputs * (len(shapes) == 1))
        elif group.repeats > 1:
            row = replace(row, type=f"{group.repeats} x block", outputs=())
        else:
            row = replace(row, outputs=())
        return Branch(row, Name(name, name), group.members)


def _split(groups: Sequence[_Group], room: int) -> tuple[list[_Group], list[_Group]]:
    """Those that get a row, largest first, and those that share the last one."""
    ranked = sorted(groups, key=lambda group: -group.size)
    return (ranked, []) if len(ranked) <= room else (ranked[: room - 1], ranked[room - 1 :])


def _size(groups: Sequence[_Group]) -> int:
    return sum(group.size for group in groups)


@dataclass(eq=False)
class _Group:
    """The layers of one module, or of the same module in each of several blocks."""

    layers: Sequence[LayerMemory]
    path: tuple[str, ...]  # as it is shown, such as ("layers", "{0-31}", "mlp")
    inside: list[int]  # the indices of its layers
    peak: int  # that layer shows which blocks are alike, but is no member
    repeats: int = 1
    is_leaf: bool = False

    @cached_property
    def members(self) -> list[int]:
        return [index for index in self.inside if index != self.peak]

    @cached_property
    def size(self) -> int:
        return footprint(merge("", [self.layers[index] for index in self.members])) if self.members else 0

    @cached_property
    def children(self) -> list[_Group]:
        return [] if self.is_leaf else [child for child in self._children() if child.members]

    def _children(self) -> Iterator[_Group]:
        depth = len(self.path)
        modules, own = defaultdict[str, list[int]](list), defaultdict[str, list[int]](list)
        for index in self.inside:
            layer = self.layers[index]
            if len(path := module_path(layer)) > depth:
                modules[path[depth]].append(index)
            else:
                own[_operator(layer)].append(index)
        for operator, inside in own.items():
            yield replace(self, path=(*self.path, operator) if operator else self.path, inside=inside, is_leaf=True)
        for name, names in self._blocks(modules):
            inside = sorted(index for each in names for index in modules[each])
            yield replace(self, path=(*self.path, name), inside=inside, repeats=self.repeats * len(names))

    def _blocks(self, modules: dict[str, list[int]]) -> Iterator[tuple[str, list[str]]]:
        """Numbered modules that are alike share a name. With a stem, as in block_3, they must be neighbours too."""
        alike = defaultdict[tuple[str, Hashable], list[str]](list)
        for name, inside in modules.items():
            stem = name.rstrip(digits)
            alike[stem, self._structure(inside) if stem != name else None].append(name)
        for (stem, _), names in alike.items():
            ranges = _ranges(sorted(int(name.removeprefix(stem)) for name in names)) if names[1:] else []
            if not ranges or (stem and ranges[1:]):
                yield from ((name, [name]) for name in names)
            else:
                shown = ranges if len(ranges) <= _MOST_RANGES else [*ranges[:2], "…", ranges[-1]]
                yield f"{stem}{{{','.join(shown)}}}", names

    def _structure(self, inside: list[int]) -> Hashable:
        """Blocks are alike if their modules are. Their operators may differ, as where only the first makes a cast."""
        layers = [self.layers[index] for index in inside]
        modules = [layer for layer in layers if not _operator(layer)] or layers
        return frozenset((*module_path(layer)[len(self.path) + 1 :], layer.type) for layer in modules)


def _operator(layer: LayerMemory) -> str:
    """Such as "add" for the row block.add_2, and nothing for the row of a whole module."""
    name = _LATER_CALL.sub("", layer.name)
    return "" if layer.module in (layer.name, name) else name.removeprefix(f"{layer.module}.")


def _ranges(numbers: Sequence[int]) -> list[str]:
    """Such as "0" and "2-5"."""
    runs = ([number for _, number in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]))
    return [f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs]
