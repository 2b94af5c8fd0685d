"""Models older frameworks such as Caffe, Torch7 and MatConvNet, where no layer ever frees its buffers."""

from __future__ import annotations

from dataclasses import replace
from math import prod

from memest.from_onnx.graph import DTYPE_BITS, Graph, byte_size, is_float
from memest.from_onnx.layers import Layer, Network, lift
from memest.from_onnx.layers.bodies import EARLIER_TRIPS, IF_RESULTS, LOOP_RESULTS, idle_sizes, repeats
from memest.from_onnx.layers.selection import check_patterns, frozen_parameters
from memest.from_onnx.precision import autocast_dtype, model_dtypes
from memest.from_onnx.rows import Tally, layer_rows
from memest.hardware.context import context_bytes
from memest.hardware.gpu import Gpu
from memest.notes import deciding
from memest.optimizers import OPTIMIZERS, Parameter
from memest.options import Options
from memest.timeline.allocator import Allocator, ExactAllocator
from memest.timeline.events import Buffer, Event, Timeline
from memest.timeline.front_end import Simulation

_RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity", EARLIER_TRIPS, IF_RESULTS)


def make_allocator(options: Options, cap: int | None) -> Allocator:
    return ExactAllocator(cap)


def simulate(graph: Graph, options: Options, gpu: Gpu) -> Simulation:
    network, training = lift(graph, replace(options, inplace=False, hold_variables=True)), options.mode != "infer"
    check_patterns(network, "freeze", options.freeze)
    frozen, dtypes = frozen_parameters(network, options.freeze), model_dtypes(options.precision)

    def dtype_of(name: str) -> str:
        stored = network.tensors[name].dtype
        low = autocast_dtype(options.precision) if is_float(stored) and name not in network.roles else None
        return low or dtypes.get(stored, stored)

    def size_of(*names: str) -> int:
        return sum(byte_size(network.tensors[name].shape, dtype_of(name)) for name in names if name in network.tensors)

    def state_of(name: str) -> int:
        parameter = Parameter(network.tensors[name].shape, DTYPE_BITS[dtype_of(name)] // 8)
        return sum(OPTIMIZERS[options.optimizer].state(parameter))

    tallies, placed, state = {}, {"", *(n for n, role in network.roles.items() if role == "host")}, 0
    for index, (layer, runs) in enumerate(zip(network.layers, repeats(network.layers))):
        stored = {name for name in layer.inputs if name in network.roles} - placed
        placed |= stored
        outputs = [name for name in layer.outputs if name in network.tensors]
        tally = tallies[index] = Tally(weights=size_of(*stored))
        tally.dtypes = tuple(dtype_of(name) if name in outputs else None for name in layer.outputs)
        if layer.op == LOOP_RESULTS:  # a carried value is the output of the body's last layer
            outputs = [name for name in layer.outputs[layer.attributes["carried"] :] if name]
        if layer.op not in _RESHAPES and (training or layer.op != "Dropout"):
            tally.activation = runs * size_of(*(name for name in outputs if not network.tensors[name].is_sequence))
        if options.im2col and (columns := _columns(layer, network)):
            tally.saved = byte_size((columns,), dtype_of(outputs[0]))
        if training:
            trained = [name for name in stored - frozen if network.roles[name] == "parameter"]
            state += sum(map(state_of, trained))
            tally.gradient = size_of(*trained) + (tally.activation if outputs and is_float(dtype_of(outputs[0])) else 0)

    if idle := idle_sizes(network.graph, dtypes):
        tallies[0].weights += sum(idle)
    setup = [_event(tally.weights, "weights", index, "setup") for index, tally in tallies.items()]
    if training and options.ema:
        setup.append(_event(sum(tally.weights for tally in tallies.values()), "weights", -1, "setup"))
    step = [_event(size_of(*graph.inputs), "inputs", -1, "forward"), _event(state, "optimizer", -1, "forward")]
    for index, tally in tallies.items():
        step += [
            _event(tally.activation, "activations", index, "forward"),
            _event(tally.saved, "workspace", index, "forward"),
        ]
    step += [_event(tally.gradient, "gradients", index, "backward") for index, tally in reversed(tallies.items())]
    workspace = "each convolution keeps a column buffer" if options.im2col else "cuDNN's workspace is not counted"
    return Simulation(
        Timeline(setup, [step]),
        layer_rows(network, tallies),
        context_bytes(gpu, ("cublas",) if options.im2col else ("cublas", "cudnn")),
        assumptions=[
            *network.assumptions,
            deciding(
                f"Every layer keeps its output, no layer works in place, and {workspace}. The loss, pooling indices "
                "and other private buffers are not counted. These sums were not measured on any framework, "
                "and the CUDA context is PyTorch's.",
                "activations",
                "gradients",
            ),
        ],
        optimizer_state=state,
        guesses=frozenset(network.guesses),
    )


def _event(size: int, kind: str, layer: int, phase: str) -> Event:
    return True, Buffer(size, kind), layer, phase


def _columns(layer: Layer, network: Network) -> int:
    """im2col lays out one patch for each position of the smaller side. A plain 1×1 convolution needs none."""
    if layer.op not in ("Conv", "ConvTranspose"):
        return 0
    x, kernel, y = (network.tensors[name].shape for name in (*layer.inputs[:2], layer.outputs[0]))
    patches, positions = (x, y) if layer.op == "Conv" else (y, x)
    if prod(kernel[2:]) == 1 and x[2:] == y[2:]:
        return 0
    return x[0] * patches[1] * prod(kernel[2:]) * prod(positions[2:])
