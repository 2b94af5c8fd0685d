"""Runs a program's steps on the GPU, in this process, and reads what they take."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import torch

from memest.errors import MeasureError, MemestError
from memest.from_torch import real_gpu
from memest.from_torch.gpu.compiler.frames import hide_from_dynamo
from memest.from_torch.gpu.module_calls import observe_module_calls
from memest.from_torch.module.step import Program
from memest.measure.file_programs import GraphProgram, OriginalProgram
from memest.measure.native import ProbeListener
from memest.measure.probe import Probe
from memest.measure.request import Place, Progress, Reading, Request
from memest.measure.runner import check_operators
from memest.measure.values import USE_OWN_MODULE
from memest.notes import Note, Text
from memest.patching.patches import Patches, TracePatches
from memest.timeline.step import STEPS


def measure(request: Request, progress: Progress) -> Reading:
    """The real pass of an ONNX file."""
    if request.module is None:
        check_operators(request.network)
    return on_the_gpu(request.cap, lambda probe: run_steps(request, "cuda", probe, progress))


def on_the_gpu(cap: int | None, run: Callable[[Probe], Reading]) -> Reading:
    real_gpu.start_cuda(cap)
    reading = run(Probe(real_gpu.read_and_reset_peaks))
    return replace(reading, process=real_gpu.process_peak(reading.reserved))


def run_steps(request: Request, device: str, probe: Probe, progress: Progress) -> Reading:
    torch.manual_seed(0)
    return read_steps(program_of(request, device, probe), partial(_explain, request), probe, progress)


def program_of(request: Request, device: str, probe: Probe) -> Program:
    return GraphProgram(request, device, probe) if request.module is None else OriginalProgram(request, device)


@contextmanager
def prepared(program: Program, probe: Probe) -> Iterator[Callable[[], None]]:
    """Gives the function that runs one step, which the probe follows."""
    program.listener = listener = ProbeListener(probe)
    with program.running(), Patches() as lasting, TracePatches() as patches:
        hide_from_dynamo(lasting)
        observe_module_calls(patches, listener.around_module)
        yield program.prepare()


def read_steps(
    program: Program,
    explain: Callable[[Place], tuple[str | None, Text]],
    probe: Probe,
    progress: Progress,
    steps: int = STEPS,
) -> Reading:
    """Running out of memory is a result. For any other failure, `explain` gives the layer's name and the cure."""
    failed_at, requested = None, None
    try:
        progress("Building the model")
        with prepared(program, probe) as step:
            for number in range(1, steps + 1):
                progress(f"Step {number} of {steps}")
                probe.enter(None, "forward")
                probe.by_place.clear()
                step()
            torch.get_device_module(program.device).synchronize()
    except Exception as error:
        if real_gpu.is_out_of_memory(error):
            failed_at, requested = probe.place, real_gpu.refused_bytes(error)
        elif isinstance(error, MemestError):
            raise
        else:
            name, cure = explain(probe.place)
            where = f"{probe.place.phase} at {name}" if name else probe.place.phase
            cause = f"{type(error).__name__}: {real_gpu.first_line(error)}"
            raise MeasureError(Note("The pass failed in {} with {}. {}", where, cause, cure)) from error
    probe.enter(*probe.place)
    return Reading(
        probe.allocated, probe.reserved, None, probe.fullest, real_gpu.VERSIONS, probe.by_place, failed_at, requested
    )


def _explain(request: Request, place: Place) -> tuple[str | None, Text]:
    name = request.network.layers[place.layer].name if isinstance(place.layer, int) else place.layer
    if request.module is None:
        return name, Note("{}.", USE_OWN_MODULE)
    return name, "Check that the module takes the graph's inputs, by name or in their order."
