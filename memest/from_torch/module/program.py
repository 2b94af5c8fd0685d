"""The step of an nn.Module or a factory, on its example inputs."""

from __future__ import annotations

from contextlib import AbstractContextManager

from torch import nn

from memest.from_torch.module.example import Arguments, Example
from memest.from_torch.module.source import ModelSource
from memest.from_torch.module.step import Program
from memest.options import Options


class ModuleProgram(Program):
    def __init__(self, source: ModelSource, example: Example, options: Options) -> None:
        super().__init__(options)
        self.source, self.example = source, example

    def running(self) -> AbstractContextManager[object]:
        return self.source.running()

    def build(self) -> nn.Module:
        return self.source.build()

    def make_batch(self) -> Arguments:
        return self.example.make(self.options, self.dtype)
