"""The answers of an estimate, `fit` and `compare`."""

from __future__ import annotations

from collections.abc import Iterator

from memest.notes import Note, Setting, listed
from memest.report.answer.phrases import (
    NOT_SURE,
    Answer,
    assumed,
    best_change,
    each_gpu,
    inference_text,
    peak_text,
    room,
    script_error,
    search_text,
)
from memest.report.sections.heading import work_text
from memest.report.sections.planning import is_in_doubt, leaks
from memest.report.text import counted
from memest.report.view import View
from memest.result import Comparison, Estimate, Fit, Verdict
from memest.units import MIB, format_size

_NAME_A_CARD = Note(
    "It may run in less. To learn whether it fits, name a card with {} or give {}.", Setting("gpu"), Setting("memory")
)


def of_estimate(view: View) -> Answer:
    result, verdict = view.result, view.result.verdict
    details = [peak_text(view), *search_text(result), *best_change(view), *inference_text(view)]
    if verdict is None and leaks(result):
        return Answer("bad", "", details)
    if verdict is None:
        ask = view.worded(_NAME_A_CARD)
        return Answer("plain", _takes_text(result), details if result.incomplete else [*details, ask])
    if verdict.fits:
        return Answer("good", _fits_text(result, verdict), details)
    if verdict.unsure:
        return Answer("doubtful", _unsure_text(result, verdict), details)
    details[1:1] = _smaller_batch(result)
    is_offered = any("advise" in warning for warning in result.warnings)  # as it is for a large graph
    if len(result.advice) < 2 and not (is_offered or leaks(result) or script_error(result)):
        details.append(view.worded(Note("To compare other changes, add {}.", Setting("advise", True))))
    return Answer("bad", _short_text(result, verdict), details)


def _takes_text(result: Estimate) -> str:
    subject = "The script" if result.runs_own_loop else f"{work_text(result).capitalize()} at batch {result.batch}"
    size = f"{'at least ' * result.incomplete}{format_size(result.peak.process)}"
    chosen = assumed(result)
    others = [words for name, words in chosen.items() if name not in ("mode", "batch", "gpu")]
    how = f", with {listed(others)}" * bool(others) + (f", on {chosen['gpu']}" if "gpu" in chosen else "")
    takes = f"{subject} takes {size} {each_gpu(result) or 'of GPU memory'}{how}."
    return f"{NOT_SURE} {takes}" if result.incomplete else takes


def _fits_text(result: Estimate, verdict: Verdict) -> str:
    needed, spare = format_size(verdict.needed), format_size(verdict.headroom)
    return f"It fits {room(result)}: it needs {needed}, with {spare} to spare."


def _unsure_text(result: Estimate, verdict: Verdict) -> str:
    seen = f"What it saw needs {format_size(verdict.needed)}, which leaves {format_size(verdict.headroom)}"
    return f"{NOT_SURE} {seen} {room(result)}."


def _short_text(result: Estimate, verdict: Verdict) -> str:
    if verdict.reason and not leaks(result):
        return f"It does not fit, whatever the memory. {verdict.reason}"
    if verdict.headroom >= 0:  # a leak whose end the timeline doesn't reach
        return f"It does not fit {room(result)}."
    if verdict.tight and not is_in_doubt(result):
        short = f"{_shortfall(verdict)} short of a safe margin"
        return f"It does not fit safely {room(result)}: it may run, but it is {short}."
    needs = f"{'at least ' * is_in_doubt(result)}{format_size(verdict.needed)}"
    return f"It does not fit {room(result)}: it needs {needs}, so it is {_shortfall(verdict)} short."


def _shortfall(verdict: Verdict) -> str:
    return format_size(max(-verdict.headroom, MIB))


def _smaller_batch(result: Estimate) -> Iterator[str]:
    if leaks(result) or script_error(result):
        return
    if result.fitting_batch:
        verb = "may fit" if result.fitting_batch_unsure else "fits"
        yield f"The largest batch that {verb} is {result.fitting_batch}."
    elif result.fitting_batch == 0:
        yield f"Not even batch {result.smallest_batch} fits."
    elif result.runs_own_loop:
        yield "To find a batch that fits, use fit."


def of_fit(view: View, fit: Fit) -> Answer:
    if not fit.batch:
        return _nothing_fits(view, fit)
    what, pick = (f"size at batch {fit.batch}", fit.size) if fit.solved == "size" else ("batch", fit.batch)
    verdict = f"The largest {what} that {'may fit' if is_in_doubt(fit) else 'fits'} {room(fit)} is {pick}."
    if fit.incomplete:
        verdict = f"{NOT_SURE} {verdict}"
    if fit.exported_batch not in (None, fit.batch):
        verdict += f" That needs a new export: ONNX Runtime runs this file only at batch {fit.exported_batch}."
    if fit.confirmed is not None:
        verdict += " It ran on the GPU." if fit.confirmed else " REFUTED: on the GPU, it ran out of memory."
    failed = fit.confirmed is False
    if fit.preallocation and fit.preallocation.works is False:
        verdict, failed = f"{verdict} But a preallocated fraction of {fit.preallocation.asked:g} fails.", True
    details = [peak_text(view, "Its peak"), *_about_the_pick(view, fit), *search_text(fit), *best_change(view)]
    return Answer("bad" if failed else "good", verdict, details)


def _nothing_fits(view: View, fit: Fit) -> Answer:
    smallest, verdict = f"batch {fit.smallest_batch}" if fit.solved == "batch" else "the smallest size", fit.verdict
    if script_error(fit):
        return Answer("doubtful", "Not sure: the run didn't reach its end, so there is no pick.", [peak_text(view)])
    details = [peak_text(view, f"At {smallest}, the peak"), *best_change(view)]
    if verdict and verdict.reason:
        return Answer("bad", f"Not even {smallest} runs to its end. {'' if leaks(fit) else verdict.reason}", details)
    short = f"{_shortfall(verdict)} short" if verdict else "too large"
    return Answer("bad", f"Nothing fits {room(fit)}: {smallest} is {short}.", details)


def _about_the_pick(view: View, fit: Fit) -> Iterator[str]:
    if fit.verdict:
        margin = f", after a safety margin of {fit.verdict.margin * 100:.3g}%" if fit.verdict.margin else ""
        yield f"{format_size(fit.verdict.headroom)} is left{margin}."
    if fit.limited_by == "max-batch":
        yield view.worded(Note("The pick is limited by {}, not by memory.", Setting("max_batch")))
    elif fit.limited_by == "model":
        yield "The pick is limited by the model, which takes nothing larger, not by memory."
    if fit.solved == "batch" and 0 < fit.batch_multiple_of_8 < fit.batch:
        yield f"For a multiple of 8, take {fit.batch_multiple_of_8}."
    if fit.gpu_mem_limit is not None:
        yield f"In ONNX Runtime, set gpu_mem_limit to {fit.gpu_mem_limit} ({format_size(fit.gpu_mem_limit)})."


def of_comparison(view: View, comparison: Comparison) -> Answer:
    cards, fitting = comparison.cards, [card for card in comparison.cards if card.fits]
    details = [peak_text(view, f"On the {comparison.step.gpu}, the peak"), *search_text(comparison), *best_change(view)]
    if fitting:
        share = f"{len(fitting)} of {counted(len(cards), 'card')}"
        smallest = f"The smallest is the {fitting[0].gpu}, where it needs {format_size(fitting[0].needed)}"
        return Answer("good", f"It fits on {share}. {smallest}.", details)
    if possible := [card for card in cards if card.unsure]:
        seen = f"What it saw leaves room on {len(possible)} of {counted(len(cards), 'card')}"
        smallest = f"The smallest is the {possible[0].gpu}, where it needs at least {format_size(possible[0].needed)}"
        return Answer("doubtful", f"{NOT_SURE} {seen}. {smallest}.", details)
    if leaks(comparison):
        return Answer("bad", "It does not fit on any of these cards.", details)
    if comparison.verdict and comparison.verdict.reason:
        return Answer("bad", f"It does not fit, whatever the memory. {comparison.verdict.reason}", details)
    closest = min(cards, key=lambda card: card.needed - card.memory)
    short = f"the {closest.gpu} is {format_size(closest.needed - closest.memory)} short"
    if closest.largest_batch:
        verb = "may fit" if comparison.incomplete else "fits"
        details.insert(1, f"The largest batch that {verb} on the {closest.gpu} is {closest.largest_batch}.")
    return Answer("bad", f"It does not fit on any of these cards: {short}.", details)
