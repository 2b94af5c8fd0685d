"""The front end for a diffusion pipeline that is given by its name or its folder."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from dataclasses import replace
from math import prod
from typing import NamedTuple

import torch

from memest.errors import MemestError, ModelError, ShapeError
from memest.from_torch.blame import memests_fault
from memest.from_torch.gpu.record.recorder import Recorder
from memest.from_torch.gpu.record.recording import Recording
from memest.from_torch.gpu.values.data_dependent import STAND_INS
from memest.from_torch.libraries.requirements import require
from memest.from_torch.module.failures import RunError, describe
from memest.from_torch.module.front_end import as_traced
from memest.from_torch.module.step import DTYPES
from memest.from_torch.pipeline.arguments import LONG_PROMPT_WORDS, SOURCE, Call, Size
from memest.from_torch.pipeline.blueprint import USE_A_SCRIPT, Blueprint, read_blueprint
from memest.from_torch.pipeline.generation import Generation
from memest.from_torch.pipeline.index import Index
from memest.from_torch.pipeline.program import PipelineProgram
from memest.from_torch.pipeline.settling import doubts_about_weights, refuse_what_does_not_apply, settle_pipeline
from memest.from_torch.pipeline.stages import RowsByStage
from memest.from_torch.pipeline.training import Training
from memest.from_torch.pipeline.weights import added_by_loader
from memest.from_torch.session import tracing
from memest.hardware.gpu import Gpu
from memest.hardware.select import choose_gpu
from memest.notes import BATCH, Note, Setting, Text, as_string, deciding
from memest.options import Options, honoured_by
from memest.result import TensorInfo
from memest.timeline.allocator import Allocator
from memest.timeline.front_end import Capabilities, Cost, Settled, Simulation, Workload
from memest.timeline.torch_allocator import torch_allocator
from memest.units import MIB, format_size

LONGEST_SIDE, MOST_FRAMES, LARGEST_BATCH = 8192, 4096, 1024  # the work of a trace grows with tiles, frames and images
_ROUNDING = 64  # pipelines round a side to a multiple of at most this
_GRIDS = (32, 16, 8, 1)
_CACHED_TRACES = 8


class Trace(NamedTuple):
    recording: Recording
    made: Size
    has_worse_case: bool


def open_pipeline(index: Index, options: Options) -> tuple[PipelineFrontEnd, Options]:
    refuse_what_does_not_apply(options)  # before the libraries are imported, which takes seconds
    front_end = PipelineFrontEnd(read_blueprint(index))
    given = options.given | {"inputs"} if options.inputs else options.given
    return front_end, replace(options, inputs=front_end.call.named_inputs(options.inputs), given=given)


class PipelineFrontEnd:
    kind = "pipeline"

    def __init__(self, blueprint: Blueprint) -> None:
        self.name, self.call, self._blueprint = blueprint.name, Call(blueprint), blueprint
        self.capabilities = Capabilities(
            honours=honoured_by(self.kind),
            cost=Cost.HIGH,
            is_traced=True,
            derives_inputs=True,
            suits_adapters=True,
            is_pipeline=True,
        )
        self._most_images = LARGEST_BATCH if self.call.needs_image else 0  # to start from; a failed call corrects it
        self._traces: dict[tuple[object, ...], Trace] = {}

    def settle(self, options: Options) -> Settled:
        settled = settle_pipeline(self._blueprint, options)
        options, size = settled.options, self.call.size(options)
        if options.mode == "train" and (size.height is None or (self.call.makes_video and size.frames is None)):
            generating = settle_pipeline(self._blueprint, Options(inputs=options.inputs, gpu=options.gpu)).options
            options = self._at(options, self._made(replace(generating, batch=1))._replace(batch=size.batch))
        if size.height is None:
            own = deciding(Note("The size is the pipeline's own. {} sets another.", Setting("inputs")), *BATCH)
            return Settled(options, (own, *settled.assumptions), settled.warnings)
        return settled._replace(options=options)

    def program(self, options: Options) -> PipelineProgram:
        kind = Training if options.mode == "train" else Generation
        most = self._most_images or LARGEST_BATCH * (SOURCE in options.inputs)
        return kind(self._blueprint, options, min(most, self.call.size(options).batch))

    def workload(self, options: Options, gpu: Gpu) -> Workload:
        options = options if options.mode else self.settle(options).options
        made, trains = self._trace(options, gpu).made, options.mode == "train"
        inputs = [TensorInfo(self.call.output_name, made.shape, "float32" if trains else "")]
        if self.program(options).images:
            inputs.append(TensorInfo(SOURCE, Size(1, None, *self.call.source_sides(options)).shape, ""))
        return Workload(
            batch=made.batch,
            inputs=tuple(inputs),
            outputs=(),
            mode=str(options.mode),
            precision=str(options.precision),
            optimizer=options.optimizer if trains else "none",
            input_bytes=torch.float32.itemsize * prod(made.shape) if trains else 0,
        )

    def simulate(self, options: Options, gpu: Gpu) -> Simulation:
        trace = self._trace(options, gpu)
        simulation = trace.recording.simulation(gpu)
        if options.mode == "train":
            simulation.loss = "mse"
        else:
            simulation.rows_by_step = RowsByStage(simulation.rows_by_step, trace.recording.rows)
        simulation.has_worse_case = trace.has_worse_case
        simulation.doubts += doubts_about_weights(self._blueprint, options)
        simulation.remarks += self._remarks(options, trace.made)
        return simulation

    def make_allocator(self, options: Options, cap: int | None) -> Allocator:
        return torch_allocator(options, cap)

    def size(self, options: Options) -> int:
        if self.call.snaps_to_own_sizes and options.mode != "train":
            raise ShapeError(f"{self.name} denoises at the size that it was trained on, whatever size it is asked for.")
        return max(self._made(options).shape[-2:])

    def with_size(self, options: Options, size: int) -> Options:
        """The shorter side keeps its ratio to the longer one, as far as its own grid allows."""
        made = self._made(options)
        longest = max(sides := made.shape[-2:])
        grids = [1 if side == longest else next(step for step in _GRIDS if side % step == 0) for side in sides]
        height, width = (max(round(side * size / longest / step), 1) * step for side, step in zip(sides, grids))
        return self._at(options, made._replace(height=height, width=width))

    def close(self) -> None:
        self._traces.clear()

    def _at(self, options: Options, size: Size) -> Options:
        return replace(options, inputs={**options.inputs, self.call.output_name: size.shape})

    def _made(self, options: Options) -> Size:
        """The size that was asked for, with what it leaves open as the pipeline fills it in."""
        size = self.call.size(options)
        if size.height and (size.frames or not self.call.makes_video):
            return size
        return self._trace(options if options.mode else self.settle(options).options, choose_gpu(options.gpu).gpu).made

    def _trace(self, options: Options, gpu: Gpu) -> Trace:
        size = self.call.size(options)
        key = repr(replace(as_traced(options), batch=size.batch)), gpu.capability, gpu.multiprocessors
        if not (trace := self._traces.get(key) or self._traces.get((*key, gpu))):
            self._check_limits(size)
            trace = self._run(options, gpu)
            self._check_made(size, trace.made)
            self._traces[(*key, gpu) if trace.recording.asked_about_card else key] = trace
            if len(self._traces) > _CACHED_TRACES:
                del self._traces[next(iter(self._traces))]
        return trace

    def _run(self, options: Options, gpu: Gpu) -> Trace:
        program, recorder = self.program(options), None
        if options.offload and self._traces:
            gc.collect()  # the hooks of an earlier trace hold its models in cycles, with their copies on the host
        for model in self._blueprint.models:  # outside the trace, where their buffers get true values
            if dtype := program.dtypes().get(model.name):
                model.skeleton(dtype)
        try:
            with tracing(gpu, options) as recorder, torch.inference_mode(False):
                _record(program, recorder)
                recording = recorder.finish()
        except MemestError:
            raise
        except Exception as error:
            if isinstance(error, NameError) and error.name == "ftfy":  # some pipelines use it without a check
                require("ftfy", self.name)
            if self.call.takes_image and not program.images and not self._traces:
                return self._run_with(LARGEST_BATCH, options, gpu)  # the signature calls it optional, and it is not
            if program.images > 1:
                return self._run_with(1, options, gpu)  # some take no list
            if fault := memests_fault(error, recorder.lines_that_guessed(STAND_INS) if recorder else ()):
                raise ModelError(f"{fault} {describe(error)}") from error
            size = self.call.size(options)
            at, cure = (f" at {_text(size)}", "Check the size.") if size.height else ("", USE_A_SCRIPT)
            raise RunError(f"{self.name} fails{at}. {describe(error)} {cure}") from error
        worse = list(self._worse_case(program)) if isinstance(program, Generation) else []
        recording.assumptions[:0] = map(as_string, (*program.notes, *worse))
        return Trace(recording, program.made, bool(worse))

    def _run_with(self, images: int, options: Options, gpu: Gpu) -> Trace:
        before, self._most_images = self._most_images, images
        try:
            return self._run(options, gpu)
        except MemestError:
            self._most_images = before
            raise

    def _worse_case(self, program: Generation) -> Iterator[str]:
        if program.is_worst_case:
            return
        dtype = DTYPES[str(program.options.precision)]
        added = {each.name: size for each in self._blueprint.models if (size := added_by_loader(each, dtype)) >= MIB}
        if more := sum(added.values()):
            yield deciding(
                f"The peak is for weights that are all in {program.options.precision}. from_pretrained keeps parts of "
                f"{' and '.join(added)} in fp32, which adds {format_size(more)}. The need allows for it.",
                size=more,
            )
        if program.prompt_length_matters:
            yield deciding(
                f"The peak is for a short prompt. The need allows for one of {LONG_PROMPT_WORDS} words.", "activations"
            )

    def _check_limits(self, size: Size) -> None:
        limits = (
            (max(size.height or 0, size.width or 0), LONGEST_SIDE, "pixels a side"),
            (size.frames or 0, MOST_FRAMES, "frames"),
            (size.batch, LARGEST_BATCH, self.call.output_name),
        )
        for asked, most, unit in limits:
            if asked > most:
                raise ShapeError(f"memest runs a pipeline on at most {most:,} {unit}, and this job has {asked:,}.")

    def _check_made(self, asked: Size, made: Size) -> None:
        """A figure for another size than the one that was asked for would pass for the answer."""
        sides = zip(asked.shape[-2:], made.shape[-2:]) if asked.height else ()
        if made.batch != asked.batch or any(abs(wanted - side) >= _ROUNDING for wanted, side in sides):
            wanted = _text(asked) if asked.height else f"a batch of {asked.batch}"
            template = "{} makes {} when it is asked for {}. Give {}, or a script that calls it as you will."
            raise ShapeError(Note(template, self.name, _text(made), wanted, Setting("inputs", _text(made))))

    def _remarks(self, options: Options, made: Size) -> Iterator[Text]:
        asked = self.call.size(options)
        if any(wanted not in (None, found) for wanted, found in zip(asked, made)):
            yield f"The pipeline rounds the size to {_text(made)}."
        if self.call.snaps_to_own_sizes and asked.height and options.mode != "train":
            yield "The pipeline denoises at the nearest size that the model was trained on, and resizes the result."
        if self.call.takes_image and not self.program(options).images:
            image = Setting("inputs", f"{SOURCE}:{_text(made._replace(batch=1, frames=None))}")
            yield Note("This is for a prompt alone. An image to start from takes more; add one with {}.", image)


def _record(program: PipelineProgram, recorder: Recorder) -> None:
    with program.running():
        step = program.prepare()
        for number in range(program.steps):
            if program.is_training and recorder.is_steady():
                recorder.repeats = program.steps - number
                return
            if program.is_training:  # in generation, each stage is a step
                recorder.begin_step("training" if number else "first step")
            recorder.phase = "forward"
            step()


def _text(size: Size) -> str:
    return "x".join(map(str, size.shape))
