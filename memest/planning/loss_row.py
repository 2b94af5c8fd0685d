"""A row for a loss over every token, or for one over every pixel that holds the peak. It is no layer of the model."""

from __future__ import annotations

from dataclasses import replace

from memest.planning.job import Job
from memest.result import LayerMemory, Moment, TensorInfo
from memest.timeline.replay import Usage
from memest.units import MIB

NAME = "loss"
_TYPES = {"cross-entropy": "CrossEntropy", "causal-lm": "CrossEntropy"}


def is_loss_row(row: LayerMemory) -> bool:
    return row.name == NAME and row.type in _TYPES.values()


def with_loss_row(job: Job, rows: tuple[LayerMemory, ...], usage: Usage) -> tuple[tuple[LayerMemory, ...], Usage]:
    outputs, kind = job.workload.outputs, _TYPES.get(job.simulation.loss or "")
    rank = len(outputs[0].shape) if outputs else 0
    holds_the_peak = _is_outside_layers(usage.peak) and job.demand.activations >= MIB
    if not kind or job.capabilities.runs_own_loop or not (rank == 3 or (rank > 3 and holds_the_peak)):
        return rows, usage
    made, saved, gradient = {}, 0, 0
    for allocates, buffer, layer, phase in job.simulation.timeline.parts[-1]:
        if allocates and phase == "loss" and buffer.kind == "activations":
            made[buffer] = buffer.size
        elif allocates and phase == "backward" and layer < 0 and buffer.kind == "gradients":
            gradient += buffer.size
        elif not allocates and phase == "backward":
            saved += made.get(buffer, 0)
    if not made:
        return rows, usage

    def in_the_row(moment: Moment) -> Moment:
        return moment._replace(layer=len(rows)) if _is_outside_layers(moment) else moment

    row = LayerMemory(NAME, kind, (TensorInfo(NAME, (), "float32"),), sum(made.values()), saved, gradient=gradient)
    return (*rows, row), replace(usage, peak=in_the_row(usage.peak), moments=list(map(in_the_row, usage.moments)))


def _is_outside_layers(moment: Moment) -> bool:
    return moment.layer < 0 and moment.phase in ("loss", "backward")
