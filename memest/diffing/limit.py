"""The check of --max-growth. It passes only what is surely within the limit."""

from __future__ import annotations

from math import ceil

from memest.diffing.reports import Report
from memest.options.growth import Growth
from memest.units import format_size


def check(before: Report, after: Report, limit: Growth) -> tuple[bool, str]:
    """Whether neither the peak nor the need has grown by more than the limit, and a sentence that says so."""
    figures = {"peak": (before.allocated, after.allocated)}
    if before.need is not None and after.need is not None:
        figures["need"] = before.need, after.need
    # `fit` fills the card whatever the model, so a change shows in its pick rather than in its peak.
    same_search = after.solved and after.solved == before.solved
    has_shrunk = same_search and after.pick > before.pick and after.memory <= before.memory and before.fills_memory
    over = [name for name, (was, now) in figures.items() if not limit.allows(was, now)]
    if over and not has_shrunk:
        return False, f"FAILED: the {' and the '.join(over)} grew by more than the limit of {limit}."
    if after.doubts:
        return False, f"FAILED: memest is not sure that the growth is within the limit of {limit}."
    if has_shrunk:
        return True, f"Passed: a larger {after.solved} fits than before."
    if same_search and after.solved == "size" and after.pick < before.pick:
        return False, f"FAILED: the largest size fell, so memest can't tell that the growth is within {limit}."
    if after.solved and after.batch < before.batch:
        scaled = ceil(after.allocated * before.batch / after.batch)  # a bound, as weights don't grow with the batch
        if not limit.allows(before.allocated, scaled):
            peak = f"at batch {before.batch} the peak would be up to {format_size(scaled)}"
            return False, f"FAILED: {peak}, which is more growth than the limit of {limit}."
    return True, f"Passed: the growth of the {' and of the '.join(figures)} is within the limit of {limit}."
