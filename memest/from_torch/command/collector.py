"""Sets Python's garbage collector for a run on the pretend GPU. It is called before torch is imported."""

from __future__ import annotations

import gc

# Of the middle generation; Python's own is 10. That still bounds old garbage, to some four million objects.
_COLLECTIONS_BEFORE_A_FULL_ONE = 500


def make_full_collections_rare() -> None:
    """memest's own objects would set them off, and so free a model in a cycle that a real run still holds.

    They also take a fifth of the time of a script's imports.
    """
    young, middle, _ = gc.get_threshold()
    gc.set_threshold(young, middle, _COLLECTIONS_BEFORE_A_FULL_ONE)
