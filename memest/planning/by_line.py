"""Shares out the peak among the lines of code that made its tensors."""

from __future__ import annotations

from collections import Counter

from memest.timeline.events import Timeline, alive_at
from memest.timeline.replay import Usage


def peak_by_line(timeline: Timeline, usage: Usage) -> dict[str, int]:
    """The largest comes first. A convolution's workspace is left out: it serves all calls of a shape, on any line."""
    sizes: Counter[str] = Counter()
    if peak := usage.by_step.get(usage.peak_step):
        for buffer in alive_at(timeline, usage.peak_step, peak.position):
            if buffer.origin and buffer.origin.source and buffer.size and not buffer.optional:
                sizes[buffer.origin.source] += buffer.size
    return dict(sizes.most_common())
