"""Eager PyTorch on CUDA: the layers run on a device that notes every allocation and free."""

from __future__ import annotations

from memest.errors import OptionError
from memest.from_onnx.graph import Graph
from memest.from_onnx.layers import lift
from memest.from_onnx.layers.guesses.loss import likely_loss
from memest.from_onnx.layers.selection import check_patterns
from memest.from_onnx.precision import autocast_dtype, model_dtypes
from memest.from_onnx.pytorch.caveats import assumptions_of, warnings_of
from memest.from_onnx.pytorch.device import Device
from memest.from_onnx.pytorch.model import Model
from memest.from_onnx.pytorch.step import infer, train
from memest.from_onnx.rows import layer_rows
from memest.hardware.context import context_bytes
from memest.hardware.gpu import Gpu
from memest.options import Options
from memest.timeline.events import Timeline
from memest.timeline.front_end import Simulation
from memest.timeline.torch_allocator import torch_allocator

# The second step is the first with optimizer state; the third is the first to start from its cache.
_STEPS = 3

make_allocator = torch_allocator


def simulate(graph: Graph, options: Options, gpu: Gpu) -> Simulation:
    network = lift(graph, options)
    check_patterns(network, "--freeze", options.freeze)
    check_patterns(network, "--checkpoint", options.checkpoint if options.mode != "infer" else ())
    device = Device(gpu, options, training=options.mode != "infer")
    setup = device.events
    model = Model(network, device, model_dtypes(options.precision))
    autocast, loss, state = autocast_dtype(options.precision), None, 0
    if not device.training:
        step = infer(model, autocast)
    elif model.parameters:
        loss = options.loss or likely_loss(network)
        step, state = train(model, autocast, loss)
    else:
        cause = "--freeze takes every parameter" if options.freeze else "The model has no parameters"
        raise OptionError(f"{cause}, so there is nothing to train. Pass --mode infer.")
    device.new_events()  # the weights are never freed
    return Simulation(
        Timeline(setup, [step] * _STEPS),
        layer_rows(network, device.tallies),
        context_bytes(gpu, (library for library, _ in device.handles)),
        assumptions=[*network.assumptions, *assumptions_of(device)],
        warnings=warnings_of(network, device),
        loss=loss,
        optimizer_state=state,
        guesses=frozenset(network.guesses),
    )
