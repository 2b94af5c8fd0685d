"""What one more sample in the batch adds to the peak."""

from __future__ import annotations

from typing import NamedTuple

from memest.errors import OptionError, ShapeError
from memest.planning.job import Job
from memest.timeline.events import FOLLOW_THE_BATCH, Buffer, alive_at


class PerSample(NamedTuple):
    size: int
    assumptions: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()


def per_sample(job: Job) -> PerSample:
    """From the bytes that two batches ask for, because the allocator's rounding would drown the difference."""
    if not job.has_batch or job.failed:
        return PerSample(0)
    # A run of traced code takes seconds, so the nearest batch that has already run serves, if there is one.
    others = job.batches_replayed() - {job.batch} if job.front_end.is_traced else set()
    if not others and job.front_end.kind == "config":
        how = "The bytes per batch element are read from the tensors alive at the peak, not from a second batch."
        return PerSample(_alive_for_the_batch(job) // job.batch, assumptions=(how,))
    try:
        other = job.at_batch(min(others, key=lambda batch: (abs(batch - job.batch), -batch), default=job.batch + 1))
        if not other.failed:
            full, tensors = ((new - old) // (other.batch - job.batch) for new, old in zip(other.demand[:2], job.demand))
            # A workspace that shrinks, because cuDNN changes its algorithm, says nothing about a sample.
            return PerSample(max(full if full > 0 else tensors, 0))
    except (ShapeError, OptionError):
        pass
    unknown = "The bytes per batch element are unknown and shown as 0: the model takes no larger batch."
    return PerSample(0, warnings=(unknown,))


def _alive_for_the_batch(job: Job) -> int:
    """A tensor with the shape of a weight is its gradient or a copy of it."""

    def shape(buffer: Buffer) -> tuple[int, ...]:
        return tuple(sorted(buffer.origin.shape)) if buffer.origin else ()

    usage = job.usage()
    if usage.peak_step not in usage.by_step:
        return 0
    alive = alive_at(job.simulation.timeline, usage.peak_step, usage.by_step[usage.peak_step].position)
    of_weights = {shape(buffer) for buffer in alive if buffer.kind == "weights"}
    follows = (buffer for buffer in alive if buffer.kind in (*FOLLOW_THE_BATCH, "gradients"))
    saved_weights = job.workload.precision.startswith("amp")  # only autocast keeps copies among the activations
    return sum(b.size for b in follows if shape(b) not in of_weights or not (saved_weights or b.kind == "gradients"))
