"""Decides whether a job fits in its memory."""

from __future__ import annotations

from dataclasses import replace

from memest.notes import Note, Setting, as_string
from memest.planning.job import Job
from memest.planning.need import Need, counted_on, own_replays, replayed_at, rough_need, with_margin
from memest.result import Verdict


def needed(job: Job) -> Need:
    """The least memory in which the job fits."""
    need = counted_on(job)
    # A job whose own replay runs out of memory is never said to fit, though that is rare above the need.
    memory = start = max(need.total, job.memory)
    while job.with_memory(memory).working_cap is None:
        memory += memory // 100 + 1
    return need if memory == start else need._replace(total=memory)


def has_room(job: Job) -> bool:
    """Whether what memest saw of the job fits in its memory, with the margin. `fit` searches with this."""
    return not job.failed and not _failure_reason(job) and needed(job).total <= job.memory


def has_doubts_at(job: Job, batch: int) -> bool:
    """Whether this job, or the run that a search has made just below that batch, has doubts."""
    if job.simulation.incomplete or not (batch and job.has_batch and job.capabilities.runs_own_loop):
        return job.simulation.incomplete
    if job.is_compiled:
        return job.at_batch(batch).simulation.incomplete
    return job.at_batch(1 << (batch.bit_length() - 1)).simulation.incomplete  # it takes other steps through its data


def verdict_of(job: Job) -> Verdict:
    # Each run of traced code takes seconds, and with twice the memory the neighbouring batches can't change the answer.
    own = with_margin(job, own_replays(job)) if job.capabilities.is_traced else None
    is_hopeless = job.is_large_graph and job.demand.without_workspaces > job.budget
    if is_hopeless:
        need = rough_need(job)
    elif own and 2 * own.total <= job.memory:
        need = own
    else:
        need = needed(job)
    reason = _failure_reason(job)
    is_within = need.total <= job.memory and not reason
    unsure = is_within and (job.simulation.incomplete or job.failed)
    share = job.options.margin
    if share is None:
        share = round(need.margin, 3) if is_hopeless else _margin_with_guesses(job, need)
    fraction = job.allocator_settings.fraction if job.is_capped else None
    figures = job.memory, job.context, share, job.memory - need.total
    verdict = Verdict(is_within and not unsure, *figures, reason=reason, unsure=unsure, memory_fraction=fraction)
    # One replay may run by luck in far less than the need, so that alone doesn't make a job merely tight.
    lacks_only_the_margin = not reason and 0 < -verdict.headroom <= verdict.held_back
    runs = is_within or job.working_cap is not None
    return replace(verdict, tight=lacks_only_the_margin and runs, replay_runs=runs)


def margin_explained(job: Job) -> Note:
    covers = ["errors of the estimate"]
    if job.options.runtime == "torch" and job.simulation.guesses:
        covers.append(f"wrong guesses about what the export hides ({', '.join(sorted(job.simulation.guesses))})")
    if not job.gpu.is_measured:
        covers.append("a card that memest was not measured on")
    listed = " and ".join(covers) if len(covers) < 3 else f"{', '.join(covers[:-1])}, and {covers[-1]}"
    return Note("The safety margin allows for {}; {} sets it.", listed, Setting("margin"))


def _margin_with_guesses(job: Job, need: Need) -> float:
    likely = 1.0
    if job.options.runtime == "torch" and job.guesses:
        likely = min(job.demand.without_workspaces / replayed_at(job, job.batch).tensors, 1)
    return round(1 - (1 - need.margin) * likely, 3)


def _failure_reason(job: Job) -> str:
    """Why the job doesn't fit, whatever its need."""
    leak = job.simulation.leak
    return f"Memory {leak.growth}" if leak and leak.is_serious else as_string(job.simulation.cannot_run)
