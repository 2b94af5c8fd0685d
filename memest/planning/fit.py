"""`fit`: the search, and the result that reports it."""

from __future__ import annotations

from dataclasses import replace

from memest.errors import OptionError
from memest.notes import Note, Setting
from memest.options import settings_of
from memest.planning.compiled_search import checked_multiple_of_8, near_its_limit
from memest.planning.estimate import estimate_of
from memest.planning.job import Job
from memest.planning.preallocation import pool_size, preallocation_for, with_gpu_mem_limit
from memest.planning.search import Found, at_smallest_batch, largest_batch, largest_size, require_a_batch
from memest.result import Fit, FrozenDict
from memest.timeline.front_end import Cost


def pick(job: Job, solve: str, max_batch: int | None, fraction: float | None, pools: bool = True) -> tuple[Fit, Job]:
    """Returns the job at the pick too. `pools` adds the fractions that work even if none is asked about."""
    if solve == "size" and max_batch is not None:
        named = Setting("max_batch"), Setting("solve", "size"), Setting("batch")
        raise OptionError(Note("{} doesn't apply to {}, which keeps the batch. Set that with {}.", *named))
    if solve == "batch":
        require_a_batch(job)
        job = near_its_limit(job, max_batch)

    def search(job: Job) -> Found:
        if job.failed:  # the report shows the script's traceback
            return Found(0, job, "model")
        return largest_size(job) if solve == "size" else largest_batch(job, max_batch)

    found, preallocation = search(job), None
    is_quick = job.capabilities.cost < Cost.HIGH and not found.job.is_compiled
    if fraction is not None or (pools and is_quick):  # it takes one more run, at batch 1
        preallocation = preallocation_for(found.job if solve == "size" else at_smallest_batch(job), fraction)
    if fraction is not None and preallocation and preallocation.works:  # the pick must then fit in that pool
        found = search(job.changed(memory=pool_size(found.job, fraction) + found.job.context))
    estimate = estimate_of(found.job, judged=True, with_range=False)
    batch = estimate.batch if found.pick else 0
    limit = found.job.working_cap if batch and job.options.runtime == "onnxruntime" else None
    if limit and preallocation:
        preallocation = with_gpu_mem_limit(preallocation, limit)
    asked = {"max_batch": max_batch, "preallocate": fraction, "solve": solve if solve == "size" else None}
    settings = FrozenDict(settings_of(job.options) | {name: value for name, value in asked.items() if value})
    assumed = tuple(name for name in estimate.assumed if name != ("inputs" if solve == "size" else "batch"))
    estimate = replace(estimate, settings=settings, assumed=assumed, smallest_batch=1 if batch else estimate.batch)
    result = Fit(
        **{**vars(estimate), "batch": batch},
        solved=solve,
        size=found.pick if solve == "size" else None,
        batch_multiple_of_8=checked_multiple_of_8(found.job, batch),
        limited_by=found.limited_by,
        gpu_mem_limit=limit,
        preallocation=preallocation,
        exported_batch=found.job.workload.runs_only_at_batch,
    )
    return result, found.job
