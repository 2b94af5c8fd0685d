"""Shares out the peak among the lines of code that made its tensors."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from memest.timeline.events import Buffer


def peak_by_line(alive: Iterable[Buffer]) -> dict[str, int]:
    """The largest comes first. A convolution's workspace is left out: it serves all calls of a shape, on any line."""
    sizes: Counter[str] = Counter()
    for buffer in alive:
        if buffer.origin and buffer.origin.source and buffer.size and not buffer.optional:
            sizes[buffer.origin.source] += buffer.size
    return dict(sizes.most_common())
