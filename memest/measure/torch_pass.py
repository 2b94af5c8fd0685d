"""Runs the steps in torch, in this process, and reads what they take."""

from __future__ import annotations

import re
from dataclasses import replace

import torch
from torch import nn

from memest.errors import MeasureError, MemestError
from memest.from_onnx.precision import model_dtypes
from memest.measure import native
from memest.measure.onnxruntime_pass import process_bytes
from memest.measure.probe import Probe, read_cuda
from memest.measure.request import STEPS, Arguments, Progress, Reading, Request
from memest.measure.runner import Runner, check_operators
from memest.measure.step import Step
from memest.measure.values import Values
from memest.units import parse_size

# The libraries allocate outside torch, and have their own words for a full device.
_FULL = re.compile(r"out of memory|ALLOC(ATION)?_FAILED")
_REQUEST = re.compile(r"Tried to allocate ([\d.]+ \w+)")


def measure(request: Request, progress: Progress) -> Reading:
    if request.module is None:
        check_operators(request.network)
    _start_cuda(request.cap)
    reading = run_steps(request, "cuda", Probe(read_cuda), progress)
    held = process_bytes()
    # NVML knows only the present, and the allocator may have given some of its peak back.
    return replace(reading, process=held and held - torch.cuda.memory_reserved() + reading.reserved)


def _start_cuda(cap: int | None) -> None:
    if torch.version.cuda is None:
        raise MeasureError(
            f"The installed torch {torch.__version__} has no CUDA. Install a build with it: "
            "https://pytorch.org/get-started/locally/"
        )
    try:
        total = torch.cuda.mem_get_info()[1]
    except RuntimeError as error:
        raise MeasureError(
            f"torch {torch.__version__} can't start CUDA {torch.version.cuda}: {_first_line(error)}. "
            "Check with nvidia-smi that the card has memory free and that the driver supports this CUDA."
        ) from error
    if cap is not None:
        torch.cuda.set_per_process_memory_fraction(min(max(cap, 0) / total, 1.0))


def run_steps(request: Request, device: str, probe: Probe, progress: Progress) -> Reading:
    failed_at, requested = None, None
    try:
        progress("Building the model")
        step = prepare(request, device, probe)
        for number in range(1, STEPS + 1):
            progress(f"Step {number} of {STEPS}")
            probe.enter(None, "forward")
            probe.by_place.clear()
            step()
        torch.get_device_module(device).synchronize()
    except MemestError:
        raise
    except Exception as error:
        if not _FULL.search(str(error)):
            raise _failure(request, probe, error) from error
        asked = _REQUEST.search(str(error))
        failed_at, requested = probe.place, parse_size(asked[1], "the request") if asked else None
    probe.enter(*probe.place)
    versions = f"torch {torch.__version__}"
    return Reading(probe.allocated, probe.reserved, None, probe.fullest, versions, probe.by_place, failed_at, requested)


def prepare(request: Request, device: str, probe: Probe) -> Step:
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
    in_order = Arguments(tuple(inputs.values()), {})
    arguments = in_order if request.module is None else native.bind(model, inputs, request.arguments)
    return Step(model, arguments, options, request.loss, device, probe)


def _failure(request: Request, probe: Probe, error: Exception) -> MeasureError:
    layer, phase = probe.place
    name = request.network.layers[layer].name if isinstance(layer, int) else layer
    cure = (
        "Measure your own module with --module package.module:factory."
        if request.module is None
        else "Check that the module takes the graph's inputs, by name or in their order."
    )
    where = f"{phase} at {name}" if name else phase
    return MeasureError(f"The pass failed in {where} with {type(error).__name__}: {_first_line(error)}. {cure}")


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".")
