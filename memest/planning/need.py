"""The memory that a job needs, as one figure that doesn't depend on the memory that it is given.

The replays of neighbouring batches differ by chance, so a verdict from a batch's own replays could accept 123 and
reject 117. The need is therefore found only at the powers of two. It never falls from one to the next, and it is a
straight line between them.
"""

from __future__ import annotations

from typing import NamedTuple

from memest.errors import ShapeError
from memest.planning.fragmentation import AS_PREDICTED, OTHER_SIZES, VARIED, Requests, lowest_working_cap
from memest.planning.job import Job
from memest.planning.long_run import least_cap_of_long_run
from memest.planning.margin import margin_for, with_worst_case_guesses
from memest.planning.skipped_steps import with_room_for_skipped_steps
from memest.progress import report_progress
from memest.timeline.allocator_settings import OWN_SEGMENT_FROM
from memest.timeline.benchmark_search import largest_candidate
from memest.timeline.events import FOLLOW_THE_BATCH, Timeline
from memest.timeline.front_end import Cost

# Half the batch is taken to need less, without a replay, where its tensors take under this share of the whole batch's.
# Where a run takes many seconds, it gets the benefit of the doubt sooner.
_HALF_BATCH_REPLAY_THRESHOLD = {Cost.LOW: 0.85, Cost.MEDIUM: 0.85, Cost.HIGH: 0.95}
_WINNER_OVER_LARGEST = 3  # tensors; see calibration/README.md


class Replayed(NamedTuple):
    """What the replays of a job found. The margin is calibrated on these figures."""

    cap: int  # the least cap of the allocator, even if every guess about an export is wrong
    tensors: int  # the most that the tensors take then
    largest: int  # the largest tensor that is no weight or optimizer state, as far as it can leave a gap at the peak
    context: int
    kept: int = 0  # what a script makes before its first step and keeps to the end, other than weights
    attempted: int = 0  # the most that it reserves in attempts that it is ready to see fail
    with_others: int = 0  # its cap with the processes beside it, which has their margins already


class Need(NamedTuple):
    total: int  # with the margin and the CUDA context
    context: int
    margin: float  # the share of the rest that is held back


class _CachedReplay(NamedTuple):
    replayed: Replayed
    half_may_need_more: bool  # the batch adds so little that chance can outweigh it


def with_margin(job: Job, replayed: Replayed) -> Need:
    cap = margin_for(job).added_to(replayed.cap, replayed.tensors, replayed.largest, replayed.kept)
    context = replayed.context if job.options.context is None else job.options.context
    return Need(
        max(cap, replayed.attempted, replayed.with_others) + context, context, 1 - replayed.cap / cap if cap else 0
    )


def counted_on(job: Job) -> Need:
    """From the replays at the powers of two around the job's batch, or from its own if it is fixed or compiled."""
    replayed = replayed_at(job, job.batch) if job.has_batch and not job.is_compiled else own_replays(job)
    need = with_margin(job, replayed)
    if replayed.attempted:
        return need
    # The line between two powers of two lies under a job that stops growing, as when the batch exceeds the data set.
    least = job.demand.without_workspaces
    return need._replace(total=max(need.total, margin_for(job).added_to(least, least, 0, replayed.kept) + job.context))


def rough_need(job: Job) -> Need:
    """From the run with memory to spare, which the report shows anyway. It spares a large graph all further replays."""
    tensors = job.demand.without_workspaces
    return with_margin(job, Replayed(job.usage().reserved, tensors, 0, job.simulation.context))


def replayed_at(job: Job, batch: int) -> Replayed:
    """Raises ShapeError only if the model takes neither this batch nor both of the powers of two around it."""
    low = 1 << (max(batch, 1).bit_length() - 1)
    below = at_power_of_two(job, low)
    above = below if batch == low else at_power_of_two(job, 2 * low)
    if below is None or above is None:
        return _fieldwise_max(below, own_replays(job.at_batch(batch)))
    return Replayed(*(start + -(-max(end - start, 0) * (batch - low) // low) for start, end in zip(below, above)))


def at_power_of_two(job: Job, batch: int) -> Replayed | None:
    """None if the model doesn't run at this batch."""
    if (known := _cached_replay(job, batch)) is None:
        return None
    half = at_power_of_two(job, batch // 2) if batch > 1 and known.half_may_need_more else None
    return _fieldwise_max(half, known.replayed)


def own_replays(job: Job) -> Replayed:
    """From this job's timeline alone."""
    return (_cached_replay(job, job.batch) or _replay(job)).replayed


def _fieldwise_max(first: Replayed | None, second: Replayed) -> Replayed:
    return Replayed(*map(max, first, second)) if first else second


def _cached_replay(job: Job, batch: int) -> _CachedReplay | None:
    known: dict[int, _CachedReplay | None] = job.replayed.setdefault(job.key, {})
    if batch not in known:
        report_progress(f"Estimating batch {batch}" if job.has_batch else "Replaying the allocations")
        try:
            sides = [side.at_batch(batch) for side in _guess_variants(job)]
            known[batch] = None if sides[0].failed else _replay(*sides)
        except ShapeError:
            known[batch] = None
    return known[batch]


def _guess_variants(job: Job) -> list[Job]:
    """The job, or with an export's guesses, the side of them that takes more memory.

    In inference the tensors are few and large, so the likely side can need more by the way they land, and both count.
    """
    if job.capabilities.is_traced or job.options.runtime != "torch" or job.options.margin is not None:
        return [job.worst_case]
    safe = job.with_options(with_worst_case_guesses(job.options, job.guesses))
    return [safe] if job.trains or safe is job else [job, safe]


def _replay(job: Job, *other_sides: Job) -> _CachedReplay:
    options, context = job.options, job.simulation.context
    if options.runtime != "torch":
        least = job.demand.without_workspaces
        cap = least if options.runtime == "keep-all" else lowest_working_cap(job.runs_within, least)
        return _CachedReplay(Replayed(cap, least, 0, context), cap > least and job.demand.resident > least / 2)
    cap = tensors = 0
    is_one_job = job.capabilities.runs_own_loop and not job.has_batch  # its replays stand for no other batch
    for side in (job, *other_sides):
        requests = Requests(side.simulation.timeline, job.allocator_settings, job.has_batch)
        largest = requests.largest_at_risk(inputs_are_renewed=not job.capabilities.runs_own_loop)
        tensors = max(tensors, requests.peak())
        conditions = AS_PREDICTED if options.margin == 0 else OTHER_SIZES if job.is_large_graph else VARIED
        cap = requests.least_cap(conditions, largest, cap, refines=is_one_job)
    of_traced_steps = cap
    for variation in job.variations if options.margin != 0 else ():
        longer = least_cap_of_long_run(
            job.simulation.timeline, variation, job.allocator_settings, job.has_batch, of_traced_steps
        )
        cap, tensors = map(max, (cap, tensors), longer)
    cap = with_room_for_skipped_steps(cap, job)
    cap += _unforeseen_in_private_pools(job.simulation.timeline) if options.margin != 0 else 0
    half_may_need_more = (
        requests.peak_at_half_the_batch() > _HALF_BATCH_REPLAY_THRESHOLD[job.capabilities.cost] * tensors
    )
    kept = _kept(job.simulation.timeline) if job.capabilities.runs_own_loop else 0
    with_others = max(0, job.simulation.least_need - job.context)
    if job.simulation.room_for_gaps and options.margin != 0:  # it is a margin itself, so none is added to it
        with_others = max(with_others, tensors + job.simulation.room_for_gaps)
    return _CachedReplay(
        Replayed(cap, tensors, largest, context, kept, _attempted(job), with_others), half_may_need_more
    )


def _kept(timeline: Timeline) -> int:
    made = {x for allocates, x, _, _ in timeline.setup if allocates and x.size >= OWN_SEGMENT_FROM and not x.is_trial}
    freed = {buffer for events in timeline.parts for allocates, buffer, _, _ in events if not allocates}
    return sum(buffer.size for buffer in made - freed if buffer.kind in FOLLOW_THE_BATCH)


def _unforeseen_in_private_pools(timeline: Timeline) -> int:
    """cuDNN may choose a plan that copies a tensor where none was predicted, and a CUDA graph never gives that back.

    The plan that wins a search may take more still, up to the largest candidate.
    """
    made = [
        buffer for events in timeline.parts for allocates, buffer, _, _ in events if allocates and buffer.stream < 0
    ]
    if not any(each.origin and "convolution" in each.origin.operator for each in made):
        return 0
    largest = max(each.size for each in made)
    return max(largest, min(largest_candidate(timeline), _WINNER_OVER_LARGEST * largest))


def _attempted(job: Job) -> int:
    """These take no margin: if one fails where it didn't here, the code adapts to that too."""
    parts = job.simulation.timeline.parts if job.simulation.asked_about_card else ()
    return job.usage(job.working_cap).reserved if any(x.is_trial for part in parts for _, x, _, _ in part) else 0
