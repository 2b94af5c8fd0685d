"""What the reader came for: whether it fits, the peak and where it falls, and what to change."""

from __future__ import annotations

from collections.abc import Iterator

from memest.notes import Note, listed
from memest.report.answer.phrases import Answer, assumed, script_error
from memest.report.answer.verdicts import of_comparison, of_estimate, of_fit
from memest.report.answer.verification import of_verification
from memest.report.sections.planning import leaks
from memest.report.sections.run import code_at
from memest.report.view import View
from memest.result import Comparison, Estimate, Fit, Verification
from memest.units import format_size


def answer(view: View) -> Answer:
    """The verdict comes first, then each doubt, then the peak and what to change."""
    result = view.result
    if isinstance(result, Verification):
        tone, verdict, details = of_verification(view, result)
    elif isinstance(result, Fit):
        tone, verdict, details = of_fit(view, result)
    elif isinstance(result, Comparison):
        tone, verdict, details = of_comparison(view, result)
    else:
        tone, verdict, details = of_estimate(view)
    if result.leak and leaks(result):
        tone, verdict = "bad", f"{verdict} LEAK: memory {result.leak.growth}"
    if tone != "plain" and result.assumed:  # a plain answer says it in its own sentence
        verdict += f" That assumes {_assumed_text(result)}."
    if result.incomplete and tone != "bad":
        tone = "doubtful"
    before = [*_doubts(view), *map(view.worded, result.remarks), *_growth(result), *_stage(result)]
    return Answer(tone, verdict.strip(), [*before, *details, *_host(result)])


def _assumed_text(result: Estimate) -> Note:
    chosen = assumed(result)
    if "mode" in chosen and "optimizer" in chosen:
        chosen["mode"] += f" with {chosen.pop('optimizer')}"
    return listed([*chosen.values()])


def _doubts(view: View) -> Iterator[str]:
    yield from map(view.worded, view.result.doubts)
    if (error := script_error(view.result)) and error not in view.result.doubts:
        yield f"The error: {error}"


def _stage(result: Estimate) -> Iterator[str]:
    for stage in (each for each in result.stages if each.is_shown):
        why = "the first that failed" if script_error(result) else "the fullest"
        yield f"The figures are for {stage.name}, {why} of the pipeline's {len(result.stages)} ranks."


def _host(result: Estimate) -> Iterator[str]:
    if host := result.host:
        each = f"{format_size(host.per_process)} of host memory (RAM)"
        total = f" for each process, so {format_size(host.per_machine)} for the {host.processes} on one machine"
        yield f"With offloading, it also needs about {each}{total * (host.processes > 1)}."


def _growth(result: Estimate) -> Iterator[str]:
    leak = result.leak
    if leak is None or (leak.out_of_memory_step is not None and not leak.is_serious):
        return
    if not leak.is_serious:
        yield f"Memory {leak.growth}"
    if leak.source:
        code = code_at(result, leak.source)
        yield f"The tensors that pile up are made at {leak.source}" + (f": {code}" if code else ".")
