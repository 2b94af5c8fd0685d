"""The peak at other batches, for plots."""

from __future__ import annotations

from memest.errors import ShapeError
from memest.planning.job import Job

_STEPS = 4


def peak_by_batch(job: Job) -> tuple[tuple[int, int, int], ...]:
    """(batch, allocated, process) with memory to spare: from 1 to twice the batch, or to past a given card."""
    batch = job.batch
    filling = batch * job.memory // max(job.usage().reserved + job.context, 1)
    top = max(2 * batch, _STEPS, filling * 5 // 4 if job.options.gpu or job.options.memory else 0)
    points = []
    for size in sorted({1, batch, *(top * step // _STEPS for step in range(1, _STEPS + 1))}):
        other = job if size == batch else job.at_batch(size)
        try:
            points.append((size, other.usage().allocated, other.usage().reserved + other.context))
        except ShapeError:  # the model doesn't take this batch
            continue
    return tuple(points)
