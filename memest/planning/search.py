"""The largest batch or size whose replay stays under the cap."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from memest.errors import ShapeError
from memest.estimator import Job

# Networks accept sizes on a grid, set by their strides and patches.
_GRIDS = (1, 2, 4, 7, 8, 14, 16, 28, 32, 56, 64, 112, 128, 224, 256)
_LARGEST = 1 << 31  # tensors index their axes with 32 bits in most kernels


class Found(NamedTuple):
    pick: int  # 0 when nothing fits
    job: Job  # at the pick, or else at the smallest try
    limited_by: str


def largest_batch(job: Job, most: int | None = None) -> Found:
    found = _largest(job.at_batch, most or _LARGEST)
    return found._replace(limited_by="max-batch") if found.pick == most else found


def largest_size(job: Job) -> Found:
    """The pick is the image's longest side, or the sequence's length."""
    current = job.model.size(job.options)

    @cache
    def at(size: int) -> Job:
        return job.under(job.model.with_size(job.options, size))

    def accepts(size: int) -> bool:
        return size > 0 and _accepted(at(size))

    def is_grid(step: int) -> bool:
        return any(all(accepts(current + side * step * k) for k in (1, 2, 3)) for side in (1, -1))

    step = next(filter(is_grid, _GRIDS), None)
    if step is None:
        return Found(current if job.runs_within(job.cap) else 0, job, "model")
    low, high = -(current // step) - 1, 0  # in steps from the current size: too small for the network, and not
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if accepts(current + middle * step) else (middle, high)
    start = current + (high - 1) * step
    found = _largest(lambda count: at(start + count * step), _LARGEST // step)
    return found._replace(pick=found.pick and start + found.pick * step)


def _accepted(job: Job) -> bool:
    try:
        return job.graph is not None
    except ShapeError:
        return False


def _largest(job_at: Callable[[int], Job], most: int) -> Found:
    """The margin costs a second estimate, so it is held fixed during a search and checked at the pick."""
    job_at = cache(job_at)
    margin = job_at(1).least_margin
    while True:
        count, limited_by = _search(job_at, most, margin)
        job = job_at(count or 1)
        if not count or job.margin <= margin or job.runs_within(job.cap):
            return Found(count, job, limited_by)
        margin, most = job.margin, count


def _search(job_at: Callable[[int], Job], most: int, margin: float) -> tuple[int, str]:
    """Narrows a bracket: along the line through the bytes asked for while that helps, then by halves."""
    first = job_at(1)
    cap = first.cap_with(margin)
    if not first.runs_within(cap):
        return 0, "memory"
    low, high, limited_by = 1, most + 1, "model"
    points = [(0, 0), (1, first.demand.lean)]  # (count, bytes)
    target = cap
    while high - low > 1:
        (x0, y0), (x1, y1) = points[-2:]
        guess = x1 + (target - y1) * (x1 - x0) // (y1 - y0) if (y1 - y0) * (x1 - x0) > 0 else 2 * x1
        if high > most:
            guess = min(max(guess, low + 1), most, 1024 * low)
        elif not low <= guess <= high or len(points) > 8:
            guess = (low + high) // 2
        job = job_at(count := min(max(guess, low + 1), high - 1))
        if not _accepted(job):
            high, limited_by = count, "model"
            continue
        points.append((count, job.demand.lean))
        if job.runs_within(cap):
            low = count
        else:
            high, limited_by = count, "memory"
            if job.demand.lean <= cap:  # the tensors fit, but their blocks don't: aim lower by what was lacking
                target = job.demand.lean - (job.usage(cap).wanted - cap) // 2
    return low, limited_by
