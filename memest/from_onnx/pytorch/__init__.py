"""Eager PyTorch on CUDA: the layers run on a device that notes every allocation and free."""

from __future__ import annotations

from memest.from_onnx.caches import LAYERS, PASSES
from memest.from_onnx.graph import Graph
from memest.from_onnx.layers import Network, lift
from memest.from_onnx.layers.guesses.loss import likely_loss
from memest.from_onnx.layers.selection import check_patterns
from memest.from_onnx.precision import autocast_dtype, model_dtypes
from memest.from_onnx.pytorch.caveats import assumptions_of, doubts_of, warnings_of
from memest.from_onnx.pytorch.device import Device
from memest.from_onnx.pytorch.placed_network import PlacedNetwork
from memest.from_onnx.pytorch.step import Passes, infer, optimize, train
from memest.from_onnx.rows import layer_rows
from memest.hardware.context import context_bytes
from memest.hardware.gpu import Gpu
from memest.kernels.cublas import configured_workspaces
from memest.optimizers import OPTIMIZERS
from memest.options import Options
from memest.timeline.events import Timeline
from memest.timeline.front_end import Simulation
from memest.timeline.step import STEPS, nothing_to_train
from memest.timeline.torch_allocator import torch_allocator

make_allocator = torch_allocator


def simulate(graph: Graph, options: Options, gpu: Gpu) -> Simulation:
    network = graph.derived.get(LAYERS, options, lambda: lift(graph, options))
    passes = graph.derived.get(PASSES, options, lambda: _run_passes(network, options, gpu), also=gpu)
    device = passes.device.fork()
    update, state = optimize(device, OPTIMIZERS[options.optimizer], passes.trained) if device.training else ([], 0)
    timeline = Timeline(passes.setup, [passes.before_update + update + passes.after_update] * STEPS)
    return Simulation(
        timeline,
        layer_rows(network, device.tallies),
        context_bytes(gpu, (library for library, _ in device.handles), configured_workspaces()[0]),
        assumptions=[*network.assumptions, *assumptions_of(device)],
        warnings=warnings_of(network, device),
        doubts=[*network.doubts, *doubts_of(network, timeline)],
        loss=passes.loss,
        optimizer_state=state,
        guesses=frozenset(network.guesses),
    )


def _run_passes(network: Network, options: Options, gpu: Gpu) -> Passes:
    training = options.mode != "infer"
    check_patterns(network, "freeze", options.freeze if training else ())
    check_patterns(network, "checkpoint", options.checkpoint if training else ())
    model = PlacedNetwork(network, Device(gpu, options, training), model_dtypes(options.precision))
    if not training:
        return infer(model, autocast_dtype(options.precision))
    if not model.parameters:
        cause = "Every parameter is frozen" if options.freeze else "The model has no parameters"
        raise nothing_to_train(cause)
    return train(model, autocast_dtype(options.precision), options.loss or likely_loss(network))
