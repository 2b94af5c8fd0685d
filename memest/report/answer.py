"""What the reader came for: whether it fits, the peak and where it falls, and what to change."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal, NamedTuple

from memest.report.sections.heading import work_text
from memest.report.sections.memory import phase_text, place_text
from memest.report.sections.run import peak_step
from memest.report.sections.verification import error_text
from memest.report.text import counted
from memest.report.view import View
from memest.result import Advice, Comparison, Estimate, Fit, Leak, Verdict, Verification
from memest.units import MIB, format_size

Tone = Literal["good", "doubtful", "bad", "plain"]

_WHAT_RAN = {
    "module": "your own module's step",
    "config": "the step of the model that transformers builds",
    "script": "the first steps of your script, not its later ones",
    "onnxruntime": "the file in ONNX Runtime",
}


class Answer(NamedTuple):
    tone: Tone
    verdict: str  # one or two sentences
    details: list[str]

    @property
    def sentences(self) -> list[str]:
        return [self.verdict, *self.details]


def answer(view: View) -> Answer:
    """A leak or an incomplete estimate is part of the verdict, so that neither is ever read as a plain yes."""
    result = view.result
    if isinstance(result, Verification):
        tone, verdict, details = _verification(view, result)
    elif isinstance(result, Fit):
        tone, verdict, details = _fit(view, result)
    elif isinstance(result, Comparison):
        tone, verdict, details = _comparison(view, result)
    else:
        tone, verdict, details = _estimate(view)
    if result.leak:
        tone, verdict, details = "bad", f"{_leak_text(result.leak)} {verdict}", details
    if result.incomplete:
        tone, verdict = "bad" if tone == "bad" else "doubtful", f"{_incomplete_text(result)} {verdict}"
    if result.coverage and result.coverage.error:
        details = [f"Its error: {result.coverage.error.strip().splitlines()[-1]}", *details]
    return Answer(tone, verdict.strip(), details)


def _estimate(view: View) -> Answer:
    result, verdict = view.result, view.result.verdict
    if verdict is None:
        takes = f"{format_size(result.peak.process)} {_each_gpu(result) or 'of GPU memory'}"
        ask = view.spell("To learn whether it fits, name a card with --gpu, or the free memory with --memory.")
        least = "at least " if result.incomplete or result.leak else ""
        details = [_peak_text(view), *_best_change(view), *([] if least else [ask])]
        return Answer("plain", f"{_subject(result)} takes {least}{takes}.", details)
    if verdict.fits or (result.leak and result.peak.process <= verdict.memory):
        return Answer("good", _fits_text(result, verdict), [_peak_text(view), *_best_change(view)])
    details = [_peak_text(view), *_smaller_batch(result), *_best_change(view)]
    if not result.advice:
        details.append(view.spell("For changes that save memory, add --advise."))
    return Answer("bad", _short_text(result, verdict), details)


def _subject(result: Estimate) -> str:
    return "The script" if result.kind == "script" else f"{work_text(result).capitalize()} at batch {result.batch:,}"


def _each_gpu(result: Estimate) -> str:
    devices = result.settings.get("devices", 1)
    return f"on each of {devices:,} GPUs" if devices > 1 else ""


def _room(result: Estimate) -> str:
    """Where the job is to fit."""
    if result.verdict and result.settings.get("memory"):
        return f"in {format_size(result.verdict.memory)} {_each_gpu(result)}".strip()
    return f"{_each_gpu(result)} ({result.step.gpu})" if _each_gpu(result) else f"on the {result.step.gpu}"


def _fits_text(result: Estimate, verdict: Verdict) -> str:
    if result.leak:
        return ""
    if result.incomplete:
        return f"The known part leaves {format_size(verdict.headroom)} free {_room(result)}, so it may or may not fit."
    return f"It fits {_room(result)}, with {format_size(verdict.headroom)} to spare."


def _short_text(result: Estimate, verdict: Verdict) -> str:
    short = format_size(max(-verdict.headroom, MIB))
    if verdict.reason and not result.leak:
        return "" if result.coverage and result.coverage.error else f"It can't run. {verdict.reason}"
    if verdict.tight:
        return f"Too tight to count on {_room(result)}: it may run, but it is {short} short of a safe margin."
    return f"It does not fit {_room(result)}: it is {'at least ' * result.incomplete}{short} short."


def _peak_text(view: View, opening: str = "The peak") -> str:
    result = view.result
    if result.coverage and result.coverage.error:
        opening += " so far"
    sizes = f"{format_size(result.peak.allocated)} allocated ({format_size(result.peak.process)} in nvidia-smi)"
    step = peak_step(result)
    during = "" if step in ("", phase_text(result.peak.phase)) else f"during {'the ' * step.endswith('step')}{step}, "
    return f"{opening} is {sizes}, {during}{place_text(view, result.peak)}."


def _smaller_batch(result: Estimate) -> Iterator[str]:
    if result.fitting_batch:
        yield f"The largest batch that fits is {result.fitting_batch:,}."
    elif result.fitting_batch == 0:
        yield "Not even batch 1 fits."
    elif result.kind == "script":
        yield "To find a batch that fits, put {batch} in the script's arguments and use memest fit."


def _best_change(view: View) -> Iterator[str]:
    """Advice comes best first. A change that makes the job fit beats one that only helps."""
    tips = sorted(view.result.advice, key=lambda tip: (not tip.recommended, not tip.reaches_goal, not tip.estimated))
    if tips:
        flags = f" ({view.spell(tips[0].flags)})" if tips[0].flags else ""
        yield f"What helps most: {tips[0].change}{flags}. {_effect(view.result, tips[0])}"


def _effect(result: Estimate, tip: Advice) -> str:
    if not tip.estimated:
        return "memest can't estimate by how much."
    allocated = f"{format_size(tip.allocated)} allocated"
    if tip.reaches_goal and not isinstance(result, Fit):
        return f"That is enough: the peak is then {allocated}."
    if tip.batch:
        return f"The largest batch is then {tip.batch:,}."
    return f"The peak is then {allocated}."


def _leak_text(leak: Leak) -> str:
    end = f"; out of memory near step {leak.out_of_memory_step:,}" if leak.out_of_memory_step is not None else ""
    kept = f" The tensors that pile up are made at {leak.source}." if leak.source else ""
    return f"LEAK: memory grows by {format_size(leak.per_step)} a step{end}.{kept}"


def _incomplete_text(result: Estimate) -> str:
    if result.coverage and result.coverage.error:
        steps = result.coverage.steps
        when = f"after {counted(steps, 'step')}" if steps else "before its first step ended"
        return f"INCOMPLETE: the script stopped with an error {when}, so the true peak may be higher."
    return "INCOMPLETE: memest could not count everything (see the warnings), so the true peak may be higher."


def _fit(view: View, fit: Fit) -> Answer:
    if not fit.batch:
        smallest = "batch 1" if fit.solved == "batch" else "the smallest size"
        short = f"{format_size(max(-fit.verdict.headroom, MIB))} short" if fit.verdict else "too large"
        details = [_peak_text(view, f"At {smallest}, the peak"), *_best_change(view)]
        return Answer("bad", f"Nothing fits {_room(fit)}: {smallest} is {short}.", details)
    what, pick = (f"size at batch {fit.batch:,}", fit.size) if fit.solved == "size" else ("batch", fit.batch)
    verb = "that may fit" if fit.incomplete or fit.leak else "that fits"
    verdict = f"The largest {what} {verb} {_room(fit)} is {pick}."
    if fit.exported_batch not in (None, fit.batch):
        verdict += f" That needs a new export: ONNX Runtime runs this file only at batch {fit.exported_batch}."
    if fit.confirmed is not None:
        verdict += " It ran on the GPU." if fit.confirmed else " REFUTED: on the GPU, it ran out of memory."
    pool = fit.preallocation
    if pool_fails := pool is not None and pool.works is False:
        verdict += f" But a preallocated fraction of {pool.asked:g} fails."
    details = [_peak_text(view, "Its peak"), *_about_the_pick(view, fit), *_best_change(view)]
    return Answer("bad" if fit.confirmed is False or pool_fails else "good", verdict, details)


def _about_the_pick(view: View, fit: Fit) -> Iterator[str]:
    if fit.verdict:
        margin = f", after a safety margin of {fit.verdict.margin * 100:.3g}%" if fit.verdict.margin else ""
        yield f"{format_size(fit.verdict.headroom)} is left{margin}."
    if fit.limited_by == "max-batch":
        yield view.spell("The pick is limited by --max-batch, not by memory.")
    elif fit.limited_by == "model":
        yield "The pick is limited by the model, which takes nothing larger, not by memory."
    if fit.solved == "batch" and 0 < fit.batch_multiple_of_8 < fit.batch:
        yield f"For a multiple of 8, take {fit.batch_multiple_of_8}."
    if fit.gpu_mem_limit is not None:
        yield f"In ONNX Runtime, set gpu_mem_limit to {fit.gpu_mem_limit} ({format_size(fit.gpu_mem_limit)})."


def _comparison(view: View, comparison: Comparison) -> Answer:
    cards, fitting = comparison.cards, [card for card in comparison.cards if card.fits]
    details = [_peak_text(view, f"On the {comparison.step.gpu}, the peak"), *_best_change(view)]
    if not fitting:
        closest = min(cards, key=lambda card: card.needed - card.memory)
        short = f"the {closest.gpu} is {format_size(closest.needed - closest.memory)} short"
        if comparison.leak:
            return Answer("bad", "No card is enough while it leaks.", details)
        return Answer("bad", f"It does not fit on any of these cards: {short}.", details)
    verb = "may fit" if comparison.incomplete or comparison.leak else "fits"
    share = f"{len(fitting)} of {counted(len(cards), 'card')}"
    smallest = f"The smallest is the {fitting[0].gpu}, where it needs {format_size(fitting[0].needed)}"
    return Answer("good", f"It {verb} on {share}. {smallest}.", details)


def _verification(view: View, check: Verification) -> Answer:
    if failure := check.out_of_memory:
        place = f", at {view.name_of(failure.layer).short}" if failure.layer else ""
        asked = f", asking for {format_size(failure.requested)}" if failure.requested else ""
        verdict = f"The real run ran out of memory in {phase_text(failure.phase)}{place}{asked}."
        return Answer("bad", verdict, [_peak_text(view, "The estimated peak"), "The measured figures end there."])
    side, error = "Within" if check.passed else "Outside", error_text(check.errors.get("allocated"))
    verdict = f"{side} the tolerance of {check.tolerance * 100:.3g}%: the error of allocated is {error}."
    process = check.errors.get("process", 0)
    if far_off := check.passed and abs(process) > check.tolerance:
        off = f"{abs(process):.1%} too {'low' if process < 0 else 'high'}"
        verdict += f" But the estimate of process is {off}: only allocated decides whether the check passes."
    if rebuilt := check.source == "graph":
        verdict += view.spell(
            " This checks a pass rebuilt from the file, not your own model: the pass shares the estimate's guesses"
            " about what the export hides. To check those too, add --module."
        )
    else:
        verdict += f" This checks {_WHAT_RAN.get(check.source, 'a real run')}."
    measured = f"The measured peak is {format_size(check.measured.allocated)} allocated."
    unread = [] if check.measured.process else ["The memory of the whole process could not be read or checked."]
    tone: Tone = "bad" if not check.passed else "doubtful" if far_off or rebuilt else "good"
    return Answer(tone, verdict, [measured, _peak_text(view, "The estimated peak"), *unread])
