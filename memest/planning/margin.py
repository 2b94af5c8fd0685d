"""The share of memory that is held back: small where memest knows the step, wider for each thing it had to guess."""

from __future__ import annotations

from dataclasses import replace

from memest.hardware.gpu import Gpu
from memest.options import Options

# The side of each guess that takes more memory.
_SAFE_SIDES: dict[str, dict[str, bool]] = {
    "dropout": {"dropout": True},
    "batch norm": {"folded_batch_norm": True},
    "inplace": {"inplace": False},
    "tied embeddings": {"tied_embeddings": False},
    "variables": {"hold_variables": True},
}


def fixed_margins(options: Options, gpu: Gpu) -> dict[str, float]:
    """By reason."""
    margins = {"fragmentation": 0.04}
    if options.mode == "infer" and options.runtime == "torch":
        margins["tensors that Python variables hold"] = 0.06
    if not gpu.is_measured:
        margins["a card that wasn't measured"] = 0.01
    return margins


def on_the_safe_side(options: Options, guesses: frozenset[str]) -> Options:
    settings = {name: value for guess in guesses for name, value in _SAFE_SIDES.get(guess, {}).items()}
    return replace(options, **settings)  # type: ignore[arg-type]
