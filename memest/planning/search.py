"""Finds the largest batch or size that fits."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from math import log2
from typing import NamedTuple

from memest.errors import OptionError, ShapeError
from memest.hardware.select import choose_gpu
from memest.notes import Note
from memest.options import Options
from memest.planning.compiled_search import largest_compiled_batch
from memest.planning.job import Job
from memest.planning.need import at_power_of_two, replayed_at, with_margin
from memest.planning.verdict import has_room, needed
from memest.progress import report_progress
from memest.timeline.front_end import GRID_PROBES, GRIDS, FrontEnd

_TRACED_GRIDS = (32, 16, 14, 8, 7, 4, 2, 1)
_TRACED_RESOLUTION = 32  # each size of traced code costs a run, so the search stops within a 32nd of the limit
_GAP_RESOLUTION = 32  # the smaller batches that are tried lie a 32nd of the pick apart
_USUAL_SIZES = (256, 224, 64, 16, 512)
_LARGEST = (1 << 31) - 1  # most kernels index an axis with 32 bits
_USUAL_FRAGMENTATION = 1.15  # only for the first guess


class Found(NamedTuple):
    pick: int  # 0 when nothing fits
    job: Job  # at the pick, or else at the smallest try
    limited_by: str


def require_a_batch(job: Job) -> None:
    if not job.has_batch:
        name, cure = job.front_end.name, job.capabilities.if_batch_is_fixed
        raise OptionError(Note("memest can't change the batch of {}. {}", name, cure))


def largest_batch(job: Job, most: int | None = None) -> Found:
    pick, limited_by = _largest_by_need(job, most)
    if pick and job.capabilities.runs_own_loop and not job.at_batch(pick).runs:
        pick = _multiple_that_runs(job, pick)
    if pick and not _fits(at_pick := job.at_batch(pick)):  # a limit of the model or the runtime, or a failed replay
        limited_by = "memory" if at_pick.runs and not at_pick.simulation.cannot_run else "model"
        pick = _descend(lambda batch: _fits(job.at_batch(batch)), pick, small_steps=limited_by == "memory")
        if limited_by == "model" and pick < job.batch <= (most or _LARGEST) and _fits(job):
            pick = job.batch
        at_pick = job.at_batch(pick or 1)
    while pick and job.options.runtime == "onnxruntime" and (gap := _gap_below(at_pick)):
        pick, limited_by = _descend(lambda batch: _fits(job.at_batch(batch)), gap, small_steps=True), "memory"
        at_pick = job.at_batch(pick or 1)
    return Found(pick, at_pick, limited_by) if pick else Found(0, at_smallest_batch(job), "memory")


def _multiple_that_runs(job: Job, refused: int) -> int:
    """A script may take only the multiples of some number, which then divides the batch that it has run with."""
    steps = (step for step in range(2, min(job.batch, refused) + 1) if job.batch % step == 0)
    multiples = sorted({refused // step * step for step in steps}, reverse=True)
    return next((batch for batch in multiples if job.at_batch(batch).runs), refused)


def _gap_below(job: Job) -> int:
    """The first smaller batch that fails under this job's gpu_mem_limit, or 0.

    The arena grows by whole regions, so a smaller batch can leave it with no room for the last one.
    """
    limit, low = job.working_cap or job.budget, job.batch // 2

    def runs(batch: int) -> bool:
        return not (smaller := job.at_batch(batch)).runs or smaller.runs_within(limit)

    step = max(1, job.batch // _GAP_RESOLUTION)
    failed = next((batch for batch in range(max(1, low), job.batch, step) if not runs(batch)), 0)
    return failed and _bisect(runs, max(0, failed - step), failed) + 1


def largest_fitting(job: Job, most: int | None = None, confirmed: bool = False) -> int:
    """The pick alone. A simulation at the pick rarely changes it, so traced code is spared that one."""
    if job.options.runtime == "onnxruntime" or (confirmed and not job.capabilities.is_traced):
        return largest_batch(job, most).pick
    pick = _largest_by_need(job, most)[0]
    is_contradicted = pick >= job.batch and job.working_cap is None  # by the replay of the job's own batch
    return largest_batch(job, most).pick if is_contradicted else pick


def _largest_by_need(job: Job, most: int | None) -> tuple[int, str]:
    """The largest batch whose need is within the memory, and what limits it. The model isn't run at that batch."""
    require_a_batch(job)
    if job.demand.state > job.budget:
        return 0, "memory"  # the weights and the optimizer's state alone are too much
    top = min(most or _LARGEST, _LARGEST)
    if (leak := job.simulation.leak) and leak.out_of_memory_step is not None:
        top = min(top, job.batch - 1)  # the timeline of an endless loop doesn't show where its leak ends
    if job.is_compiled:
        pick, limited_by = largest_compiled_batch(job, top) if top else (0, "memory")
        if limited_by == "max-batch" and pick != most:
            limited_by = "model" if pick == _LARGEST else "memory"
        return pick, limited_by

    def need(batch: int) -> int | None:
        replayed = at_power_of_two(job, batch)
        return with_margin(job, replayed).total if replayed and not _stopped_growing(job, batch) else None

    def within(batch: int) -> bool:
        if job.capabilities.runs_own_loop and need(low) is None and not job.at_batch(batch).runs:
            return False  # a run that fails early would seem to need little
        try:
            return with_margin(job, replayed_at(job, batch)).total <= job.memory
        except ShapeError:
            return False

    low = _power_of_two_below(need, job, job.batch, _guessed_batch(job), top)
    if low and 2 * low <= top and _stopped_growing(job, 2 * low):
        return low, "model"
    pick = _bisect(within, low, min(2 * low, top + 1))
    if pick and pick == low and need(low) is None:  # the only batch that is small enough is one that it refuses
        return 0, "memory"
    if pick == most:
        return pick, "max-batch"
    is_last = pick == _LARGEST or (pick and need(2 * low) is None and not job.at_batch(pick + 1).runs)
    return pick, "model" if is_last else "memory"


def _guessed_batch(job: Job) -> float:
    """What comes and goes in a step follows the batch, unless it is mostly the optimizer's temporary copies."""
    _, peak, resident, _, activations = job.demand
    follows = max(activations, peak - resident) if 3 * activations > peak - resident else activations
    return (job.budget - resident) / (max(follows / job.batch, 1) * _USUAL_FRAGMENTATION)


def at_a_working_size(front_end: FrontEnd, options: Options) -> Options:
    """A search for the size needs one to start from, which the file may leave open and the user may get wrong."""
    errors, gpu = [], choose_gpu(options.gpu).gpu
    if front_end.capabilities.runs_own_loop:  # it starts from its own default, and a wrong try would cost a run
        return options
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
    if (step := _grid(job, current)) is None:
        return Found(current if has_room(job) else 0, job, "model")
    known = -(-current // step)  # sizes are counted in steps of the grid

    def at(count: int) -> Job:
        return _at_size(job, current + (count - known) * step)

    @cache
    def need(count: int) -> int | None:
        report_progress(f"Estimating size {current + (count - known) * step}")
        sized = at(count)
        if not sized.runs or sized.simulation.cannot_run:
            return None
        if job.capabilities.runs_own_loop and count > known and sized.demand.activations <= job.demand.activations:
            return None  # the size doesn't reach the GPU, and a huge one could fill this machine's own memory
        tensors = sized.demand.without_workspaces + sized.context
        return tensors if tensors > job.memory else needed(sized).total

    def within(count: int) -> bool:
        return count < known if (total := need(count)) is None else total <= job.memory

    top = _LARGEST // step
    low = _power_of_two_below(need, job, known, known, top)
    resolution = max(low // _TRACED_RESOLUTION, 1) if job.capabilities.is_traced else 1
    count = _bisect(within, low, min(2 * low, top + 1), resolution)
    if count and need(count) is not None and has_room(found := at(count)):
        is_last = count == top or need(count + resolution) is None
        size = current + (count - known) * step
        # Half a step more is worth one more run where the grid is coarse, though the network may refuse it.
        if job.capabilities.is_traced and not is_last and count < _TRACED_RESOLUTION and step > 1:
            between = _at_size(job, size + step // 2)
            size, found = (size + step // 2, between) if _fits(between) else (size, found)
        return Found(size, found, "model" if is_last else "memory")
    return Found(0, at(_bisect(lambda count: need(count) is None, 0, known) + 1), "memory")


def _grid(job: Job, current: int) -> int | None:
    """The finest step between the sizes that the network accepts. Traced code is too slow to try them all."""
    if job.capabilities.is_traced:
        return next(step for step in _TRACED_GRIDS if current % step == 0)

    @cache
    def accepts(size: int) -> bool:
        try:
            return size > 0 and _at_size(job, size).workload is not None
        except ShapeError:
            return False

    def is_grid(step: int) -> bool:
        above = (current + step * count for count in GRID_PROBES)
        below = (current - step * count for count in GRID_PROBES if count <= 3 or step * count <= current // 2)
        return all(map(accepts, above)) or all(map(accepts, below))

    return next(filter(is_grid, GRIDS), None)


def _at_size(job: Job, size: int) -> Job:
    return job.with_options(job.front_end.with_size(job.options, size))


def _power_of_two_below(need: Callable[[int], int | None], job: Job, known: int, guess: float, top: int) -> int:
    """The largest power of two up to `top` whose need is within the job's memory, or 0.

    `need` is None where the model doesn't run. It runs at `known`, so a smaller count may be too small for it.
    """
    low, high = -1, top.bit_length()  # exponents that pass and that fail
    exponent = round(log2(max(guess, 1)))
    while high - low > 1:
        exponent = min(max(exponent, low + 1), high - 1)
        total = need(1 << exponent)
        if 1 << exponent < known if total is None else total <= job.memory:
            low = exponent
        else:
            high = exponent
        # Memory grows with the square of a size at most, so half of the doublings never go far past the limit.
        exponent = (low + high) // 2 if total is None and low < exponent else exponent
        exponent += 0 if total is None else int(log2(job.memory / max(total, 1)) / 2)
    return 1 << low if low >= 0 else 0


def _descend(passes: Callable[[int], bool], high: int, small_steps: bool) -> int:
    """`high` fails. `small_steps` is for an answer that lies close below it: the steps start at 1, and double."""
    step = 1 if small_steps else high
    while step < high and not passes(high - step):
        high, step = high - step, 2 * step
    return _bisect(passes, max(high - step, 0), high)


def _bisect(passes: Callable[[int], bool], low: int, high: int, resolution: int = 1) -> int:
    """`low` passes and `high` fails."""
    while high - low > resolution:
        middle = (low + high) // 2
        low, high = (middle, high) if passes(middle) else (low, middle)
    return low


def _stopped_growing(job: Job, batch: int) -> bool:
    """A script gives no larger batch than its data set holds, and one that ignores {batch} never grows."""
    if not job.capabilities.runs_own_loop or batch <= job.batch:
        return False
    at_batch = job.at_batch(batch)
    if not at_batch.runs or at_batch.demand.activations * job.batch >= 0.75 * batch * job.demand.activations:
        return False
    return not at_batch.has_grown_from(job.at_batch(batch // 2))


def at_smallest_batch(job: Job) -> Job:
    """Batch norm refuses to train on one value for each channel, and a script may refuse more of the small ones."""
    batches = (1 << power for power in range(max(job.batch, 2).bit_length()))
    return next((other for other in map(job.at_batch, batches) if other.runs), job)


def _fits(job: Job) -> bool:
    return job.runs and has_room(job)
