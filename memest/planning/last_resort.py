"""Advice for a job that none of memest's changes makes fit."""

from __future__ import annotations

from dataclasses import replace

from memest.planning.extras import Result
from memest.planning.job import Job
from memest.result import Advice
from memest.units import format_size


def with_some_advice(result: Result, job: Job, fitting_batch: int | None = 0) -> Result:
    """Names what has to shrink, and the card that would do instead. The batch is None if memest can't change it."""
    verdict = result.verdict
    if result.advice or verdict is None or verdict.fits or verdict.unsure or job.failed:
        return result
    state = result.peak.breakdown["weights"] + result.peak.breakdown["optimizer"]
    if fitting_batch:
        change, cause = f"Use a batch of {fitting_batch} or less", ""
    elif state > min(job.budget, result.peak.allocated / 2):
        change, cause = "Use a smaller model", f"The weights and the optimizer's state take {format_size(state)}."
    else:
        change = f"Use {'a smaller batch, ' * (fitting_batch is None)}smaller images or shorter sequences"
        cause = f"Beside the weights and their state, the step takes {format_size(result.peak.allocated - state)}."
    card = f"as it is, the job needs a GPU with at least {format_size(verdict.needed)} free"
    note = "more memory is no cure" if verdict.reason else card
    return replace(result, advice=(Advice(change, "", 0, 0, note, estimated=False, cause=cause),))
