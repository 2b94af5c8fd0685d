"""Runs the steps in torch, in this process, and reads what they take."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import nn

from memest.errors import MeasureError, MemestError
from memest.from_onnx.precision import model_dtypes
from memest.from_torch import real_gpu
from memest.measure import native
from memest.measure.probe import Probe
from memest.measure.request import STEPS, Arguments, Place, Progress, Reading, Request
from memest.measure.runner import Runner, check_operators
from memest.measure.step import MeasuredStep
from memest.measure.values import Values


def measure(request: Request, progress: Progress) -> Reading:
    if request.module is None:
        check_operators(request.network)
    return on_the_gpu(request.cap, lambda probe: run_steps(request, "cuda", probe, progress))


def on_the_gpu(cap: int | None, run: Callable[[Probe], Reading]) -> Reading:
    real_gpu.start_cuda(cap)
    reading = run(Probe(real_gpu.read_and_reset_peaks))
    return replace(reading, process=real_gpu.process_peak(reading.reserved))


def run_steps(request: Request, device: str, probe: Probe, progress: Progress) -> Reading:
    return read_steps(lambda: prepare(request, device, probe), partial(_explain, request), device, probe, progress)


def read_steps(
    make_step: Callable[[], Callable[[], None]],
    explain: Callable[[Place], tuple[str | None, str]],
    device: str,
    probe: Probe,
    progress: Progress,
) -> Reading:
    """Running out of memory is a result. For any other failure, `explain` gives the layer's name and the cure."""
    failed_at, requested = None, None
    try:
        progress("Building the model")
        step = make_step()
        for number in range(1, STEPS + 1):
            progress(f"Step {number} of {STEPS}")
            probe.enter(None, "forward")
            probe.by_place.clear()
            step()
        torch.get_device_module(device).synchronize()
    except Exception as error:
        if real_gpu.is_out_of_memory(error):
            failed_at, requested = probe.place, real_gpu.refused_bytes(error)
        elif isinstance(error, MemestError):
            raise
        else:
            name, cure = explain(probe.place)
            where = f"{probe.place.phase} at {name}" if name else probe.place.phase
            cause = f"{type(error).__name__}: {real_gpu.first_line(error)}"
            raise MeasureError(f"The pass failed in {where} with {cause}. {cure}") from error
    probe.enter(*probe.place)
    versions = real_gpu.VERSIONS
    return Reading(probe.allocated, probe.reserved, None, probe.fullest, versions, probe.by_place, failed_at, requested)


def prepare(request: Request, device: str, probe: Probe) -> MeasuredStep:
    """Puts the model and one batch on the device."""
    network, options, place = request.network, request.options, torch.device(device)
    torch.manual_seed(0)
    model: nn.Module
    if request.module is None:
        model = Runner(network, options, place, probe)
    else:
        model = native.set_up(native.build(request.module), options, place, probe)
    values = Values(network, model_dtypes(options.precision))
    inputs = {name: values.input(name, place) for name in network.graph.inputs}
    if options.memory_format == "channels-last":
        model.to(memory_format=torch.channels_last)
        images = [name for name, x in inputs.items() if x.dim() == 4 and x.is_floating_point()]
        inputs |= {name: inputs[name].contiguous(memory_format=torch.channels_last) for name in images}
    in_order = Arguments(tuple(inputs.values()), {})
    arguments = in_order if request.module is None else native.bind(model, inputs)
    return MeasuredStep(model, arguments, options, request.loss, device, probe)


def _explain(request: Request, place: Place) -> tuple[str | None, str]:
    name = request.network.layers[place.layer].name if isinstance(place.layer, int) else place.layer
    cure = (
        "Measure your own module with --module package.module:factory."
        if request.module is None
        else "Check that the module takes the graph's inputs, by name or in their order."
    )
    return name, cure
