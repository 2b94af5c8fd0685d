"""The batch and size pickers, and the verdict that they must agree with."""

import pytest

import memest
from tests.accuracy.test_recordings import graph
from tests.models import GIB, MIB, example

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
