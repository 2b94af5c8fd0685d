"""Adds to a result what takes more simulations: the batch that fits, advice, and the chart's points."""

from __future__ import annotations

from dataclasses import replace
from typing import TypeVar

from memest.notes import Note, Setting, as_string
from memest.planning.job import Job
from memest.planning.verdict import has_doubts_at
from memest.result import Estimate, Fit

Result = TypeVar("Result", bound=Estimate)


def with_extras(result: Result, job: Job, advise: bool, target_batch: int | None, curve: bool) -> Result:
    """A job that doesn't fit gets the batch that does and a recommendation, even without `advise`."""
    verdict = result.verdict
    too_large = verdict is not None and not (verdict.fits or verdict.unsure or job.failed)
    if too_large and job.is_large_graph and not (advise or target_batch or curve):
        more = Note("The graph is large, so the largest batch and advice are given only with {}.", Setting("advise"))
        return replace(result, warnings=(*result.warnings, as_string(more)))
    if too_large and job.has_batch and not isinstance(result, Fit):
        from memest.planning.search import at_smallest_batch, largest_fitting

        batch = largest_fitting(job, confirmed=True)
        result = replace(result, fitting_batch=batch, fitting_batch_unsure=has_doubts_at(job, batch))
        if not batch and job.capabilities.runs_own_loop and job.demand.state <= job.budget:
            result = replace(result, smallest_batch=at_smallest_batch(job).batch)
    if advise or target_batch or too_large:
        from memest.planning.advice import advice_for

        nothing_fits = 0 in (result.batch, result.fitting_batch) and not job.capabilities.is_traced
        goal = target_batch or (job.batch if too_large or not isinstance(result, Fit) else None)
        result = replace(result, advice=advice_for(job, goal, advise or nothing_fits or target_batch is not None))
    if curve and job.has_batch and not job.failed:
        from memest.planning.curve import batch_curve

        pick = result.batch if isinstance(result, Fit) and result.solved == "batch" else None
        points, peaks = batch_curve(job, result.verdict is not None, pick)
        result = replace(result, batch_curve=points, peak_by_batch=peaks)
    return result
