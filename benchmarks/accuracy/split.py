"""Which of the sweep's architectures are held out. No rule is developed on those."""

from __future__ import annotations

from hashlib import sha256


def is_held_out(name: str) -> bool:
    """True for about a fifth of the names. A hash chooses, so that nobody does."""
    return int(sha256(name.encode()).hexdigest(), 16) % 5 == 0
