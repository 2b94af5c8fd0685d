"""Tells the user when a job fits a desktop card only if no display takes a part of it."""

from __future__ import annotations

from memest.hardware.gpu import free_memory
from memest.notes import Note, Setting
from memest.planning.job import Job
from memest.result import Verdict
from memest.units import GIB

_ROOM_FOR_A_DISPLAY = GIB


def display_remarks(job: Job, verdict: Verdict | None) -> list[Note]:
    """A live reading and `memory` already leave out what a display holds."""
    options = job.options
    if not job.gpu.is_desktop or options.memory or verdict is None or not (verdict.fits or verdict.unsure):
        return []
    # A cap on PyTorch, a margin and a larger context are all ways in which the user may have left room.
    spare = verdict.headroom + free_memory(job.gpu, options) - verdict.memory
    spare += max(job.context - job.simulation.context, 0) + (verdict.held_back if options.margin else 0)
    if spare >= _ROOM_FOR_A_DISPLAY:
        return []
    return [Note("No display is assumed. If the card drives one, give what is free with {}.", Setting("memory"))]
