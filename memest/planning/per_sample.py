"""What one more sample in the batch adds to the peak."""

from __future__ import annotations

from typing import NamedTuple

from memest.errors import OptionError, ShapeError
from memest.planning.job import Job


class PerSample(NamedTuple):
    size: int
    warnings: tuple[str, ...] = ()


def per_sample(job: Job) -> PerSample:
    """From the bytes that two batches ask for, because the allocator's rounding would drown the difference."""
    if not job.has_batch or job.failed:
        return PerSample(0)
    # A run of traced code takes seconds, so the nearest batch that has already run serves, if there is one.
    others = job.batches_replayed() - {job.batch} if job.capabilities.is_traced else set()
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
