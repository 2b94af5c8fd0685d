"""Says how far a loop runs for real while a tensor gets longer with each iteration, as in decoding."""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import TYPE_CHECKING

from memest.from_torch.loops.laws import ITERATIONS
from memest.from_torch.loops.records import Iteration

if TYPE_CHECKING:
    from memest.from_torch.loops.loop import Loop

# Limits on effort, which is about the number of allocations.
_EFFORT, _EFFORT_IF_OPEN_ENDED = 120_000, 250_000
_NEAR_THE_END = 5  # iterations


def decodes_for_real(loop: Loop, bounds: Collection[int], last: Iteration) -> bool:
    """`bounds` are the lengths that the script compares its tensors with, or cuts them to.

    The length may be what ends the loop. Such a loop is skipped only up to the next bound, and goes on from there.
    """
    if loop.remaining is not None:
        return loop.effort + loop.remaining * last.allocations < _EFFORT
    until = loop.growth.iterations_until(bounds, {ITERATIONS: 1})
    if not (until and loop.decodes_to_an_unknown_end):
        return True
    # The loop may end before the bound for another reason, which is unlikely if its last run ended there.
    has_ended_there = abs(loop.progress.observed.lengths.get(loop.site, math.inf) - loop.index - until) <= _NEAR_THE_END
    return loop.effort < _EFFORT_IF_OPEN_ENDED and not has_ended_there
