"""Finds the parts of a PyTorch model that the default exporter lists or numbers, but which left no node in the file."""

from __future__ import annotations

from memest.from_onnx.graph import Omissions
from memest.from_onnx.omissions.aliases import regrouped_modules, shared_modules
from memest.from_onnx.omissions.listed_modules import ListedModules, ancestors, name_of, parent_of
from memest.from_onnx.omissions.recorded_run import RecordedRun
from memest.from_onnx.reading.program import Program
from memest.from_onnx.reading.signature import signature_of

_POOLER = "pooler"  # in transformers, one Linear on one vector of each sample


def find_omissions(program: Program) -> Omissions:
    weights = {name: path for name, kind, path in signature_of(program.metadata) if kind == "PARAMETER"}
    if not weights or not (run := RecordedRun(program, weights)).last_node:
        return Omissions()
    listed = ListedModules(weights.values(), present=[*run.last_node, *map(parent_of, run.used)])
    heads = [table for table in run.borrowed_tables if table not in run.last_node]
    aliases = shared_modules(listed, run.shared)
    absent = listed.absent(besides=aliases)
    poolers = [module for module in absent if name_of(module) == _POOLER and listed.layer_count(module) == 1]
    skipped = run.skipped_calls()
    drops_calls = len(skipped) > len(poolers)
    if absent and not drops_calls:
        aliases += regrouped_modules(listed, besides=aliases)
        absent = listed.absent(besides=aliases)
    holders = {each for alias in aliases for each in ancestors(alias)} - listed.present

    def is_idle(module: str) -> bool:
        """A call that the exporter dropped leaves a gap in its numbering, unless no later call is left to show it."""
        if drops_calls or listed.layer_count(module) > 1:
            return False
        return parent_of(module) in holders or run.goes_on_after_the_owner_of(module)

    idle = dict.fromkeys(module for module in absent if module in poolers or is_idle(module))
    return Omissions(
        modules=(*(module for module in absent if module not in idle), *heads),
        idle_layers=tuple(idle),
        aliases=tuple(aliases),
        # Equal calls are merged into one, which leaves a gap too. A model hardly ever repeats a convolution so.
        convolutions=sum(operator.startswith("conv") for operator in skipped),
    )
