"""Which module ran a node, from the exporter's metadata or from the node's name."""

from __future__ import annotations

import re
from itertools import pairwise

from memest.from_onnx.graph import Node
from memest.from_onnx.layers.network import Layer
from memest.from_onnx.reading.signature import recorded_scope

_REPEAT = re.compile(r"_\d+$")


class Scopes:
    """Must be given the nodes in order: only that tells a second call of `relu` from a module named `relu_1`."""

    def __init__(self, stored_names: list[str]) -> None:
        self._owners = {atom for name in stored_names for atom in name.split(".")}
        self._known: dict[str, tuple[str, ...]] = {}
        self._seen: set[str] = set()

    def of(self, node: Node) -> tuple[tuple[str, ...], str]:
        """The paths of the running modules, outermost first, and the ATen operator where it is recorded."""
        if namespace := node.metadata.get("namespace"):
            modules, _, call = namespace.rpartition("/")
            operator = call.partition(": ")[2].split(".")
            return recorded_scope(modules), operator[1] if len(operator) > 1 else ""
        folder = node.name.rpartition("/")[0]
        if folder not in self._known:
            self._known[folder] = self._named_scope(folder)
        return self._known[folder], ""

    def _named_scope(self, folder: str) -> tuple[str, ...]:
        """`/layer1/layer1.0/relu_1` runs in layer1, layer1.0 and layer1.0.relu."""
        scope: list[str] = []
        path = previous = ""
        for part in filter(None, folder.split("/")):
            # A numbered child repeats its parent's name.
            own = part[len(previous) + 1 :] if previous and part.startswith(previous + ".") else part
            full = f"{path}.{own}" if path else own
            first_call = _REPEAT.sub("", full)
            path = first_call if first_call in self._seen and own not in self._owners else full
            previous = part
            self._seen.add(path)
            scope.append(path)
        return tuple(scope)


def fill_missing_scopes(layers: list[Layer], recorded: list[bool]) -> None:
    """The optimiser makes some nodes without metadata. They run in what their neighbours have in common."""
    if all(recorded) or not any(recorded):
        return
    known = [index for index, has_scope in enumerate(recorded) if has_scope]
    for before, after in pairwise(known):
        for layer in layers[before + 1 : after]:
            layer.scope = tuple(path for path in layers[before].scope if path in layers[after].scope)
