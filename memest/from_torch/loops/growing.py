"""A leak as a run reports it. Reading it needs no torch."""

from __future__ import annotations

from typing import NamedTuple

from memest.result import Leak


class Growing(NamedTuple):
    """A leak, and what is needed to say when it runs out of memory."""

    leak: Leak
    peak_bytes: int  # when it had run `leak.steps_seen` steps
    last_step: int | None  # None if the loop has no known end
