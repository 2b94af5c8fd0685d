"""What the nodes' metadata shows of the run that the exporter traced."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping

from memest.from_onnx.graph import Node
from memest.from_onnx.omissions.listed_modules import is_inside, name_of, parent_of
from memest.from_onnx.reading.program import Program
from memest.from_onnx.reading.signature import folded_from, recorded_scope

_PARAMETER = re.compile(r"%(p_\w+)")
# torch.export numbers each operator's calls before it drops those that no output needs.
_NUMBERED_CALL = re.compile(
    r"(?:^|%)(conv[123]d|convolution|linear|embedding|layer_norm|group_norm|prelu)(?:_(\d{1,6}))?(?![\w.])",
    re.MULTILINE,
)


class RecordedRun:
    def __init__(self, program: Program, weights: Mapping[str, str]) -> None:
        """`weights` maps each parameter's name in the recorded calls to its path."""
        self._weights, self._listed = weights, set(weights.values())
        self.last_node: dict[str, int] = {}  # of each module that was called
        self.used: set[str] = set()
        self.shared: set[str] = set()  # the names of a parameter that one module has read under another's name
        self.borrowed_tables: dict[str, None] = {}  # the modules under whose name another one looks up embeddings
        self._last_with_weights = -1
        self._names: set[str] = set()
        for index, node in enumerate(program.main.all_nodes()):
            self._add(index, node)
        stored = {name for subgraph in program.main.with_nested() for name in subgraph.stored}
        self.used |= self._listed & stored.union(*map(folded_from, program.tensor_metadata.values()))
        self._names |= stored

    def _add(self, index: int, node: Node) -> None:
        scope = recorded_scope(node.metadata.get("namespace", "").rpartition("/")[0])
        call = node.metadata.get("pkg.torch.onnx.fx_node", "")
        self.last_node.update(dict.fromkeys(scope, index))
        self._names.update(node.outputs, (call,))
        for path in filter(None, map(self._weights.get, _PARAMETER.findall(call))):
            self.used.add(path)
            self._last_with_weights = index
            if scope and (own := f"{scope[-1]}.{name_of(path)}") != path and own in self._listed:
                self.shared |= {own, path}
                if node.op == "Gather":
                    self.borrowed_tables[parent_of(path)] = None

    def goes_on_after_the_owner_of(self, module: str) -> bool:
        """The items of a ModuleList may run anywhere in the code of the module that has the list."""
        owner = parent_of(module)
        while name_of(module).isdecimal() and owner and owner not in self.last_node:
            module, owner = owner, parent_of(owner)
        ends = [index for each, index in self.last_node.items() if each == owner or is_inside(each, owner)]
        return bool(owner) and max(ends, default=self._last_with_weights) < self._last_with_weights

    def skipped_calls(self) -> list[str]:
        """The operator of each call that is missing from the numbering."""
        numbers: dict[str, set[int]] = defaultdict(set)
        for operator, number in _NUMBERED_CALL.findall("\n".join(self._names)):
            numbers[operator].add(int(number or 0))
        return [operator for operator, found in numbers.items() for _ in range(max(found) + 1 - len(found))]
