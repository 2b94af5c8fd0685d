"""Runs on the GPU the same steps that were traced for a module or a config."""

from __future__ import annotations

from memest.measure import native
from memest.measure.request import Place, Progress, Reading
from memest.measure.torch_pass import on_the_gpu, read_steps


def measure(saved: bytes, cap: int | None, steps: int, progress: Progress) -> Reading:
    """`saved` is a front end's program, from `native.saved`."""
    return on_the_gpu(cap, lambda probe: read_steps(native.loaded(saved), _explain, probe, progress, steps))


def _explain(place: Place) -> tuple[str | None, str]:
    return str(place.layer or ""), "The inputs are made up; give example tensors if the model needs certain values."
