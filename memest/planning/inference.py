"""The peak of inference, which an estimate for training gives beside its own."""

from __future__ import annotations

from memest.errors import MemestError
from memest.planning.job import Job
from memest.result import InferencePeak


def inference_peak(job: Job) -> InferencePeak | None:
    """Only where it takes a fraction of a second, so not for code or a large graph."""
    if job.capabilities.is_traced or job.is_large_graph or not job.trains:
        return None
    inferring = job.changed(mode="infer")
    try:
        usage = inferring.usage()
    except MemestError:
        return None
    return InferencePeak(usage.allocated, usage.reserved + inferring.context, inferring.simulation.incomplete)
