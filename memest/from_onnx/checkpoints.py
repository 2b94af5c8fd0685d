"""Resolves `--checkpoint auto`, and finds the patterns that save nothing."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from memest.notes import Note, Placeholder, Setting, deciding
from memest.options import Options
from memest.timeline.blocks import repeated_blocks
from memest.timeline.events import Timeline, demand
from memest.timeline.front_end import Settled, Simulation

AUTO = "auto"
_MOST_FAMILIES = 8
_LEAST_SAVING = 0.01  # of the activations


def settle_checkpoints(options: Options, simulate: Callable[[Options], Simulation]) -> Settled:
    """Compares activations only, so that the answer is the same at every batch and with every optimizer."""
    plain = simulate(replace(options, checkpoint=()))
    enough = (1 - _LEAST_SAVING) * _peak_activations(plain)
    patterns = [pattern for pattern in options.checkpoint if pattern != AUTO]
    blocks = _apart(repeated_blocks(plain.layers, most=_MOST_FAMILIES))
    auto = Setting("checkpoint", AUTO)
    cure = Note("Try {}.", auto) if blocks else "Name modules that each hold several layers."
    useless = (
        "{} saves no memory. Each module that it matches keeps its input, and has all its activations again during "
        "backward. {}"
    )
    warnings = [
        Note(useless, Setting("checkpoint", pattern), cure)
        for pattern in patterns
        if _peak_activations(simulate(replace(options, checkpoint=(pattern,)))) > enough
    ]
    assumptions = []
    if AUTO in options.checkpoint and blocks:
        assumptions.append(
            deciding(Note("{} recomputes the repeated blocks {}.", auto, ", ".join(map(repr, blocks))), "activations")
        )
        patterns += blocks
    elif AUTO in options.checkpoint:
        no_blocks = (
            "{} has no effect: the file names no repeated blocks that are worth recomputing. Name the modules with {}."
        )
        warnings.append(Note(no_blocks, auto, Setting("checkpoint", Placeholder("PATTERN"))))
    return Settled(replace(options, checkpoint=tuple(patterns)), tuple(assumptions), tuple(warnings))


def _apart(families: list[str]) -> list[str]:
    """Leaves out each family of blocks that holds a better one, or lies inside it."""
    chosen: list[str] = []
    for family in families:
        if not any(family.startswith(f"{other}.") or other.startswith(f"{family}.") for other in chosen):
            chosen.append(family)
    return chosen


def _peak_activations(simulation: Simulation) -> int:
    events = [event for event in simulation.timeline.steps[0] if event[1].kind == "activations"]
    return demand(Timeline([], [events])).full
