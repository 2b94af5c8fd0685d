"""How much GPU memory a network needs, where it goes, and what fits."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from memest.errors import MeasureError, MemestError, ModelError, OptionError, ShapeError

if TYPE_CHECKING:
    from memest.api import compare, diff, estimate, fit, verify
    from memest.diffing import Diff
    from memest.hardware.select import gpus
    from memest.printable import Comparison, Estimate, Fit, Verification
    from memest.script import Command, Script

__all__ = [
    "Command",
    "Comparison",
    "Diff",
    "Estimate",
    "Fit",
    "MeasureError",
    "MemestError",
    "ModelError",
    "OptionError",
    "Script",
    "ShapeError",
    "Verification",
    "compare",
    "diff",
    "estimate",
    "fit",
    "gpus",
    "verify",
]

# Imported on first use, so that --help and a mistyped option don't wait for onnx.
_HOMES = {
    **dict.fromkeys(("compare", "diff", "estimate", "fit", "verify"), "api"),
    **dict.fromkeys(("Comparison", "Estimate", "Fit", "Verification"), "printable"),
    **dict.fromkeys(("Command", "Script"), "script"),
    "Diff": "diffing",
    "gpus": "hardware.select",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'memest' has no attribute {name!r}")
    return getattr(import_module(f"memest.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
