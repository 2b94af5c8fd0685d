"""A module's export, as a value that can be pickled and then opened without torch."""

from __future__ import annotations

from dataclasses import dataclass

import onnx

from memest.from_onnx.front_end import OnnxFrontEnd
from memest.from_onnx.graph import Graph
from memest.from_onnx.model import Model
from memest.from_onnx.reading.program import Program
from memest.from_onnx.reading.stored_values import Store
from memest.options import Options


@dataclass(frozen=True)
class Exported:
    name: str
    serialized: bytes  # the ONNX model, without its weights
    warnings: tuple[str, ...]  # about what the graph lacks
    options: Options

    def opened(self) -> tuple[OnnxFrontEnd, Options]:
        return OnnxFrontEnd(_ExportedModel(self)), self.options


class _ExportedModel(Model):
    def __init__(self, exported: Exported) -> None:
        super().__init__(exported.name, Program(onnx.load_from_string(exported.serialized), Store(None)))
        self._warnings = exported.warnings

    def graph(self, options: Options) -> Graph:
        graph = super().graph(options)
        graph.warnings += self._warnings
        return graph
