"""Reads the variables of the user's running code without keeping them alive."""

from __future__ import annotations

from inspect import CO_OPTIMIZED
from types import FrameType
from typing import Any


def variables_of(frame: FrameType) -> dict[str, Any]:
    """Before Python 3.13, `f_locals` leaves a copy in the frame, which holds tensors that the code has let go."""
    code, kept = frame.f_code, frame.f_locals
    variables = dict(kept)
    if code.co_flags & CO_OPTIMIZED and type(kept) is dict and {"locals", "vars"}.isdisjoint(code.co_names):
        kept.clear()
    return variables
