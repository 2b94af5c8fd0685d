"""The front end for an ONNX file."""

from __future__ import annotations

from dataclasses import replace
from importlib import import_module
from typing import Protocol, cast

from memest.from_onnx.caches import CACHED_GRAPH, LARGE_GRAPH, SHAPES, Recent
from memest.from_onnx.checkpoints import settle_checkpoints
from memest.from_onnx.graph import Graph, byte_size
from memest.from_onnx.layers.bodies import inline_bodies
from memest.from_onnx.layers.roles import has_parameters
from memest.from_onnx.model import Model
from memest.from_onnx.precision import model_dtypes, precision_of
from memest.hardware.gpu import Gpu
from memest.hardware.select import DEFAULT_CARD, select_gpu
from memest.notes import TENSORS, Note, Setting, deciding
from memest.options import SETTINGS, Options, honoured_by, refuse
from memest.result import TensorInfo
from memest.timeline.allocator import Allocator
from memest.timeline.front_end import Capabilities, Cost, Settled, Simulation, Workload
from memest.timeline.step import assumed_loss

_RUNTIME_MODULES = {"torch": "pytorch", "onnxruntime": "onnxruntime", "keep-all": "keep_all"}
_NEEDS_CODE = "an ONNX file, because it needs the model's code. Give hf:ORG/NAME, package.module:factory or a script"


class Runtime(Protocol):
    def simulate(self, graph: Graph, options: Options, gpu: Gpu) -> Simulation: ...

    def make_allocator(self, options: Options, cap: int | None) -> Allocator: ...


class OnnxFrontEnd:
    kind = "onnx"

    def __init__(self, model: Model) -> None:
        self.model, self.name = model, model.name
        cost = Cost.HIGH if model.node_count > LARGE_GRAPH else Cost.LOW
        self.capabilities = Capabilities(honours=honoured_by("onnx"), cost=cost)
        self._recent = Recent(is_sparing=model.node_count > CACHED_GRAPH)

    def graph(self, options: Options) -> Graph:
        return self._recent.get(SHAPES, options, lambda: self.model.graph(options))

    def settle(self, options: Options) -> Settled:
        refuse(options, SETTINGS.keys() - self.capabilities.honours, _NEEDS_CODE)
        if options.runtime == "torch" and _leaves_the_runtime_open(options) and self.model.needs_onnxruntime:
            reason = deciding(
                Note(
                    "The estimate is for ONNX Runtime, because PyTorch can't run the file's {}.",
                    self.model.needs_onnxruntime,
                ),
                *TENSORS,
            )
            return Settled(replace(options, runtime="onnxruntime", mode="infer"), assumptions=(reason,))
        graph = self.graph(options)
        mode = "infer" if options.runtime == "onnxruntime" else options.mode or "train"
        if mode == "train" and (graph.untrainable or not has_parameters(inline_bodies(graph))):
            why = f"this graph can't be trained: {graph.untrainable or 'it has no parameters'}."
            inference = replace(options, mode="infer")
            if options.mode:
                ignored = Note(
                    "{} has no effect, because {} The estimate is for inference.", Setting("mode", "train"), why
                )
                return Settled(inference, warnings=(ignored,))
            return Settled(
                inference, assumptions=(deciding(f"The estimate is for inference, because {why}", *TENSORS),)
            )
        options = replace(options, mode=mode)
        if mode == "train" and options.checkpoint:
            gpu = select_gpu(DEFAULT_CARD)  # the card changes no activation that a checkpoint drops
            return settle_checkpoints(options, lambda other: _runtime(other).simulate(graph, other, gpu))
        return Settled(options)

    def workload(self, options: Options, gpu: Gpu) -> Workload:
        graph, dtypes = self.graph(options), model_dtypes(options.precision)

        def described(names: tuple[str, ...]) -> tuple[TensorInfo, ...]:
            tensors = (graph.tensors[name] for name in names)
            return tuple(TensorInfo(t.name, t.shape, dtypes.get(t.dtype, t.dtype)) for t in tensors)

        def size_of(names: tuple[str, ...]) -> int:
            return sum(byte_size(tensor.shape, tensor.dtype) for tensor in described(names))

        return Workload(
            batch=graph.batch,
            inputs=described(graph.inputs),
            outputs=described(graph.outputs),
            mode=options.mode or "",
            precision=options.precision or precision_of(graph),
            optimizer=options.optimizer if options.mode == "train" else "none",
            input_bytes=size_of(graph.inputs),
            kv_cache=size_of(graph.kv_cache),
            runs_only_at_batch=graph.fixed_batch if options.runtime == "onnxruntime" else None,
        )

    def simulate(self, options: Options, gpu: Gpu) -> Simulation:
        graph = self.graph(options)
        simulation = _runtime(options).simulate(graph, options, gpu)
        simulation.assumptions[:0] = graph.assumptions
        if simulation.loss and not options.loss:
            simulation.assumptions.insert(0, assumed_loss(simulation.loss))
        simulation.warnings[:0] = graph.warnings
        simulation.doubts[:0] = graph.doubts
        return simulation

    def make_allocator(self, options: Options, cap: int | None) -> Allocator:
        return _runtime(options).make_allocator(options, cap)

    def size(self, options: Options) -> int:
        return self.model.size(options)

    def with_size(self, options: Options, size: int) -> Options:
        return self.model.with_size(options, size)

    def close(self) -> None:
        """No process runs for a file."""


def _leaves_the_runtime_open(options: Options) -> bool:
    """Whether the user named neither a runtime nor anything that ONNX Runtime would refuse or ignore."""
    named = (option for name, option in SETTINGS.items() if name in options.given)
    is_for_torch = any("onnxruntime" in each.ignored_in or each.runtimes for each in named)
    return not is_for_torch and options.given.isdisjoint(("runtime", "precision")) and options.mode != "train"


def _runtime(options: Options) -> Runtime:
    return cast(Runtime, import_module(f"memest.from_onnx.{_RUNTIME_MODULES[options.runtime]}"))
