"""The largest batch or size whose replay stays under the cap."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from memest.errors import ShapeError
from memest.hardware.select import choose_gpu
from memest.options import Options
from memest.planning.job import Job
from memest.planning.verdict import Judge, fits
from memest.timeline.front_end import FrontEnd

# Networks accept sizes on a grid, set by their strides and patches.
_GRIDS = (1, 2, 4, 7, 8, 14, 16, 28, 32, 56, 64, 112, 128, 224, 256)
_USUAL_SIZES = (256, 224, 64, 16, 512)
_FIRST_STEP_DOWN = 128  # as a fraction of the count
_LARGEST = 1 << 31  # tensors index their axes with 32 bits in most kernels


class Found(NamedTuple):
    pick: int  # 0 when nothing fits
    job: Job  # at the pick, or else at the smallest try
    limited_by: str


def largest_batch(job: Job, most: int | None = None) -> Found:
    found = _largest(job.at_batch, most or _LARGEST)
    return found._replace(limited_by="max-batch") if found.pick == most else found


def at_a_working_size(front_end: FrontEnd, options: Options) -> Options:
    """A search for the size needs one to start from, which the file may leave open and the user may get wrong."""
    errors, gpu = [], choose_gpu(options.gpu).gpu
    for size in (None, *_USUAL_SIZES):
        try:
            front_end.workload(sized := front_end.with_size(options, size) if size else options, gpu)
        except ShapeError as error:
            errors.append(error)
        else:
            return sized
    raise errors[0]


def largest_size(job: Job) -> Found:
    """The pick is the image's longest side, or the sequence's length."""
    current = job.front_end.size(job.options)

    @cache
    def at(size: int) -> Job:
        return job.with_options(job.front_end.with_size(job.options, size))

    def accepts(size: int) -> bool:
        return size > 0 and _accepted(at(size))

    def is_grid(step: int) -> bool:
        return any(all(accepts(current + side * step * k) for k in (1, 2, 3)) for side in (1, -1))

    step = next(filter(is_grid, _GRIDS), None)
    if step is None:
        return Found(current if fits(job) else 0, job, "model")
    low, high = -(current // step) - 1, 0  # in steps from the current size: too small for the network, and not
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if accepts(current + middle * step) else (middle, high)
    start = current + (high - 1) * step
    found = _largest(lambda count: at(start + count * step), _LARGEST // step)
    return found._replace(pick=found.pick and start + found.pick * step)


def _accepted(job: Job) -> bool:
    try:
        return job.workload is not None
    except ShapeError:
        return False


def _largest(job_at: Callable[[int], Job], most: int) -> Found:
    """Three tests, each stricter and dearer than the last, and each searched downward from where the last ended."""
    job_at = cache(job_at)
    judge = Judge(job_at(1))
    cap = judge.cap_with(judge.least_margin)
    if job_at(1).demand.without_workspaces > cap:
        return Found(0, job_at(1), "memory")
    beyond = _past_the_tensors(job_at, most, cap)
    pick = _descend(lambda count: _accepted(job_at(count)) and job_at(count).runs_within(cap), beyond - 1)
    pick = _descend(lambda count: _accepted(job_at(count)) and fits(job_at(count)), pick)
    limited_by = "memory" if pick < most and _accepted(job_at(pick + 1)) else "model"
    return Found(pick, job_at(pick or 1), limited_by)


def _descend(passes: Callable[[int], bool], top: int) -> int:
    """A count that passes while the next does not, or `top`: down in doubling steps, then by halves."""
    low, high, step = 0, top + 1, 1
    while high - low > 1:
        count = max(high - step, (low + high) // 2)
        if passes(count):
            low, step = count, top
        else:
            high, step = count, max(2 * step, top // _FIRST_STEP_DOWN)
    return low


def _past_the_tensors(job_at: Callable[[int], Job], most: int, cap: int) -> int:
    """A count whose tensors alone exceed the cap, close to the least such. The secant method needs no replay."""
    (x0, y0), (x1, y1) = (0, 0), (1, job_at(1).demand.without_workspaces)
    high = most + 1
    while True:
        guess = x1 + (cap - y1) * (x1 - x0) // (y1 - y0) + 1 if (y1 - y0) * (x1 - x0) > 0 else 2 * x1
        if y1 <= cap:
            guess = max(guess, x1 + 1, x1 + x1 // _FIRST_STEP_DOWN)
        if high <= most and guess >= high - high // _FIRST_STEP_DOWN:
            return high
        if x1 == most and y1 <= cap:
            return high
        guess = max(2, min(guess, most))
        if guess == x1 or not _accepted(job := job_at(guess)):
            return guess
        (x0, y0), (x1, y1) = (x1, y1), (guess, job.demand.without_workspaces)
        high = guess if y1 > cap else high
