"""How far the peak could move if the guesses about what an export hides are wrong."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from memest.notes import deciding
from memest.planning.job import Job
from memest.planning.margin import with_worst_case_guesses
from memest.units import format_size

_MIN_REPORTED_SPREAD = 0.02  # of the peak
# For each guess that may be too large: the setting to turn off, and the layers without which that changes little.
_LOW_MEMORY_SETTINGS = {"dropout": ("dropout", {"Dropout"}), "variables": ("hold_variables", {"Softmax", "Concat"})}


def guess_range(job: Job, allocated: int) -> list[str]:
    """An assumption that gives both sides of the estimate, unless they are close."""
    # Working in place hardly moves a peak, and in training backward keeps what variables would.
    guesses = job.guesses - ({"inplace", "variables"} if job.trains else {"inplace"})
    if job.options.runtime != "torch" or not guesses or job.is_large_graph:
        return []
    sides = [with_worst_case_guesses(job.options, guesses)]
    layers = {row.type for row in job.simulation.layers}
    leaner: dict[str, Any] = {
        setting: False
        for guess, (setting, signs) in _LOW_MEMORY_SETTINGS.items()
        if guess in guesses and layers & signs
    }
    sides += [replace(job.options, **leaner)] if leaner else []
    peaks = [allocated, *(job.with_options(side).most_allocated() for side in sides)]
    if max(peaks) - min(peaks) <= _MIN_REPORTED_SPREAD * allocated:
        return []
    spread = (
        f"Depending on what the export hides ({', '.join(sorted(guesses))}), the allocated peak is between "
        f"{format_size(min(peaks))} and {format_size(max(peaks))}. memest needs no guesses when it is given the "
        "PyTorch code: a training script, or package.module:factory."
    )
    return [deciding(spread, size=max(peaks) - min(peaks))]
