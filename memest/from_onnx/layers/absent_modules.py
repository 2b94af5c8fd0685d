"""Finds the modules whose weights the default exporter lists, but which left no node in the file."""

from __future__ import annotations

import re

from memest.from_onnx.layers.network import Network
from memest.from_onnx.layers.roles import signature_of
from memest.notes import Note

_MODULES_NAMED = 3


def note_absent_modules(network: Network) -> None:
    """The file has no shapes for them, and can't tell them from aliases of modules that it has."""
    graph = network.graph
    weights = {name: path for name, kind, path in signature_of(graph) if kind == "PARAMETER"}
    if not weights:
        return
    present = {path for scope in {layer.scope for layer in network.layers} for path in scope}
    present |= {name.rpartition(".")[0] for name in network.roles}
    absent = {name: path for name, path in weights.items() if path.rpartition(".")[0] not in present}
    if absent:
        mentions = [layer.recorded_call for layer in network.layers]
        mentions += [each.metadata.get("pkg.onnxscript.optimizer.folded_from", "") for each in graph.tensors.values()]
        used = set(re.findall(r"[\w.]+", " ".join(mentions)))
        absent = {name: path for name, path in absent.items() if used.isdisjoint((name, path))}
    if modules := list(dict.fromkeys(path.rpartition(".")[0] for path in absent.values() if path.endswith(".weight"))):
        network.assumptions.append(
            Note(
                "The model has modules that left no node in the file: {}{}. Their memory is not counted, unless they "
                "are aliases of modules that the file has. Export every output, or give memest the code.",
                ", ".join(modules[:_MODULES_NAMED]),
                f" and {len(modules) - _MODULES_NAMED} more" * (len(modules) > _MODULES_NAMED),
            )
        )
