"""`compare`: one job on several cards."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

from memest.hardware.caveats import card_warnings, context_assumptions
from memest.hardware.context import context_bytes
from memest.hardware.gpu import Gpu
from memest.hardware.select import choose_gpu
from memest.options import Options
from memest.planning.advice import advice_for
from memest.planning.estimate import estimate_of
from memest.planning.job import Job
from memest.planning.last_resort import with_some_advice
from memest.planning.search import largest_fitting
from memest.planning.verdict import needed, verdict_of
from memest.progress import report_progress
from memest.result import CardFit, Comparison
from memest.timeline.front_end import FrontEnd, Simulation, Workload

# The commonest card of each size that people own or rent.
COMMON_CARDS = (
    *("RTX 4060", "RTX 3060 12GB", "T4", "RTX 4080", "L4", "RTX 3090", "RTX 4090", "RTX 5090"),
    *("A100 40GB", "L40S", "A100 80GB", "H100", "H200", "B200"),
)


def compare_cards(job: Job, gpus: Sequence[str | int] | None = None) -> Comparison:
    """A row for each of `gpus`, or else for each common card. The rest is about the smallest card that fits.

    If none does, it is about the largest, with advice.
    """
    front_end = (
        cast(FrontEnd, _RunOnceForEachGeneration(job.front_end)) if job.capabilities.is_traced else job.front_end
    )
    chosen = {choice.gpu: (name, choice) for name in gpus or COMMON_CARDS for choice in [choose_gpu(name)]}
    about_the_first_card = (*choose_gpu(job.options.gpu).assumptions, *context_assumptions(job.gpu, job.options))
    assumptions = tuple(line for line in job.assumptions if line not in about_the_first_card)
    about_cards = (line for gpu in (job.gpu, *chosen) for line in card_warnings(gpu, job.options))
    warnings = tuple(dict.fromkeys((*job.warnings, *about_cards)))
    cards, shown = [], None  # `shown` is the first card that fits, or else the first that may, or else the last
    for gpu, (name, choice) in sorted(chosen.items(), key=lambda item: item[0].free):
        report_progress(f"Estimating for the {gpu.name}")
        options = replace(job.options, gpu=name, memory=None)
        about_this_card = (*choice.assumptions, *context_assumptions(gpu, options))
        on_card = Job(front_end, options, gpu, (*about_this_card, *assumptions), warnings, job.replayed)
        cards.append(_row(on_card))
        if not any(card.fits or (card.unsure and not cards[-1].fits) for card in cards[:-1]):
            shown = on_card
    assert shown is not None
    result = Comparison(**vars(estimate_of(shown, judged=True)), cards=tuple(cards))
    if job.capabilities.is_traced and len(cards) > 1 and not shown.simulation.asked_about_card:
        shared = "The code ran once for each generation of cards, so `fit` on one card may differ a little."
        result = replace(result, assumptions=(*result.assumptions, shared))
    if any(card.fits or card.unsure for card in cards) or shown.failed:
        return result
    result = replace(result, advice=advice_for(shown, shown.batch, every_change=False))
    return with_some_advice(result, shown, cards[-1].largest_batch)


def _row(job: Job) -> CardFit:
    usage = job.usage_as_reported(judged=True)
    largest = largest_fitting(job) if job.has_batch and not job.failed else None
    verdict, figures = verdict_of(job), (usage.allocated, usage.reserved + job.context, needed(job).total)
    larger = job.at_batch(largest + 1) if largest and job.options.runtime == "onnxruntime" else None
    at_index_limit = bool(larger and larger.runs and larger.simulation.cannot_run)
    return CardFit(job.gpu.name, job.memory, verdict.fits, *figures, largest, verdict.unsure, at_index_limit)


class _RunOnceForEachGeneration:
    """A front end that answers for a card with the run on the first card that has the same kernels.

    Code that asks about its card runs again for each.
    """

    def __init__(self, front_end: FrontEnd) -> None:
        self._front_end = front_end
        self._first: dict[int, tuple[str | int | None, Gpu]] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._front_end, name)

    def workload(self, options: Options, gpu: Gpu) -> Workload:
        return self._front_end.workload(*self._stand_in(options, gpu))

    def simulate(self, options: Options, gpu: Gpu) -> Simulation:
        options, first = self._stand_in(options, gpu)
        simulation = self._front_end.simulate(options, first)
        if first is gpu:
            return simulation
        if simulation.leak:  # the step at which memory runs out is the card's own
            return self._front_end.simulate(replace(options, memory=gpu.free), first)
        context = simulation.context + context_bytes(gpu, ()) - context_bytes(first, ())
        return replace(simulation, rows=simulation.layers, context=context)

    def _stand_in(self, options: Options, gpu: Gpu) -> tuple[Options, Gpu]:
        name, first = self._first.setdefault(min(gpu.capability[0], 10), (options.gpu, gpu))
        on_first = replace(options, gpu=name)
        return (options, gpu) if self._front_end.simulate(on_first, first).asked_about_card else (on_first, first)
