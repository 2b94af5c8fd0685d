"""The step for an ONNX file: on the layers of its graph, or on the module that it was exported from."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from inspect import signature
from typing import cast

import torch
from torch import Tensor, nn

from memest.errors import OptionError
from memest.from_onnx.precision import model_dtypes
from memest.from_torch.module import adapting
from memest.from_torch.module.example import Arguments
from memest.from_torch.module.factory import parse_factory
from memest.from_torch.module.step import Program
from memest.measure import native
from memest.measure.probe import Probe
from memest.measure.request import Request
from memest.measure.runner import Runner
from memest.measure.values import Values
from memest.notes import Note, Setting


class _FileProgram(Program):
    """Has the inputs of the graph, and the loss of the estimate."""

    prefers_own_loss = False

    def __init__(self, request: Request, device: str) -> None:
        super().__init__(replace(request.options, loss=request.loss), device)
        self._request = request

    def named_inputs(self) -> dict[str, Tensor]:
        network = self._request.network
        values = Values(network, model_dtypes(self.options.precision))
        return {name: values.input(name, torch.device(self.device)) for name in network.graph.inputs}


class GraphProgram(_FileProgram):
    """The runner makes its weights on the device, and itself freezes, checkpoints and chooses attention by layer."""

    def __init__(self, request: Request, device: str, probe: Probe) -> None:
        super().__init__(request, device)
        self.options, self._probe = replace(self.options, freeze=(), checkpoint=(), attention="auto"), probe

    def build(self) -> nn.Module:
        return Runner(self._request.network, self._request.options, torch.device(self.device), self._probe)

    def load(self) -> nn.Module:
        return self.build().train(self.is_training)

    def name_modules(self, model: nn.Module) -> None:
        """The runner tells the probe of each layer, by its index."""

    def make_batch(self) -> Arguments:
        return tuple(self.named_inputs().values()), {}


class OriginalProgram(_FileProgram):
    """Runs the module that the file was exported from."""

    def running(self) -> AbstractContextManager[object]:
        factory = parse_factory(self._request.module)
        return factory.as_its_own_program() if factory else nullcontext()

    def build(self) -> nn.Module:
        source = self._request.module
        factory = parse_factory(source)
        module: nn.Module = factory.build() if factory else native.loaded(cast(bytes, source))
        self._parameters = set(signature(module.forward).parameters)
        return module

    def adapt(self, model: nn.Module) -> None:
        """The estimate of a file takes a list of modules for one region, and no call of the module is that region."""
        modules, patterns = dict(model.named_modules()), self.options.checkpoint if self.is_training else ()
        for path in adapting.outermost(adapting.matching(modules, patterns, "checkpoint")):
            if isinstance(modules[path], adapting.NEVER_CALLED):
                cure = Setting("checkpoint", f"{path}.*")
                raise OptionError(Note("{} is a list of modules and is never called. Pass {}.", path, cure))
        super().adapt(model)

    def make_batch(self) -> Arguments:
        """Passes the inputs by name if `forward` has all of their names, and otherwise in the graph's order."""
        inputs = self.named_inputs()
        return ((), inputs) if inputs.keys() <= self._parameters else (tuple(inputs.values()), {})
