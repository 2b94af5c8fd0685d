"""Makes each stage of a pipeline a step of the trace, so that it has its own peak and its own rows."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

from torch import nn

from memest.from_torch.gpu.module_calls import ModuleCall
from memest.from_torch.gpu.record.recorder import Recorder
from memest.from_torch.gpu.record.rows import UNUSED, Row
from memest.from_torch.pipeline.blueprint import Blueprint, Model, Role
from memest.result import LayerMemory


class Stages:
    def __init__(self, recorder: Recorder, blueprint: Blueprint, modules: Mapping[str, nn.Module]) -> None:
        self.called: list[Model] = []  # in order, with one entry for calls that follow each other
        self._recorder = recorder
        self._owners = {id(part): model for model in blueprint.models for part in modules[model.name].modules()}

    @contextmanager
    def around_module(self, call: ModuleCall) -> Iterator[None]:
        recorder = self._recorder
        model = None if recorder.layers.calls else self._owners.get(id(call.module))
        if model and not (self.called and self.called[-1] is model):
            if not recorder.steps or recorder.steps[-1][1] != self._stage_of(model):
                recorder.begin_step(self._stage_of(model))
            self.called.append(model)
        yield

    def _stage_of(self, model: Model) -> str:
        if model.role is Role.AUTOENCODER:
            return "decoder" if any(each.role is Role.DENOISER for each in self.called) else "encoder"
        return model.name.replace("_", " ") if model.role is Role.OTHER else model.role.value


class RowsByStage(Mapping[int, Sequence[LayerMemory]]):
    """A stage's rows, with the weights that they read. By its end, those may have been offloaded or cast again."""

    def __init__(self, by_step: Mapping[int, Sequence[LayerMemory]], recorded: Sequence[Row]) -> None:
        self._by_step, self._recorded = by_step, recorded

    def __getitem__(self, step: int) -> Sequence[LayerMemory]:
        weights = {row.name: row.weights for row in self._recorded}
        rows = (row for row in self._by_step[step] if row.name != UNUSED)
        return [replace(row, weights=sum(each.size for each in weights[row.name])) for row in rows]

    def __contains__(self, step: object) -> bool:
        return step in self._by_step

    def __iter__(self) -> Iterator[int]:
        return iter(self._by_step)

    def __len__(self) -> int:
        return len(self._by_step)
