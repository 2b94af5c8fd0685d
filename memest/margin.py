"""The share of memory that is held back: small where memest knows the step, wider for each thing it had to guess."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from random import Random

from memest.hardware.gpu import Gpu
from memest.options import Options
from memest.runtimes.timeline import Buffer, Timeline

_OTHER_PLANS = 4
_PARTIAL_SUMS = 4 << 20  # about how far off the size of a known engine's workspace can be

# The side of each guess that takes more memory.
_SAFE_SIDES: dict[str, dict[str, bool]] = {
    "dropout": {"dropout": True},
    "batch norm": {"folded_batch_norm": True},
    "inplace": {"inplace": False},
    "tied embeddings": {"tied_embeddings": False},
    "skip connections": {"hold_skips": True},
}


def fixed_margins(options: Options, gpu: Gpu) -> dict[str, float]:
    """By reason. Fragmentation is chaotic: one workspace of another size moves every later block."""
    margins = {"fragmentation": 0.04}
    if options.mode == "infer" and options.runtime == "torch":
        margins["tensors that Python variables hold"] = 0.06
    if not gpu.is_measured:
        margins["a card that wasn't measured"] = 0.01
    return margins


def on_the_safe_side(options: Options, guesses: frozenset[str]) -> Options:
    settings = {name: value for guess in guesses for name, value in _SAFE_SIDES.get(guess, {}).items()}
    return replace(options, **settings)  # type: ignore[arg-type]


def with_other_workspaces(timeline: Timeline) -> Iterator[Timeline]:
    """The same job if cuDNN's choices are not quite as predicted. Near the cap, that can decide whether it runs."""
    step = timeline.steps[-1]
    workspaces = [buffer for allocates, buffer, _, _ in step if allocates and buffer.optional]
    for seed in range(_OTHER_PLANS if workspaces else 0):
        # Drawn by position, so that neighbouring batches meet the same surprises.
        random = Random(seed)
        other = {buffer: Buffer(_other_size(buffer.size, random), buffer.kind, True) for buffer in workspaces}
        events = [(event[0], other[event[1]], *event[2:]) if event[1].optional else event for event in step]
        yield Timeline(timeline.setup, [events] * len(timeline.steps))


def _other_size(size: int, random: Random) -> int:
    """One call in ten gets another engine, with no workspace or a larger one; the rest are a little off."""
    engine, amount = random.random(), random.random()
    if engine < 0.1:
        return int(size * (1 + 1.5 * amount)) if engine < 0.05 else 0
    return size + int((2 * amount - 1) * min(size // 10, _PARTIAL_SUMS))
