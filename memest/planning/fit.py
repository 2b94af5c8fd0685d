"""`fit`: the search, and the result that reports it."""

from __future__ import annotations

from dataclasses import fields, replace

from memest.errors import OptionError
from memest.planning.estimate import estimate_of
from memest.planning.job import Job
from memest.planning.preallocation import pool_size, preallocation_for
from memest.planning.search import Found, largest_batch, largest_size
from memest.result import Fit


def pick(job: Job, solve: str, max_batch: int | None, fraction: float | None) -> tuple[Fit, Job]:
    if solve == "size" and max_batch is not None:
        raise OptionError("--max-batch doesn't apply to --solve size, which keeps the batch. Set that with --batch.")

    def search(job: Job) -> Found:
        return largest_size(job) if solve == "size" else largest_batch(job, max_batch)

    found = search(job)
    preallocation = preallocation_for(found.job if solve == "size" else job.at_batch(1), fraction)
    if fraction is not None and preallocation.works:  # the pick must then fit in that pool
        within = pool_size(found.job, fraction) + found.job.context
        found = search(job.with_options(replace(job.options, memory=within)))
    estimate = estimate_of(found.job, judged=True)
    batch = estimate.batch if found.pick else 0
    result = Fit(
        **{**{field.name: getattr(estimate, field.name) for field in fields(estimate)}, "batch": batch},
        solved=solve,
        size=found.pick if solve == "size" else None,
        batch_multiple_of_8=batch // 8 * 8,
        limited_by=found.limited_by,
        gpu_mem_limit=found.job.budget if batch and job.options.runtime == "onnxruntime" else None,
        preallocation=preallocation,
    )
    return result, found.job
