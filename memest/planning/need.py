"""The memory that a job needs, as one figure that doesn't depend on the memory that it is given.

The replays of neighbouring batches differ by chance, so a verdict from a batch's own replays could accept 123 and
reject 117. The need is therefore found only at the powers of two. It never falls from one to the next, and it is a
straight line between them.
"""

from __future__ import annotations

from math import ceil
from typing import NamedTuple

from memest.errors import ShapeError
from memest.planning.fragmentation import AS_PREDICTED, VARIED, Requests, least_cap_by_trial
from memest.planning.job import Job
from memest.planning.margin import CALIBRATED, OTHER_RUNTIMES, UNMEASURED_CARD, Margin, on_the_safe_side
from memest.progress import report_progress

# Half the batch is taken to need less, without a replay, where its tensors take under this share of the need.
_CLEARLY_LESS = 0.85


class Need(NamedTuple):
    total: int  # with the margin and the CUDA context
    margin: int
    context: int


class Replayed(NamedTuple):
    """What the replays of one timeline found. The margin is calibrated on these figures."""

    likely: int  # the allocator's least cap
    safe: int  # the same, if every guess about an export is wrong
    largest: int  # the largest tensor that is no weight or optimizer state
    half_may_need_more: bool = False  # the batch adds so little that chance can outweigh it


def need_of(job: Job) -> Need:
    return need_at(job, job.batch) if job.has_batch else own_need(job)


def need_at(job: Job, batch: int) -> Need:
    """Raises ShapeError only if the model takes neither this batch nor both of the powers of two around it."""
    low = 1 << (max(batch, 1).bit_length() - 1)
    below = need_at_power_of_two(job, low)
    above = below if batch == low else need_at_power_of_two(job, 2 * low)
    if below is None or above is None:
        return max(filter(None, (below, own_need(job.at_batch(batch)))))
    return Need(*(start + -(-max(end - start, 0) * (batch - low) // low) for start, end in zip(below, above)))


def need_at_power_of_two(job: Job, batch: int) -> Need | None:
    """None if the model doesn't run at this batch."""
    if (found := _replayed_if_it_runs(job, batch)) is None:
        return None
    half = need_at_power_of_two(job, batch // 2) if batch > 1 and found[0].half_may_need_more else None
    return max(filter(None, (half, _with_margin(job, *found))))


def own_need(job: Job) -> Need:
    """From this job's timeline alone."""
    replayed, context = _replayed_if_it_runs(job, job.batch) or (replay_all(job), job.simulation.context)
    return _with_margin(job, replayed, context)


def margin_for(job: Job) -> Margin:
    if job.options.margin is not None:
        return Margin(job.options.margin)
    margin = OTHER_RUNTIMES
    if job.options.runtime == "torch":
        margin = CALIBRATED[job.front_end.is_traced, "infer" if job.options.mode == "infer" else "train"]
    return margin if job.gpu.is_measured else margin._replace(share=margin.share + UNMEASURED_CARD)


def replay_all(job: Job) -> Replayed:
    options, least = job.options, job.demand.without_workspaces
    if options.runtime == "keep-all":
        return Replayed(least, least, 0)
    if options.runtime == "onnxruntime":
        cap = least_cap_by_trial(job.runs_within, least, job.usage().reserved)
        return Replayed(cap, cap, 0, half_may_need_more=True)
    expandable = options.allocator == "expandable-segments"
    requests = Requests(job.simulation.timeline)
    safe = likely = requests.least_cap(AS_PREDICTED if options.margin == 0 else VARIED, expandable)
    if options.margin is None and job.simulation.guesses:
        wrong = job.with_options(on_the_safe_side(options, job.simulation.guesses))
        safe = Requests(wrong.simulation.timeline).least_cap(VARIED[:3], expandable, at_least=likely)
    return Replayed(likely, safe, requests.largest, requests.peak_at_half_the_batch() > _CLEARLY_LESS * least)


def _with_margin(job: Job, replayed: Replayed, context: int) -> Need:
    margin = margin_for(job)
    cap = ceil((replayed.safe + margin.of_largest * replayed.largest) / (1 - margin.share))
    context = context if job.options.context is None else job.options.context
    return Need(cap + context, cap - replayed.likely, context)


def _replayed_if_it_runs(job: Job, batch: int) -> tuple[Replayed, int] | None:
    """Returns the CUDA context too."""
    known: dict[int, tuple[Replayed, int] | None] = job.replayed.setdefault(job.key, {})
    if batch not in known:
        report_progress(f"Estimating batch {batch}" if job.has_batch else "Replaying the allocations")
        try:
            job = job.at_batch(batch)
            known[batch] = None if job.failed else (replay_all(job), job.simulation.context)
        except ShapeError:
            known[batch] = None
    return known[batch]
