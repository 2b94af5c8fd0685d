"""Builds the timeline of three runs of a graph."""

from __future__ import annotations

from collections.abc import Sequence

from memest.errors import OptionError
from memest.from_onnx.graph import Graph
from memest.from_onnx.onnxruntime import notes
from memest.from_onnx.onnxruntime.capped_arena import CappedArena, load_orders
from memest.from_onnx.onnxruntime.optimizer import optimize
from memest.from_onnx.onnxruntime.schedule import Schedule, make_schedule
from memest.from_onnx.precision import precision_of
from memest.hardware.context import context_bytes
from memest.hardware.gpu import Gpu
from memest.notes import Note, Setting
from memest.options import Options
from memest.timeline.allocator import Allocator
from memest.timeline.arena import Arena
from memest.timeline.events import Buffer, Timeline
from memest.timeline.front_end import Simulation
from memest.timeline.replay import replay
from memest.units import round_up

# What the provider adds to a bare CUDA context, as calibration/ort_record.py shows it on an H100: its own kernels with
# the cuBLAS and cuDNN handles that it always makes, and the code of the convolution engines that most networks load.
PROVIDER = 55 << 20
CONVOLUTION_ENGINES = 10 << 20
PAGE = 2 << 20  # the driver rounds up to this any region past half of it, and packs the smaller ones
SAMPLED_ORDERS = 9


def make_allocator(options: Options, cap: int | None) -> Allocator:
    """The arena; `cap` is its gpu_mem_limit."""
    doubling = options.arena == "next-power-of-two"
    return Arena(doubling=doubling) if cap is None else CappedArena(doubling=doubling, cap=cap)


def simulate(graph: Graph, options: Options, gpu: Gpu) -> Simulation:
    _check_precision(graph, options.precision)
    session, unsupported = optimize(graph)
    schedule = make_schedule(session, session.execution_order(), gpu)
    running = list(session.with_bodies())
    operations = [operation for _, operation in running]
    assumptions = notes.assumptions(graph, operations, gpu)
    convolves = any(operation.op in ("Conv", "ConvTranspose") for operation in operations)
    context = context_bytes(gpu, ()) + PROVIDER + CONVOLUTION_ENGINES * convolves
    if options.arena == "next-power-of-two":
        timeline, least, most = _typical_timeline(schedule, options)
        assumptions += notes.spread(least, most)
    else:
        timeline = _timeline(schedule, schedule.weights)
        context += sum(round_up(each.size, PAGE) - each.size for each in schedule.weights if 2 * each.size > PAGE)
    warnings, doubts = notes.warnings(graph, running, unsupported)
    if 2 * schedule.most_elements > notes.MOST_ELEMENTS:  # said early, so that it explains where `fit` stops
        warnings.append(notes.index_limit(schedule.most_elements))
    cannot_run = warnings[-1] if schedule.most_elements > notes.MOST_ELEMENTS else ""
    guesses = frozenset(each.op for each in operations if each.op == "Einsum" and each.on_gpu)
    notes_and_doubts = assumptions, warnings, doubts
    return Simulation(timeline, schedule.layers, context, *notes_and_doubts, guesses=guesses, cannot_run=cannot_run)


def _check_precision(graph: Graph, precision: str | None) -> None:
    if precision and precision != (own := precision_of(graph)):
        raise OptionError(
            Note(
                "ONNX Runtime runs a file in its own precision, here {}, and not in {}. Leave out {}, "
                "or convert the file first, for example with onnxruntime.transformers.float16.",
                own,
                precision,
                Setting("precision"),
            )
        )


def _timeline(schedule: Schedule, weights: Sequence[Buffer]) -> Timeline:
    setup = [(True, buffer, -1, "setup") for buffer in weights]
    return Timeline(setup, [schedule.first_run, schedule.later_run, schedule.later_run])


def _typical_timeline(schedule: Schedule, options: Options) -> tuple[Timeline, int, int]:
    """Returns the timeline of the load order with the median arena, then the smallest and the largest arena."""
    timelines = [_timeline(schedule, weights) for weights in load_orders(schedule.weights, SAMPLED_ORDERS)]
    ranked = sorted(
        (replay(each, make_allocator(options, None)).reserved, place) for place, each in enumerate(timelines)
    )
    return timelines[ranked[SAMPLED_ORDERS // 2][1]], ranked[0][0], ranked[-1][0]
