"""Builds the public Estimate from a job's timeline and its replay."""

from __future__ import annotations

from collections.abc import Sequence
from heapq import nlargest

from memest.errors import OptionError, ShapeError
from memest.options import settings_of
from memest.planning.job import Job
from memest.planning.verdict import Judge
from memest.result import KINDS, Estimate, FrozenDict, LayerMemory, LiveTensor, Peak, Step, StepPeak, Totals
from memest.timeline.events import Timeline, alive_at
from memest.timeline.replay import Usage

_LARGEST_TENSORS = 10


def estimate_of(job: Job, judged: bool) -> Estimate:
    """`judged`: end with a verdict on the memory that the job is given, and report what happens within it."""
    simulation, workload, options, judge = job.simulation, job.workload, job.options, Judge(job)
    usage = job.usage(job.budget if judged and job.runs_within(job.budget) else None)
    rows = simulation.layers_of(usage.peak_step)
    per_sample, unknown = _per_sample(job)
    assumptions = [*simulation.assumptions, *job.assumptions]
    if usage.skipped:
        leaner = f"{len(usage.skipped)} convolution calls take a leaner plan"
        without = "it runs without its memory pattern" if options.runtime == "onnxruntime" else leaner
        assumptions.append(f"For lack of memory, {without}.")
    if judged and options.margin is None:
        assumptions.append(judge.margin_explained())
    run = _run(simulation.timeline, usage)
    return Estimate(
        model=job.front_end.name,
        kind=job.front_end.kind,
        step=Step(
            options.runtime, workload.mode, workload.precision, workload.optimizer, simulation.loss, job.gpu.name
        ),
        settings=FrozenDict(settings_of(options)),
        batch=workload.batch,
        inputs=workload.inputs,
        outputs=workload.outputs,
        layers=rows,
        totals=_totals(job, rows),
        peak=_peak(job, usage, rows),
        per_sample=per_sample,
        assumptions=tuple(assumptions),
        warnings=(*job.warnings, *simulation.warnings, *unknown),
        incomplete=simulation.incomplete,
        verdict=judge.verdict() if judged else None,
        moments=tuple(usage.moments),
        run=run,
        step_peaks=_by_kind(run),
        largest_tensors=_largest_tensors(simulation.timeline, usage) if job.front_end.is_traced else (),
        leak=simulation.leak,
        coverage=simulation.coverage,
    )


def _per_sample(job: Job) -> tuple[int, list[str]]:
    """From the bytes asked for, because the allocator's rounding would drown the difference."""
    if "batch" not in job.front_end.honours:
        return 0, []
    try:
        return job.at_batch(job.batch + 1).demand.full - job.demand.full, []
    except (ShapeError, OptionError):
        return 0, ["The bytes per batch element are unknown and shown as 0: the model takes no larger batch."]


def _totals(job: Job, rows: Sequence[LayerMemory]) -> Totals:
    return Totals(
        activation=sum(row.activation for row in rows),
        saved=sum(row.saved for row in rows),
        weights=sum(row.weights for row in rows),
        gradient=sum(row.gradient for row in rows),
        workspace=max((row.workspace for row in rows), default=0),
        optimizer=job.simulation.optimizer_state,
        inputs=job.workload.input_bytes,
        kv_cache=job.workload.kv_cache,
    )


def _peak(job: Job, usage: Usage, rows: Sequence[LayerMemory]) -> Peak:
    index, phase, by_kind = usage.peak
    name = rows[index].name if index >= 0 else phase
    breakdown, source = FrozenDict(zip(KINDS, by_kind)), _source(job.simulation.timeline, usage, usage.peak_step)
    return Peak(usage.allocated, usage.reserved, usage.reserved + job.context, name, phase, breakdown, index, source)


def _source(timeline: Timeline, usage: Usage, step: int) -> str:
    """The user's line that is running at a step's peak."""
    if step not in usage.by_step:
        return ""
    origin = timeline.parts[step + 1][usage.by_step[step].position][1].origin
    return origin.source if origin else ""


def _run(timeline: Timeline, usage: Usage) -> tuple[StepPeak, ...]:
    kinds = ("set-up", *timeline.kinds) if timeline.kinds else ()
    return tuple(
        StepPeak(kind, usage.by_step[step].allocated, _source(timeline, usage, step))
        for step, kind in enumerate(kinds, -1)
        if step in usage.by_step
    )


def _by_kind(run: Sequence[StepPeak]) -> tuple[StepPeak, ...]:
    kinds = dict.fromkeys(step.kind for step in run)
    return tuple(max((step for step in run if step.kind == kind), key=lambda step: step.allocated) for kind in kinds)


def _largest_tensors(timeline: Timeline, usage: Usage) -> tuple[LiveTensor, ...]:
    if usage.peak_step not in usage.by_step:
        return ()
    alive = alive_at(timeline, usage.peak_step, usage.by_step[usage.peak_step].position)
    return tuple(
        LiveTensor(buffer.size, buffer.kind, *(buffer.origin or ()))
        for buffer in nlargest(_LARGEST_TENSORS, alive, key=lambda buffer: buffer.size)
    )
