"""Against what an H100 recorded."""

import json
from math import prod
from pathlib import Path

import pytest

from calibration.ort_sweep import build
from calibration.shapes import Shape
from memest.from_onnx.onnxruntime import convolution, make_allocator
from memest.measure.onnxruntime_pass import STRATEGIES
from memest.options import Options
from memest.timeline.replay import replay
from tests.from_onnx.onnxruntime.oracle import simulated

RECORDED = json.loads(Path(__file__).with_name("recordings.json").read_bytes())
MODELS = Path(__file__).parents[3] / "models"
ARENAS = {strategy: arena for arena, strategy in STRATEGIES.items()}


@pytest.mark.parametrize("case", RECORDED["totals"], ids=lambda case: f"{case['model']}-{case['arena']}")
def test_totals(case):
    arena, inputs = ARENAS[case["arena"]], {name: tuple(shape) for name, shape in case["shapes"].items()}
    simulation = simulated(MODELS / case["model"], inputs=inputs, arena=arena)
    usage = replay(simulation.timeline, make_allocator(Options(arena=arena), None))
    exact = arena == "same-as-requested"  # the other depends on the order in which the weights happened to load
    assert usage.allocated == pytest.approx(case["allocated"], rel=0.01 if exact else 0.08)
    assert usage.reserved + simulation.context == pytest.approx(case["process"], rel=0.02 if exact else 0.08)


def test_the_arena_holds_to_the_byte_what_it_held_for_the_recorded_requests():
    arena, chunks, most = make_allocator(Options(arena="same-as-requested"), None), [None], 0
    for requests in RECORDED["vgg16_requests"]:
        for request in requests:  # a size, or -n to free the n-th
            if request > 0:
                chunks.append(arena.allocate(request))
            else:
                arena.free(chunks[-request])
            most = max(most, arena.allocated)
        arena.end_step()
    [case] = [c for c in RECORDED["totals"] if (c["model"], c["arena"]) == ("vgg16.onnx", "kSameAsRequested")]
    assert (most, arena.reserved) == (case["allocated"], case["reserved"])


def test_under_a_limit_nothing_that_failed_is_accepted_and_most_that_ran_is():
    accepted = {True: [], False: []}
    for case in RECORDED["limits"]:
        arena = ARENAS[case["arena"]]
        timeline = simulated(MODELS / case["model"], batch=case["batch"], arena=arena).timeline
        accepted[case["ran"]].append(not replay(timeline, make_allocator(Options(arena=arena), case["limit"])).refused)
    assert accepted[False] and not any(accepted[False])
    assert sum(accepted[True]) >= 0.7 * len(accepted[True])


@pytest.mark.parametrize("node", RECORDED["nodes"], ids=lambda node: f"{node['op']}-{node['inputs'][0]['dtype']}")
def test_scratch(node):
    proto = build([node])
    proto.graph.output[0].name = "0.out0"
    for fill in [each for each in proto.graph.node if each.op_type == "ConstantOfShape"]:
        tensor = node["inputs"][int(fill.output[0].removeprefix("0.in"))]
        declared = proto.graph.input.add(name=fill.output[0]).type.tensor_type
        declared.elem_type = fill.attribute[0].t.data_type
        for size in tensor["shape"]:
            declared.shape.dim.add(dim_value=size)
        proto.graph.node.remove(fill)
    [row] = [row for row in simulated(proto).layers if row.name == "0" and not row.type.startswith("Memcpy")]
    assert row.workspace == pytest.approx(node["scratch"], rel=0.02, abs=0.02 * row.activation + 2048)


def test_most_convolution_workspaces_are_right_and_few_exceed_the_cautious_size():
    right = exceeding = 0
    for fields, direction, recorded in RECORDED["convolutions"]:
        shape = Shape(*(tuple(field) if isinstance(field, list) else field for field in fields), channels_last=False)
        size = convolution.workspace(shape.convolution(transposed=direction == "data"))
        tolerance = 0.05 * sum(map(prod, shape.tensors)) * (4 if shape.dtype == "float32" else 2)
        right += abs(size - recorded) <= tolerance
        exceeding += recorded > size.cautious + tolerance
    assert right >= 0.85 * len(RECORDED["convolutions"])
    assert exceeding <= 0.05 * len(RECORDED["convolutions"])
