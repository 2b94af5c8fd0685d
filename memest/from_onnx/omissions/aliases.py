"""Tells which absent modules are other names of modules that the file has.

The exporter lists a shared parameter under each of its names, and reads it under the last.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection

from memest.from_onnx.omissions.listed_modules import (
    ListedModules,
    Structure,
    ancestors,
    is_inside,
    name_of,
    parent_of,
)


def shared_modules(listed: ListedModules, shared: set[str]) -> list[str]:
    """Those that match a module which the file shows to be shared, such as an embedding for two halves of a model."""
    twins: dict[Structure, list[str]] = defaultdict(list)
    for module, parameters in listed.parameters.items():
        if module in listed.present and shared.issuperset(parameters):
            twins[listed.structure(module)].append(module)

    def is_same(module: str, twin: str) -> bool:
        was_handed_on = is_inside(twin, parent_of(module)) and listed.position[module] < listed.position[twin]
        return was_handed_on or name_of(twin) == name_of(module)

    return [each for each in listed.absent() if any(is_same(each, twin) for twin in twins[listed.structure(each)])]


def regrouped_modules(listed: ListedModules, besides: Collection[str]) -> list[str]:
    """Those that a later module is wholly made of, as in `self.stages = nn.Sequential(base.layer1, base.layer2)`."""
    regrouping = _Regrouping(listed, besides)
    for module in listed.parameters:
        if module and module in listed.present:
            regrouping.try_to_explain(module)
    return regrouping.found


class _Regrouping:
    def __init__(self, listed: ListedModules, besides: Collection[str]) -> None:
        self._listed = listed
        self.found: list[str] = []
        self._explained: set[str] = set()
        self._absent: dict[Structure, list[str]] = defaultdict(list)
        outermost = listed.absent(besides)
        self._with_absent_parts = {each for module in outermost for each in ancestors(module)}
        for module in outermost:
            for part in (module, *listed.children[module]):  # deeper down, something matches by chance
                self._absent[listed.structure(part)].append(part)

    def try_to_explain(self, group: str) -> None:
        listed, parent = self._listed, parent_of(group)
        if parent not in self._with_absent_parts or not self._explained.isdisjoint(ancestors(group)):
            return
        # A sibling that is built alike is a copy with weights of its own, such as a teacher or a second head.
        if parent in map(parent_of, self._absent[listed.structure(group)]):
            return
        parts: list[str] = []
        if self._match(group, group, parts) and any(listed.layer_count(part) > 1 for part in parts):
            self.found += parts
            self._explained.add(group)

    def _match(self, module: str, group: str, parts: list[str]) -> bool:
        """Adds to `parts` an absent module that is built like this one, or else one for each of its children."""
        listed = self._listed
        for twin in self._absent[listed.structure(module)]:
            is_earlier = is_inside(twin, parent_of(group)) and listed.position[twin] < listed.position[group]
            if is_earlier and not any(_overlap(twin, taken) for taken in (*self.found, *parts)):
                parts.append(twin)
                return True
        children = listed.children[module]
        return not listed.has_own_parameters(module) and all(self._match(child, group, parts) for child in children)


def _overlap(first: str, second: str) -> bool:
    return first == second or is_inside(first, second) or is_inside(second, first)
