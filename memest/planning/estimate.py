"""Builds the public Estimate from a job's timeline and its replay."""

from __future__ import annotations

from collections.abc import Sequence

from memest.hardware.gpu import free_memory
from memest.notes import as_string, deciding
from memest.options import settings_of
from memest.planning.assumptions import by_effect, chosen_options
from memest.planning.by_line import peak_by_line
from memest.planning.causes import alive_at_peak, bound_explained
from memest.planning.display import display_remarks
from memest.planning.guess_range import guess_range
from memest.planning.job import Job
from memest.planning.largest_tensors import largest_tensors
from memest.planning.loss_row import with_loss_row
from memest.planning.padding import padding_remarks
from memest.planning.per_sample import per_sample
from memest.planning.verdict import margin_explained, verdict_of
from memest.result import (
    KINDS,
    BenchmarkSearch,
    Estimate,
    FrozenDict,
    LayerMemory,
    Peak,
    Step,
    StepPeak,
    Totals,
)
from memest.timeline.benchmark_search import has_searches, search_readings
from memest.timeline.events import Timeline
from memest.timeline.replay import Usage
from memest.timeline.torch_allocator import torch_allocator

_TIMED_PLANS = deciding(
    "With cudnn.benchmark, timing picks each convolution's algorithm, so a real run may take other workspaces. The "
    "search for them counts for neither the peak nor the need.",
    "workspace",
)


def estimate_of(job: Job, judged: bool, with_range: bool = True) -> Estimate:
    """`judged` adds a verdict on the job's memory, and reports what happens within that memory.

    `with_range` says how far an export's guesses could move the peak. A pick doesn't need that: it allows for them.
    """
    simulation, workload, options = job.simulation, job.workload, job.options
    usage = job.usage_as_reported(judged)
    rows, usage = with_loss_row(job, simulation.layers_of(usage.peak_step), usage)
    verdict = verdict_of(job) if judged else None
    warnings = [*job.warnings, *simulation.doubts, *simulation.warnings]
    if (sample := per_sample(job)) is None:
        warnings.append("The bytes per batch element are unknown and shown as 0: the model takes no larger batch.")
    both_sides = guess_range(job, usage.allocated) if with_range else ()
    assumptions = [*simulation.assumptions, *both_sides, *job.about_the_allocator(), *job.assumptions]
    if usage.skipped:
        largest = max(each.size for each in usage.skipped)
        assumptions.append(deciding(_without_workspaces(options.runtime, len(usage.skipped)), size=largest))
    if judged and job.working_cap not in (None, job.budget):
        limited = f"It runs with gpu_mem_limit set to {job.working_cap}; with a higher limit it may not."
        assumptions.append(deciding(limited, "gaps"))
    if judged and options.margin is None:
        assumptions.append(deciding(margin_explained(job), "margin"))
    search = None
    if job.capabilities.is_traced and has_searches(simulation.timeline):
        search = _benchmark_search(job)
        assumptions.append(_TIMED_PLANS)
    run = _run(simulation.timeline, usage)
    alive = alive_at_peak(simulation.timeline, usage) if job.capabilities.is_traced else []
    tensors, by_line = largest_tensors(alive), peak_by_line(alive)
    sources = [*(each.source for each in (*run, *tensors, search, simulation.leak) if each), *by_line]
    remarks = *simulation.remarks, *padding_remarks(job, verdict), *display_remarks(job, verdict)
    work = workload.mode, workload.precision, workload.optimizer
    return Estimate(
        model=job.front_end.name,
        kind=job.front_end.kind,
        is_traced=job.capabilities.is_traced,
        runs_own_loop=job.capabilities.runs_own_loop,
        step=Step(options.runtime, *work, simulation.loss, job.gpu.name, max(options.devices, workload.devices)),
        settings=FrozenDict(settings_of(options)),
        batch=workload.batch,
        inputs=workload.inputs,
        outputs=workload.outputs,
        layers=rows,
        totals=_totals(job, rows),
        peak=_peak(job, usage, rows),
        per_sample=sample or 0,
        assumptions=by_effect(assumptions, job, usage, rows, verdict),
        assumed=chosen_options(job),
        warnings=tuple(dict.fromkeys(map(as_string, warnings))),
        incomplete=simulation.incomplete,
        doubts=tuple(dict.fromkeys(map(as_string, simulation.doubts))),
        remarks=tuple(map(as_string, remarks)),
        bound=bound_explained(alive, usage.allocated),
        verdict=verdict,
        moments=tuple(usage.moments),
        run=run,
        step_peaks=_by_kind(run),
        peak_by_line=FrozenDict(by_line),
        benchmark_search=search,
        largest_tensors=tensors,
        source_lines=FrozenDict({line: code for line in sources if (code := simulation.source_lines.get(line))}),
        arguments=simulation.arguments,
        is_command=simulation.is_command,
        leak=simulation.leak,
        coverage=simulation.coverage,
        host=simulation.host,
        stages=simulation.stages,
    )


def _without_workspaces(runtime: str, count: int) -> str:
    if runtime == "onnxruntime":
        return "Memory is too short for ONNX Runtime's memory pattern, so it allocates the tensors one by one."
    calls = "One convolution call has" if count == 1 else f"{count} convolution calls have"
    return f"{calls} no room for a workspace, so cuDNN uses an algorithm that needs less and may be slower."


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


def _benchmark_search(job: Job) -> BenchmarkSearch | None:
    """What a search takes depends on what is free, so there are no readings for a job that overflows the card."""
    if job.working_cap is None:
        return None
    timeline, allocator = job.simulation.timeline, torch_allocator(job.options, job.budget, job.allocator_settings)
    readings = search_readings(timeline, allocator, free_memory(job.gpu, job.options) - job.context)
    allocated, _, workspace, step, position = max(readings)
    reserved = max(each.reserved for each in readings)
    _, _, row, phase = timeline.parts[step + 1][position]
    place = job.simulation.layers_of(step)[row].name if row >= 0 else "", phase, _line_at(timeline, step, position)
    return BenchmarkSearch(allocated, reserved, reserved + job.context, len(readings), workspace, *place)


def _source(timeline: Timeline, usage: Usage, step: int) -> str:
    """The user's line that is running at a step's peak."""
    return _line_at(timeline, step, usage.by_step[step].position) if step in usage.by_step else ""


def _line_at(timeline: Timeline, step: int, position: int) -> str:
    # An optional workspace serves all calls of one shape and names the first, so the output before it is used.
    earlier = reversed(timeline.parts[step + 1][: position + 1])
    origin = next((buffer.origin for allocates, buffer, _, _ in earlier if allocates and not buffer.optional), None)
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
