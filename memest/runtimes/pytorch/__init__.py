"""Eager PyTorch on CUDA: the layers run on a device that notes every allocation and free."""

from __future__ import annotations

from memest.errors import OptionError
from memest.graph.types import Graph
from memest.hardware.context import context_bytes
from memest.hardware.gpu import Gpu
from memest.layers import lift
from memest.layers.loss import likely_loss
from memest.layers.selection import check_patterns
from memest.options import Options
from memest.runtimes.precision import autocast_dtype, model_dtypes
from memest.runtimes.pytorch.allocator import CachingAllocator
from memest.runtimes.pytorch.caveats import assumptions_of, warnings_of
from memest.runtimes.pytorch.device import Device
from memest.runtimes.pytorch.expandable import ExpandableAllocator
from memest.runtimes.pytorch.model import Model
from memest.runtimes.pytorch.step import infer, train
from memest.runtimes.rows import layer_rows
from memest.runtimes.timeline import Allocator, Simulation, Timeline

# The second step is the first with optimizer state; the third is the first to start from its cache.
_STEPS = 3
# Until then the allocator compared raw addresses, and the driver hands those out in falling order.
_TIES_TO_OLDEST_FROM = (2, 13)


def make_allocator(options: Options, cap: int | None) -> Allocator:
    if options.allocator == "expandable-segments":
        return ExpandableAllocator(cap)
    return CachingAllocator(cap, newest_first=options.torch_version < _TIES_TO_OLDEST_FROM)


def simulate(graph: Graph, options: Options, gpu: Gpu) -> Simulation:
    network = lift(graph, options)
    check_patterns(network, "--freeze", options.freeze)
    check_patterns(network, "--checkpoint", options.checkpoint)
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
