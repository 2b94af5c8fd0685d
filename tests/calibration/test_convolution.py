"""The expected sizes are those of real calls on an H100, drawn apart from the queries that the trees were fitted to."""

import json
from random import Random

import pytest

from calibration.records import RECORDED, read_records, shape_of, temporaries
from calibration.shapes import random_shape
from memest.kernels.convolution import Convolution, as_problem, convolution_workspace, uses_cudnn
from memest.kernels.convolution_plans import PLANS
from memest.kernels.convolution_trees import TREES

DIRECTIONS = ("forward", "data", "weight")
CALLS = [(shape_of(r).convolution(r["transposed"]), r) for r in read_records([RECORDED], "convolution")]
RESNET_LAYER = Convolution(128, 64, 64, (56, 56), (56, 56), (3, 3), (1, 1), (1, 1), (1, 1), dtype="bfloat16")


def error(conv, record, direction, predicted):
    return abs(predicted - sum(temporaries(record["events"][direction]))) / as_problem(conv).activation_bytes


def test_routing_is_pytorchs():
    assert [conv for conv, record in CALLS if uses_cudnn(conv) != record["backend"].startswith("Cudnn")] == []


def test_asking_cudnn_gave_what_real_calls_requested():
    for conv, record in CALLS:
        asked = ("data", "forward", "weight") if conv.transposed else DIRECTIONS
        expected = [record[direction][0] if uses_cudnn(conv) else 0 for direction in asked]
        assert [sum(temporaries(record["events"][direction])) for direction in DIRECTIONS] == expected


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("direction", "tolerance"), [("forward", 0.01), ("data", 0.01), ("weight", 0.1)])
def test_most_large_layers_are_close(direction, tolerance, transposed):
    errors = [
        error(conv, record, direction, convolution_workspace(conv, direction))
        for conv, record in CALLS
        if conv.transposed == transposed and uses_cudnn(conv) and as_problem(conv).activation_bytes >= 16 << 20
    ]
    assert len(errors) > 200
    assert sum(e <= tolerance for e in errors) >= 0.88 * len(errors)


def test_a_channels_first_layer_needs_copies_of_its_three_tensors():
    copies = 2 * (2 * 128 * 64 * 56 * 56 + 64 * 64 * 9)
    assert convolution_workspace(RESNET_LAYER, "forward") == pytest.approx(copies, abs=1024)
    assert convolution_workspace(RESNET_LAYER._replace(channels_last=True), "forward") < 1024


def test_copies_stop_growing_at_32_bit_indexing():
    problem = as_problem(RESNET_LAYER._replace(batch=10**9))
    assert PLANS["channels_last"](problem, "forward") == pytest.approx(2 * 2 * 2**31, rel=1e-3)


def test_one_dimension_is_two_of_height_one():
    line = Convolution(32, 80, 384, (3000,), (1500,), (3,), (2,), (1,), (1,))
    assert as_problem(line) == as_problem(
        Convolution(32, 80, 384, (1, 3000), (1, 1500), (1, 3), (1, 2), (0, 1), (1, 1))
    )


@pytest.mark.parametrize("change", [{"batch": 0}, {"out_channels": 0}, {"input": (0, 56), "output": (0, 56)}])
def test_empty_tensors_need_nothing(change):
    assert convolution_workspace(RESNET_LAYER._replace(**change), "forward") == 0


def test_any_shape_and_dtype_gets_a_whole_size():
    rng = Random(0)
    for _ in range(300):
        conv = random_shape(rng, 2**40)[1].convolution(rng.random() < 0.2)
        conv = conv._replace(batch=conv.batch ** rng.randint(1, 4), dtype=rng.choice([conv.dtype] * 9 + ["float64"]))
        assert all(type(size) is int and size >= 0 for size in (convolution_workspace(conv, d) for d in DIRECTIONS))


@pytest.mark.parametrize("path", [TREES, TREES.with_stem(f"{TREES.stem}_1d_3d")], ids=["2-D", "1-D and 3-D"])
def test_the_trees_name_their_hardware_and_todays_plans(path):
    model = json.loads(path.read_bytes())
    assert set(model["measured_on"]) == {"gpu", "torch", "cudnn"}
    assert set(model["plans"]) <= set(PLANS)
