"""Stands for a front end in the protected process, for a model that brings code: a factory, or remote code."""

from __future__ import annotations

import os
import pkgutil
import sys
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

from memest.hardware.gpu import Gpu
from memest.options import Inputs, Options, Settings
from memest.running.process import ProtectedProcess
from memest.running.secrets import mask_simulation
from memest.timeline.allocator import Allocator
from memest.timeline.front_end import Capabilities, FrontEnd, Settled, Simulation, Workload
from memest.timeline.torch_allocator import torch_allocator

_served: list[FrontEnd] = []  # in the protected process


class Opening(NamedTuple):
    function: str  # "module:function", which takes the other three
    model: Any
    inputs: Inputs
    settings: Settings

    def __call__(self) -> Any:
        return pkgutil.resolve_name(self.function)(self.model, self.inputs, self.settings)

    def protected(self) -> Any:
        """The result of the call, from a protected process that then ends."""
        with self.new_process() as process:
            return process.call("operator:call", self)

    def new_process(self) -> ProtectedProcess:
        """It finds the modules that the caller would, and the caller sees what it prints."""
        name, options = os.fsdecode(self.model).strip(), Options.of(None, **self.settings)
        return ProtectedProcess(name, options, search_path=sys.path, shows_output=True)


def open_protected(opening: Opening) -> tuple[ProxyFrontEnd, Options]:
    process = opening.new_process()
    try:
        name, kind, capabilities, options = process.call(f"{__name__}:_open", opening)
    except BaseException:
        process.close()
        raise
    return ProxyFrontEnd(opening, process, name, kind, capabilities), options


@dataclass
class ProxyFrontEnd:
    opening: Opening
    process: ProtectedProcess
    name: str
    kind: str
    capabilities: Capabilities

    def settle(self, options: Options) -> Settled:
        return cast(Settled, self._forward("settle", options))

    def workload(self, options: Options, gpu: Gpu) -> Workload:
        return cast(Workload, self._forward("workload", options, gpu))

    def simulate(self, options: Options, gpu: Gpu) -> Simulation:
        simulation: Simulation = self._forward("simulate", options, gpu)
        simulation.assumptions += self.process.attempts.assumptions
        simulation.warnings += self.process.attempts.warnings
        simulation.doubts += self.process.attempts.doubts
        return mask_simulation(simulation, self.process.secrets)

    def make_allocator(self, options: Options, cap: int | None) -> Allocator:
        return torch_allocator(options, cap)

    def size(self, options: Options) -> int:
        return cast(int, self._forward("size", options))

    def with_size(self, options: Options, size: int) -> Options:
        return cast(Options, self._forward("with_size", options, size))

    def close(self) -> None:
        self.process.close()

    def _forward(self, method: str, *arguments: object) -> Any:
        if not self.process.is_alive:  # it crashed while advice tried a change, and other changes follow
            self.process = open_protected(self.opening)[0].process
        return self.process.call(f"{__name__}:_call", method, *arguments)


def _open(opening: Opening) -> tuple[str, str, Capabilities, Options]:
    front_end, options = opening()
    _served.append(front_end)
    return front_end.name, front_end.kind, front_end.capabilities, options


def _call(method: str, *arguments: object) -> object:
    return getattr(_served[0], method)(*arguments)
