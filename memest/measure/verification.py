"""Sets a real pass beside its estimate."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from memest.measure import launch
from memest.measure.request import Place, Progress, Reading
from memest.notes import Note, Setting, Text, as_string
from memest.planning.estimate import estimate_of
from memest.planning.job import Job
from memest.planning.loss_row import is_loss_row
from memest.result import Estimate, Fit, FrozenDict, LayerCheck, OutOfMemory, Peak, Verification
from memest.timeline.step import STEPS
from memest.units import MIB, format_size


def verify(job: Job, model: Any, module: Any, tolerance: float, progress: Progress | None) -> Verification:
    module, progress = launch.module_to_run(job, model, module), progress or _silent
    live = launch.on_this_machine(job)
    cap = None if live.options.memory is None else live.budget
    estimate = estimate_of(live, judged=cap is not None)
    if not live.runs_within(live.budget):
        progress(f"By the estimate, this can't fit in {format_size(live.memory)}. Running it to find where it fails.")
    reading = launch.run(live, model, module, cap, progress)

    source = _source(live, module)
    place, failure = reading.fullest, reading.failed_at
    figures = {"allocated": reading.allocated, "reserved": reading.reserved, "process": reading.process or 0}
    # A pass that was cut short has no peak to compare with.
    errors = {name: estimate.highest(name) / size - 1 for name, size in figures.items() if size and not failure}
    name, index = _name(place, estimate) or place.phase, place.layer if isinstance(place.layer, int) else -1
    assumptions = _merged(estimate.assumptions, reading.assumptions, [_what_ran(live, module, cap, reading)])
    warnings = _merged(estimate.warnings, reading.warnings, _warnings(job, live, reading))
    return Verification(
        **vars(replace(estimate, assumptions=assumptions, warnings=warnings)),
        measured=Peak(reading.allocated, reading.reserved, figures["process"], name, place.phase, FrozenDict(), index),
        measured_on=f"{live.gpu.name}, {reading.versions}",
        source=source,
        errors=FrozenDict(errors),
        tolerance=tolerance,
        passed="allocated" in errors and abs(errors["allocated"]) <= tolerance and not estimate.incomplete,
        layer_checks=() if failure else layer_checks(estimate, reading, by_module=source != "graph"),
        out_of_memory=failure and OutOfMemory(_name(failure, estimate), failure.phase, reading.requested),
    )


def confirm(result: Fit, job: Job, model: Any) -> Fit:
    """Runs the pick, which `job` holds, in the memory that it was picked for."""
    module, live = launch.module_to_run(job, model, None), launch.on_this_machine(job)
    cap = result.gpu_mem_limit or job.budget
    reading = launch.run(live, model, module, cap, _silent)
    ran = Note("{} It ran on the {} with {}", _what_ran(live, module, cap, reading), live.gpu.name, reading.versions)
    result = replace(result, assumptions=_merged(result.assumptions, reading.assumptions))
    warnings: list[Text] = [*result.warnings, *reading.warnings, *_settings_not_followed(live)]
    if live.gpu.name != job.gpu.name:
        warnings.append(f"The pick is for the {job.gpu.name}, whose workspaces may differ from the {live.gpu.name}'s.")
    if not (failure := reading.failed_at):
        assumptions = _merged(result.assumptions, [Note("{} and took {}.", ran, format_size(reading.allocated))])
        return replace(result, confirmed=True, assumptions=assumptions, warnings=_merged(warnings))
    where = f" at {name}" if (name := _name(failure, result)) else ""
    warnings.append(Note("{} and ran out of memory in {}{}.", ran, failure.phase, where))
    if lacks_memory := live.gpu.free < job.memory:
        warnings.append(f"That may not be the fault of the pick: the card has only {format_size(live.gpu.free)} free.")
    return replace(result, confirmed=None if lacks_memory else False, warnings=_merged(warnings))


def layer_checks(estimate: Estimate, reading: Reading, by_module: bool) -> tuple[LayerCheck, ...]:
    """Wherever both allocate. A module counts for what it runs itself, and for the fullest of its calls."""
    estimated: dict[Place, int] = {}
    for moment in estimate.moments:
        row = estimate.layers[moment.layer] if moment.layer >= 0 else None
        own = None if row is None or is_loss_row(row) else row.module if by_module else moment.layer
        place = Place(own, moment.phase)
        estimated[place] = max(estimated.get(place, 0), moment.allocated)
    checks = [
        LayerCheck(_name(place, estimate) or _outside(place), place.phase, size, reading.by_place[place])
        for place, size in estimated.items()
        if place in reading.by_place
    ]
    return tuple(sorted(checks, key=lambda check: -abs(check.estimated - check.measured)))


def _merged(*groups: Iterable[Text]) -> tuple[str, ...]:
    """Says once what both the estimate and the real pass say."""
    return tuple(dict.fromkeys(as_string(text) for group in groups for text in group))


def _source(job: Job, module: Any) -> str:
    if job.capabilities.is_traced:
        return job.front_end.kind
    return "onnxruntime" if job.options.runtime == "onnxruntime" else "graph" if module is None else "module"


def _name(place: Place, estimate: Estimate) -> str:
    return estimate.layers[place.layer].name if isinstance(place.layer, int) else place.layer or ""


def _outside(place: Place) -> str:
    return "(model)" if place.layer == "" else "(optimizer)" if place.phase == "optimizer" else "(loss)"


def _what_ran(job: Job, module: Any, cap: int | None, reading: Reading) -> Text:
    capped = "" if cap is None else f", capped at {format_size(max(cap, 0))}"
    if job.options.runtime == "onnxruntime":
        return f"The real pass is {STEPS} runs of the file in ONNX Runtime{capped}; it has no reading by layer."
    if job.capabilities.runs_own_loop:
        return Note("The real pass is your script, with its files protected{}. {}", capped, reading.note)
    if job.capabilities.is_pipeline and not job.trains:
        return f"The real pass is one call of the pipeline with random weights{capped}."
    if job.front_end.kind in ("config", "pipeline"):
        return f"The real pass is {STEPS} steps of the model with random weights, on made-up inputs{capped}."
    if module is not None or job.capabilities.is_traced:
        return f"The real pass is {STEPS} steps of your module on made-up inputs{capped}."
    rebuilt = f"The real pass is {STEPS} steps rebuilt from the graph{capped}, so it shares the estimate's guesses"
    return Note("{}; {} measures your own nn.Module instead.", rebuilt, Setting("module"))


def _warnings(asked: Job, live: Job, reading: Reading) -> Iterator[Text]:
    if asked.gpu is not live.gpu:
        both = f"the estimate and the pass are both for this machine's {live.gpu.name}"
        yield Note("{} names a catalogue card; {}.", Setting("gpu"), both)
    if reading.process is None:
        yield "The process's memory was not measured: NVML doesn't list it, as in many containers and on Windows."
    yield from _settings_not_followed(live)


def _settings_not_followed(job: Job) -> Iterator[Text]:
    if (limit := job.options.workspace_limit) is not None:
        yield (
            f"torch has no workspace limit. The real pass ran with CUDNN_CONV_WSCAP_DBG={limit // MIB}, which "
            "cuDNN 9.19 ignored on an H100, so its workspaces may be larger than the estimate's."
        )
    if os.environ.get(launch.NO_CACHING):
        yield f"The real pass ran without your {launch.NO_CACHING}, to match the estimate."


def _silent(_: str) -> None:
    """Progress that nobody asked for."""
