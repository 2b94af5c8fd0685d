"""The front end for an nn.Module, or for a function that builds one."""

from __future__ import annotations

import warnings
from collections import Counter
from dataclasses import replace
from math import prod
from typing import Any, NamedTuple

import torch
from torch import nn

from memest.errors import MemestError, ModelError, OptionError
from memest.from_torch.blame import memests_fault
from memest.from_torch.gpu.compiler.failures import failure_in_compiled_code
from memest.from_torch.gpu.private import tree_leaves
from memest.from_torch.gpu.record.recorder import Recorder
from memest.from_torch.gpu.record.recording import Recording
from memest.from_torch.gpu.tensors import dtype_name
from memest.from_torch.gpu.values.data_dependent import STAND_INS
from memest.from_torch.module.example import Example, Slot
from memest.from_torch.module.failures import RunError, describe
from memest.from_torch.module.losses import OWN
from memest.from_torch.module.program import ModuleProgram
from memest.from_torch.module.recipe_options import settle_recipes
from memest.from_torch.module.source import ModelSource
from memest.from_torch.module.step import DTYPES, Program
from memest.from_torch.session import tracing
from memest.hardware.gpu import Gpu
from memest.notes import MODEL_STATE, TENSORS, Note, Setting, Text, as_string, deciding, joined
from memest.options import FOR_FILES, Inputs, Options, Settings, honoured_by, refuse
from memest.options.sharding import uses_zero
from memest.result import TensorInfo
from memest.timeline.allocator import Allocator
from memest.timeline.front_end import Capabilities, Cost, Settled, Simulation, Workload
from memest.timeline.step import assumed_loss
from memest.timeline.torch_allocator import torch_allocator

_RECIPES = ("lora", "quantize", "parallel", "offload", "liger", "generate")
_CACHED_TRACES = 8
_MAX_GUESSES = 50_000  # far more than the layers times the experts of any model
_INPUT_ERRORS = (RuntimeError, ValueError, TypeError, AssertionError, IndexError, ArithmeticError)
_LENGTHS_ON_GPU = "should be a 1D CPU int64 tensor"


class Trace(NamedTuple):
    recording: Recording
    outputs: tuple[TensorInfo, ...]
    loss: str | None
    is_compiled: bool


def open_module(model: Any, inputs: Inputs, settings: Settings) -> tuple[ModuleFrontEnd, Options]:
    options = Options.of(None, **settings)
    source = ModelSource.of(model, options)
    example = Example.of(source.module, inputs)
    shapes: dict[str | int, tuple[int, ...]] = {slot.name: slot.shape for slot in example.slots}
    return ModuleFrontEnd(source.name, source, example), replace(options, inputs=shapes)


class ModuleFrontEnd:
    kind = "module"

    def __init__(self, name: str, source: ModelSource, example: Example) -> None:
        self.name, self.source, self.example = name, source, example
        honours = honoured_by(self.kind) - (set() if example.has_batch else {"batch"})
        self.capabilities = Capabilities(honours=honours, cost=Cost.MEDIUM, is_traced=True)
        self._traces: dict[tuple[object, ...], Trace] = {}

    def settle(self, options: Options) -> Settled:
        refuse(options, ("steps",), "a module, which always runs three steps. It is for scripts")
        if "liger" not in self.capabilities.honours:
            refuse(options, ("liger",), "a module. Give the model's name or its config, or a script that applies Liger")
        if options.batch and not self.example.has_batch:
            raise OptionError(Note("{} doesn't apply: the model's first input has no axes.", Setting("batch")))
        assumed: tuple[Text, ...] = ()
        warned: tuple[Text, ...] = ()
        if ignored := sorted(options.given & FOR_FILES):
            names = joined(", ", map(Setting, ignored))
            warned = (Note("A module is traced, so what only an export needs is ignored: {}.", names),)
        mode = options.mode or ("infer" if options.generate else "train")
        if mode == "train" and not options.lora and not any(p.requires_grad for p in self.source.module.parameters()):
            mode, said = (
                "infer",
                (deciding("The estimate is for inference: the model has no parameters that are trained.", *TENSORS),),
            )
            assumed, warned = (assumed, warned + said) if options.mode else (said, warned)
        own = self._own_precision()
        if str(options.precision).startswith("amp") and own != "fp32" and not (options.quantize or uses_zero(options)):
            precision = Setting("precision", options.precision)
            assumed += (
                deciding(
                    Note("{} keeps the weights in fp32, so the {} ones double in size.", precision, own), *MODEL_STATE
                ),
            )
        settled = Settled(replace(options, mode=mode), assumed, warned)
        if not _uses_recipes(options):
            return settled
        more = settle_recipes(settled.options)
        return Settled(more.options, assumed + more.assumptions, warned + more.warnings)

    def program(self, options: Options) -> Program:
        if not _uses_recipes(options):
            return ModuleProgram(self.source, self.example, options)
        from memest.from_torch.module.recipes import RecipeProgram

        return RecipeProgram(self.source, self.example, options)

    def workload(self, options: Options, gpu: Gpu) -> Workload:
        trace, dtype = self.trace(options, gpu), self.program(options).dtype
        slots = [leaf for leaf in tree_leaves(self.example.at_batch(options)) if isinstance(leaf, Slot)]
        dtypes = [dtype if dtype and slot.dtype.is_floating_point else slot.dtype for slot in slots]
        shapes = [self.example.shape_of(slot, options) for slot in slots]
        inputs = {
            slot.name: TensorInfo(slot.name, shape, dtype_name(kind))
            for slot, shape, kind in zip(slots, shapes, dtypes)
        }
        return Workload(
            batch=self.example.batch(options),
            inputs=tuple(inputs.values()),
            outputs=trace.outputs,
            mode=options.mode or "",
            precision=options.precision or self._own_precision(),
            optimizer=options.optimizer if options.mode == "train" else "none",
            input_bytes=sum(prod(shape) * each.itemsize for shape, each in zip(shapes, dtypes)),
            kv_cache=trace.recording.kv_cache,
        )

    def simulate(self, options: Options, gpu: Gpu) -> Simulation:
        trace = self.trace(options, gpu)
        simulation = trace.recording.simulation(gpu)
        simulation.loss, simulation.is_compiled = trace.loss, trace.is_compiled
        if trace.loss == OWN and options.loss:
            simulation.warnings.append(
                Note("{} is ignored: the model returns its own loss.", Setting("loss", options.loss))
            )
        elif trace.loss and trace.loss != OWN and not options.loss:
            simulation.assumptions.insert(0, assumed_loss(trace.loss))
        return simulation

    def make_allocator(self, options: Options, cap: int | None) -> Allocator:
        return torch_allocator(options, cap)

    def size(self, options: Options) -> int:
        return self.example.size(options)

    def with_size(self, options: Options, size: int) -> Options:
        return self.example.with_size(options, size)

    def close(self) -> None:
        self._traces.clear()

    def trace(self, options: Options, gpu: Gpu) -> Trace:
        """Cards that choose the same kernels share a trace, unless the code asks about its card."""
        options = replace(options, mode=options.mode or ("infer" if options.generate else "train"))
        job = repr(replace(as_traced(options), batch=self.example.batch(options)))
        shared, own = (
            (job, gpu.capability, gpu.multiprocessors),
            (job, gpu, options.gpu, options.memory, options.context),
        )
        if not (trace := self._traces.get(shared) or self._traces.get(own)):
            trace = self._run(options, gpu)
            self._traces[own if trace.recording.asked_about_card else shared] = trace
            if len(self._traces) > _CACHED_TRACES:
                del self._traces[next(iter(self._traces))]
        return trace

    def _run(self, options: Options, gpu: Gpu) -> Trace:
        program, recorder = self.program(options), None
        try:
            with (
                warnings.catch_warnings(action="ignore"),
                tracing(gpu, options) as recorder,
                torch.inference_mode(False),  # the caller may have gradients turned off
            ):
                recorder.max_guesses = None if options.generate else _MAX_GUESSES
                _record_steps(program, recorder)
                recording = recorder.finish()
        except MemestError:
            raise
        except Exception as error:
            if _LENGTHS_ON_GPU in str(error) and not self.example.keeps_lengths_on_cpu:
                self.example = replace(self.example, keeps_lengths_on_cpu=True)
                return self._run(options, gpu)
            if recorder and (doubt := failure_in_compiled_code(error, recorder)):
                eager = self._run(replace(options, skips_compiling=True), gpu)
                return eager._replace(recording=replace(eager.recording, doubts=[*eager.recording.doubts, doubt]))
            if fault := memests_fault(error, recorder.lines_that_guessed(STAND_INS) if recorder else ()):
                raise ModelError(f"{fault} {describe(error)}") from error
            if not isinstance(error, _INPUT_ERRORS):
                raise ModelError(f"{self.name} fails. {describe(error)}") from error
            shapes = (f"{slot.name} {list(self.example.shape_of(slot, options))}" for slot in self.example.slots[:4])
            otherwise = Note(", or pass {}", Setting("mode", "infer")) if options.mode == "train" else ""
            facts = self.name, ", ".join(shapes), describe(error), otherwise
            raise RunError(Note("{} fails on {}. {} Check the example inputs{}.", *facts)) from error
        recording.assumptions[:0] = map(as_string, program.notes)
        return Trace(recording, program.outputs, program.loss_name, recorder.has_compiled_code)

    def _own_precision(self) -> str:
        """The name of the dtype that holds most of the parameters."""
        counts: Counter[torch.dtype] = Counter()
        for parameter in self.source.module.parameters():
            if parameter.is_floating_point() and not nn.parameter.is_lazy(parameter):
                counts[parameter.dtype] += parameter.numel()
        dtype = max(counts, key=counts.__getitem__, default=torch.float32)
        return next((name for name, same in DTYPES.items() if same == dtype), dtype_name(dtype))


def _record_steps(program: Program, recorder: Recorder) -> None:
    kind = "generation" if program.options.generate else "training" if program.is_training else "inference"
    with program.running():
        step = program.prepare()
        for number in range(program.steps):
            if recorder.is_steady():
                recorder.repeats = program.steps - number
                return
            recorder.begin_step("first step" if kind == "training" and not number else kind)
            recorder.phase = "forward"
            step()


def as_traced(options: Options) -> Options:
    """Without the settings that matter only when the trace is replayed."""
    return replace(options, gpu=None, memory=None, context=None, margin=None, allocator="default", given=frozenset())


def _uses_recipes(options: Options) -> bool:
    return options.devices > 1 or options.optimizer == "adamw-8bit" or any(getattr(options, name) for name in _RECIPES)
