"""Tells the user when a job fits only because its batch has no padding."""

from __future__ import annotations

from contextlib import suppress

from memest.errors import MemestError
from memest.notes import Note, Setting
from memest.planning.job import Job
from memest.planning.verdict import needed
from memest.result import Verdict
from memest.units import format_size


def padding_remarks(job: Job, verdict: Verdict | None) -> list[Note]:
    """The padded batch is traced only if the memory to spare is less than padding could take."""
    padding = job.simulation.padding
    if not (verdict and verdict.fits and padding) or padding.most <= verdict.headroom:
        return []
    with suppress(MemestError):  # the model may take no padding
        need = needed(job.changed(inputs={**job.options.inputs, **padding.inputs})).total
        if need > job.memory:
            shapes = [f"{name}:{'x'.join(map(str, shape))}" for name, shape in padding.inputs.items()]
            template = (
                "With padding, which most real batches have, it needs {} more and does not fit. "
                "Pack the texts to one length, or add {} to estimate a padded batch."
            )
            return [Note(template, format_size(need - (job.memory - verdict.headroom)), Setting("inputs", shapes))]
    return []
