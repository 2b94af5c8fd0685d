"""The share of memory that is held back: small where memest knows the step, wider for each thing it guessed."""

from __future__ import annotations

from memest.hardware.gpu import Gpu
from memest.options import Options
from memest.runtimes.timeline import Simulation

# Fragmentation is chaotic: one workspace of another size moves every later block.
_BASE = 0.04
_FOR_GUESS = {"dropout": 0.04}


def default_margin(options: Options, simulation: Simulation, gpu: Gpu) -> tuple[float, str]:
    """The margin, and the sentence that accounts for it."""
    parts = {"fragmentation": _BASE}
    parts |= {f"unknown {guess}": share for guess, share in _FOR_GUESS.items() if guess in simulation.guesses}
    account = ", ".join(f"{share:.0%} for {reason}" for reason, share in parts.items())
    return round(sum(parts.values()), 2), f"The margin is {account}; --margin sets it."
