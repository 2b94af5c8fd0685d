"""The batch and size pickers, and the verdict that they must agree with."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from onnx import helper, numpy_helper
from torch import nn

import memest
from memest.hardware.select import select_gpu
from memest.options import Options
from memest.planning.estimate import estimate_of
from memest.planning.job import Job
from memest.planning.per_sample import per_sample
from memest.result import KINDS
from memest.timeline.events import Buffer, Timeline, demand
from tests.from_onnx.accuracy.test_recordings import graph
from tests.models import GIB, MIB, example
from tests.planning.timelines import MadeUp, opened, random_timeline

UNET = (example("unet"), "1x3x128x128")


@pytest.mark.parametrize(
    "settings", [{}, {"mode": "infer"}, {"allocator": "expandable-segments"}, {"runtime": "onnxruntime"}]
)
def test_the_pick_fits_and_the_next_batch_does_not(settings):
    pick = memest.fit(*UNET, memory="4GiB", **settings)
    assert pick.verdict.fits and pick.peak.process <= 4 * GIB
    assert pick.inputs[0].shape[0] == pick.batch
    assert pick.batch_multiple_of_8 == pick.batch - pick.batch % 8
    assert (pick.gpu_mem_limit is not None) == ("runtime" in settings)
    assert memest.estimate(*UNET, batch=pick.batch, memory="4GiB", **settings).peak == pick.peak
    assert not memest.estimate(*UNET, batch=pick.batch + 1, memory="4GiB", **settings).verdict.fits


@pytest.mark.parametrize("memory", [700, 1000, 5000, 81000])
def test_without_an_allocator_the_pick_is_a_division(memory):
    settings = {"runtime": "keep-all", "mode": "infer", "context": 0, "margin": 0}
    pick = memest.fit(example("vgg16_trunk"), "1x3x512x512", memory=memory * MIB, **settings)
    assert pick.batch == (memory * MIB - 14_714_688 * 4) // (573.5 * MIB)


def test_max_batch_and_margin():
    capped = memest.fit(*UNET, memory="4GiB", max_batch=5)
    assert (capped.batch, capped.limited_by) == (5, "max-batch")
    picks = [memest.fit(*UNET, memory="4GiB", margin=margin).batch for margin in (0, None, "30%")]
    assert picks[0] > picks[1] > picks[2]


def test_the_margin_is_wider_where_the_export_hides_dropout():
    hidden, told = (memest.fit(graph("deit_small"), memory="6GiB", dropout=flag) for flag in (None, False))
    assert hidden.verdict.margin > told.verdict.margin
    assert any("margin" in line and "dropout" in line for line in hidden.assumptions)


def test_when_nothing_fits_it_says_by_how_much_and_what_to_change():
    result = memest.fit(example("vgg16"), memory="2GiB", context=0, margin=0)
    assert (result.batch, result.verdict.fits) == (0, False)
    five_copies = 5 * 138_357_544 * 4  # weights, gradients, AdamW's two moments and its square roots
    assert five_copies < 2 * GIB - result.verdict.headroom < 1.06 * five_copies
    assert result.advice[0].batch > 0


def test_the_size_is_one_that_the_network_accepts():
    pick = memest.fit(example("unet"), batch=2, solve="size", memory="6GiB")
    assert pick.size % 16 == 0 and pick.inputs[0].shape == (2, 3, pick.size, pick.size)
    larger = pick.size + 16
    assert not memest.estimate(example("unet"), (2, 3, larger, larger), memory="6GiB").verdict.fits


def test_the_length_stops_at_the_position_table_and_needs_no_start():
    pick = memest.fit(example("transformer"), solve="size", gpu="h100")
    assert (pick.size, pick.limited_by) == (8192, "model")


def test_only_a_given_card_or_memory_gets_a_verdict():
    assert memest.estimate(*UNET).verdict is None
    assert memest.estimate(*UNET, gpu="t4").verdict.fits


def test_a_pick_that_fragmentation_broke_on_a_gpu_does_not_fit():
    """The tensors of both fit under the cap, and both ran out of memory on an H200."""
    for name, batch, settings in [
        ("r3d_18", 61, {"memory": "12GiB"}),
        ("qwen2", 108, {"memory": "6GiB", "mode": "infer"}),
    ]:
        assert not memest.estimate(graph(name), batch=batch, context=0, torch_version="2.11", **settings).verdict.fits


def test_a_small_share_of_a_large_card_still_has_a_fraction():
    pool = memest.fit(*UNET, solve="size", gpu="h200", memory="3GiB").preallocation
    assert 0 < pool.lowest <= pool.highest < 3 * GIB / pool.total


def dense_layer(batch):
    weight = numpy_helper.from_array(np.ones((784, 10), "float32"), "w")
    flat = numpy_helper.from_array(np.array([-1 if batch == "batch" else batch, 784]), "flat")
    nodes = [helper.make_node("Reshape", ["x", "flat"], ["f"]), helper.make_node("MatMul", ["f", "w"], ["y"])]
    x, y = (helper.make_tensor_value_info(n, 1, [batch, *shape]) for n, shape in (("x", (28, 28)), ("y", (10,))))
    graph = helper.make_graph(nodes, "dense", [x], [y], [flat, weight])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)])


def test_onnxruntime_gets_no_tensor_past_32_bit_indices():
    pick = memest.fit(dense_layer("batch"), runtime="onnxruntime", gpu="a100")
    assert (pick.batch, pick.limited_by) == ((2**31 - 1) // 784, "model")
    verdict = memest.estimate(dense_layer("batch"), runtime="onnxruntime", gpu="a100", batch=pick.batch + 1).verdict
    assert not verdict.fits and "elements" in verdict.reason


def test_the_headline_says_when_onnxruntime_needs_a_new_export():
    pick = memest.fit(dense_layer(1), runtime="onnxruntime", memory="1GiB")
    assert pick.batch > 1 and pick.exported_batch == 1
    assert "needs a new export" in " ".join(str(pick).split())[:300]


@pytest.mark.parametrize("preallocate", [None, 0.2])
def test_there_is_one_gpu_mem_limit_and_the_pick_runs_under_it(preallocate):
    pick = memest.fit(*UNET, runtime="onnxruntime", gpu="t4", preallocate=preallocate)
    assert f": {pick.gpu_mem_limit}}}" in pick.preallocation.settings["ONNX Runtime"]
    assert opened(*UNET, {"runtime": "onnxruntime", "gpu": "t4", "batch": pick.batch}).runs_within(pick.gpu_mem_limit)


def test_a_workspace_that_shrinks_does_not_make_a_sample_negative():
    front_end = MadeUp(0, "onnx")

    def with_a_workspace_at_batch_1(simulation, batch):
        workspace = Buffer(GIB * 8 * (batch == 1), "workspace", optional=True)
        simulation.timeline.setup += [(allocates, workspace, -1, "setup") for allocates in (True, False)]
        return simulation

    front_end.edit = with_a_workspace_at_batch_1
    one, two = (demand(random_timeline(0, batch)).without_workspaces for batch in (1, 2))
    assert per_sample(Job(front_end, Options(batch=1), select_gpu("t4"))) == two - one > 0


@pytest.mark.parametrize("batch", [1, 4])
def test_the_moments_are_of_a_step_that_has_the_optimizer_state(batch):
    result = memest.estimate(example("vgg16"), batch=batch)
    two_moments = 2 * 138_357_544 * 4
    assert all(moment.by_kind[KINDS.index("optimizer")] >= two_moments for moment in result.moments)
    assert max(moment.allocated for moment in result.moments) == result.peak.allocated


def test_steps_that_differ_are_all_judged():
    """The peak is in the third of four steps, in a kind of buffer that memest has no name for."""
    front_end = MadeUp(0, "script")
    small, large = Buffer(100 * MIB, "activations"), Buffer(3 * GIB, "communication")
    steps = [[(allocates, each, -1, "forward") for allocates in (True, False)] for each in (small, small, large, small)]
    kinds = ("first step", "training", "validation", "training")
    front_end.edit = lambda simulation, _: replace(simulation, timeline=Timeline([], steps, kinds))
    result = estimate_of(Job(front_end, Options(batch=1, memory=2 * GIB), select_gpu("t4")), judged=True)
    assert result.peak.allocated == 3 * GIB and result.verdict.headroom < -GIB
    peaks = {each.kind: each.allocated for each in result.step_peaks}
    assert peaks == {"first step": 100 * MIB, "training": 100 * MIB, "validation": 3 * GIB}


def test_onnxruntime_picks_no_batch_that_failed_on_a_gpu():
    """With this limit on an H100, VGG-16 ran at batches 35, 38 and 41, and failed at 43, 47 and 53."""
    pick = memest.fit(example("vgg16"), runtime="onnxruntime", gpu="h100", memory="6GiB", context=0)
    assert 35 <= pick.batch < 43


@pytest.mark.parametrize("memory", ["1000MiB", "2000MiB"])
def test_every_smaller_batch_runs_under_the_gpu_mem_limit_of_the_pick(memory):
    """With layers that get wider, some batches leave the arena no room for its last region, and larger ones do."""
    shapes = enumerate(pairwise((100, 300, 900, 2700)))
    weights = [numpy_helper.from_array(np.ones(shape, "float32"), f"w{at}") for at, shape in shapes]
    nodes = [helper.make_node("MatMul", [f"x{at}", f"w{at}"], [f"x{at + 1}"]) for at in range(3)]
    x, y = (helper.make_tensor_value_info(name, 1, ["batch", 1024, n]) for name, n in (("x0", 100), ("x3", 2700)))
    chain = helper.make_graph(nodes, "wider", [x], [y], weights)
    model = helper.make_model(chain, opset_imports=[helper.make_opsetid("", 17)])
    settings = {"runtime": "onnxruntime", "gpu": "h100", "memory": memory, "context": 0}
    pick, job = memest.fit(model, **settings), opened(model, None, settings)
    assert pick.batch > 20 and all(job.at_batch(n).runs_within(pick.gpu_mem_limit) for n in range(1, pick.batch + 1))


def test_a_model_that_refuses_batch_1_is_never_told_that_it_fits():
    model = nn.Sequential(nn.Conv2d(3, 64, 1), nn.AdaptiveAvgPool2d(1), nn.BatchNorm2d(64))
    settings = {"context": 0, "loss": "mean", "gpu": "t4"}
    assert memest.fit(model, "4x3x512x512", memory="1GiB", **settings).batch > 2
    too_little = memest.estimate(model, "4x3x512x512", memory="100MiB", **settings)  # 64 MiB for each sample
    assert too_little.fitting_batch == 0 and all(each.batch != 1 for each in too_little.advice)


def test_the_batch_that_fits_is_found_from_one_that_is_far_too_large():
    settings = {"runtime": "keep-all", "gpu": "rtx4060"}
    pick = memest.fit(example("vgg16_trunk"), "1x3x512x512", **settings).batch
    assert memest.estimate(example("vgg16_trunk"), "64x3x512x512", **settings).fitting_batch == pick > 0
