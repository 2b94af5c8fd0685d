"""The tree of modules that the paths of a model's parameters spell out."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator

Structure = tuple[str, ...]  # the paths of a module's parameters, relative to it


def parent_of(path: str) -> str:
    return path.rpartition(".")[0]


def name_of(path: str) -> str:
    return path.rpartition(".")[2]


def ancestors(path: str) -> Iterator[str]:
    """Innermost first. The model itself is ""."""
    while path:
        yield (path := parent_of(path))


def is_inside(path: str, module: str) -> bool:
    return not module or path.startswith(f"{module}.")


class ListedModules:
    def __init__(self, parameters: Iterable[str], present: Iterable[str]) -> None:
        """`parameters` are in the order of `named_parameters`, which gives a shared one under each of its names."""
        self.present = {"", *(each for module in present for each in (module, *ancestors(module)))}
        self.parameters: dict[str, list[str]] = defaultdict(list)  # a module comes before its children
        self.children: dict[str, list[str]] = defaultdict(list)
        for path in parameters:
            for module in reversed([*ancestors(path)]):
                if module and module not in self.parameters:
                    self.children[parent_of(module)].append(module)
                self.parameters[module].append(path)
        self.position = {module: index for index, module in enumerate(self.parameters)}

    def absent(self, besides: Collection[str] = ()) -> list[str]:
        """The outermost modules of which the file has nothing."""
        opened = self.present.union(*map(ancestors, besides)).difference(besides)
        accounted = opened.union(besides)
        return [module for module in self.parameters if module not in accounted and parent_of(module) in opened]

    def structure(self, module: str) -> Structure:
        return tuple(path.removeprefix(f"{module}.") for path in self.parameters[module])

    def layer_count(self, module: str) -> int:
        return len(set(map(parent_of, self.parameters[module])))

    def has_own_parameters(self, module: str) -> bool:
        return module in map(parent_of, self.parameters[module])
