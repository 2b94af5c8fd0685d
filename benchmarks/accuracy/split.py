"""Which of the sweep's architectures are held out. No rule is developed on those."""

from __future__ import annotations

from hashlib import sha256

UNSEEN = "unseen_"


def is_held_out(name: str) -> bool:
    """True for about a fifth of the names, which a hash chooses so that nobody does, and for all of unseen.py."""
    return name.startswith(UNSEEN) or int(sha256(name.encode()).hexdigest(), 16) % 5 == 0
