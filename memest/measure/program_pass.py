"""Runs on the GPU the same steps that were traced for a module or a config."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from memest.from_torch.module.step import Program
from memest.measure import native
from memest.measure.probe import Probe
from memest.measure.request import Place, Progress, Reading
from memest.measure.torch_pass import on_the_gpu, read_steps


def measure(saved: bytes, cap: int | None, progress: Progress) -> Reading:
    """Runs in the child."""

    def run(probe: Probe) -> Reading:
        program: Program = native.loaded(saved)
        with program.libraries():
            return read_steps(lambda: _prepare(program, probe), _explain, "cuda", probe, progress)

    return on_the_gpu(cap, run)


def _prepare(program: Program, probe: Probe) -> Callable[[], None]:
    build, forward = program.build, program.forward

    def build_watched() -> nn.Module:
        model = build()
        native.fill_missing_weights(model)
        native.watch(model, probe)
        return model

    def forward_then_loss() -> Any:
        probe.enter(None, "forward")
        output = forward()
        probe.enter(None, "loss" if program.is_training else "forward")
        return output

    program.build, program.forward = build_watched, forward_then_loss  # type: ignore[method-assign]
    register_optimizer_step_pre_hook(lambda *_: probe.enter(None, "optimizer"))
    return program.prepare()


def _explain(place: Place) -> tuple[str | None, str]:
    return str(place.layer or ""), "The inputs are made up; give example tensors if the model needs certain values."
