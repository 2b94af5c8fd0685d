"""What fits, and what to change: the memory budget, the pick of `fit`, the cards of `compare`, and advice."""

from __future__ import annotations

from memest.report.document import Section, Table
from memest.report.view import View
from memest.result import Advice, CardFit, Comparison, Estimate, Fit, Verdict
from memest.units import format_size


def leaks(result: Estimate) -> bool:
    return result.leak is not None and result.leak.is_serious


def is_in_doubt(result: Estimate) -> bool:
    """Then no sentence may say plainly that the job fits."""
    return result.incomplete or leaks(result)


def _budget_text(verdict: Verdict) -> str:
    pool = max(verdict.needed - verdict.context, 0)
    margin, share = verdict.held_back, f"{verdict.margin * 100:.3g}%"
    subject = "What memest saw" if verdict.unsure else "The job"
    held_back = f"a safety margin of {share} ({format_size(margin)})" if margin else "no safety margin"
    return (
        f"{format_size(verdict.memory)} is free. {subject} needs {format_size(verdict.needed)}: "
        f"{format_size(pool - margin)} for its tensors and the gaps that the allocator leaves between them, "
        f"{format_size(verdict.context)} for the CUDA context, and {held_back}."
    )


def budget(result: Estimate) -> Section:
    """A job that leaks or can't run has no need to speak of."""
    verdict = result.verdict
    if verdict is None or verdict.reason:
        return Section()
    less = " That is less than the process figure, because the allocator caches less when memory is short."
    leaner = " cuDNN then takes smaller workspaces too, so the tensors take less than the allocated peak."
    lacking = result.peak.allocated - (verdict.needed - verdict.context - verdict.held_back)
    is_leaner = result.step.runtime == "torch" and 0 < lacking <= result.peak.breakdown.get("workspace", 0)
    why = less + leaner * is_leaner if verdict.needed < result.peak.process else ""
    return Section("What it needs", lead=[_budget_text(verdict) + why])


def preallocation(view: View) -> Section:
    """Only for someone who asked about it."""
    fit = view.result
    if not isinstance(fit, Fit) or (pool := fit.preallocation) is None or pool.asked is None:
        return Section()
    step = "batch 1" if fit.solved == "batch" else "this size"
    total = f"the card's total of {format_size(pool.total)}"
    if pool.lowest > pool.highest:
        needs = "more than" if pool.lowest > 1 else f"{pool.lowest:g} of"
        others = f"No fraction works: {step} needs {needs} {total}, and at most {pool.highest:g} can be taken."
    elif pool.lowest == pool.highest:
        others = f"Only a fraction of {pool.lowest:g} of {total} works for {step}."
    else:
        others = f"Fractions from {pool.lowest:g} to {pool.highest:g} of {total} work; the lowest just holds {step}."
    outcome = "fails" if not pool.works else "may work" if fit.incomplete else "works"
    lead = [f"A fraction of {pool.asked:g} {outcome}: {pool.reason}", others]
    return Section("Preallocation", lead=lead, items=[f"{name}: {line}" for name, line in pool.settings.items()])


def card_verdict(card: CardFit) -> str:
    return "yes" if card.fits else "not sure" if card.unsure else "no"


def batch_text(batch: int | None) -> str:
    return "" if batch is None else f"{batch:,}" if batch else "none"


def cards(comparison: Comparison) -> Section:
    rows = [
        (
            card.gpu,
            format_size(card.memory),
            card_verdict(card),
            *map(format_size, (card.needed, card.allocated)),
            batch_text(card.largest_batch),
        )
        for card in comparison.cards
    ]
    table = Table(("card", "free", "fits", "needs", "peak allocated", "largest batch"), rows, "lrlrrr")
    return Section("Cards, smallest first", table=table.without_empty_columns(), notes=[cards_note(comparison)])


def cards_note(comparison: Comparison) -> str:
    limited = {batch_text(card.largest_batch) for card in comparison.cards if card.at_index_limit}
    index_limit = "".join(
        f"Memory doesn't set the largest batch of {batch}: past it, a tensor has 2³¹ elements or more, which ONNX "
        "Runtime's kernels can't index. "
        for batch in limited
    )
    return index_limit + (
        "What the job needs is the least free memory in which it fits, with the CUDA context and the safety margin. "
        f"The rest of this report is for the {comparison.step.gpu}."
    )


def best_first(result: Estimate) -> list[Advice]:
    return sorted(result.advice, key=lambda tip: (not tip.recommended, not tip.reaches_goal, not tip.estimated))


def advice(view: View, most: int | None = None) -> Section:
    """A table of the changes that were estimated, then a list of those that can only be named."""
    result = view.result
    best = best_first(result)[:most]
    tips = [tip for tip in result.advice if tip.estimated and tip in best]
    others = [tip for tip in result.advice if not tip.estimated and tip in best]
    named = [f"{tip.change} ({tip.note})." if tip.note else f"{tip.change}." for tip in others]
    has_batch = not result.runs_own_loop or result.fitting_batch is not None or any(tip.batch for tip in tips)
    rows = [
        (
            tip.change,
            format_size(tip.allocated),
            batch_text(tip.batch if has_batch else None),
            "yes" if tip.reaches_goal else "not sure" if tip.incomplete and tip.recommended else "",
            view.worded(tip.flags),
            tip.note,
        )
        for tip in tips
    ]
    table = Table(("change", "allocated", "largest batch", "enough", "options", "note"), rows, "lrrlll")
    notes = ["Each row is estimated with its change made."] if tips else []
    if any(tip.reaches_goal for tip in tips):
        notes[0] += ' "Enough" means that the job then fits at the batch that you asked for.'
    if any(tip.incomplete for tip in tips):
        notes[0] += " memest didn't see the whole job, so the true peaks may be higher and the batches smaller."
    if named:
        notes.append("memest could not estimate these changes to your code. Make one, then run memest again:")
    return Section("What to change", table=table.without_empty_columns() if tips else None, notes=notes, items=named)
