"""The worked examples of docs/cases.md."""

import sys

import pytest

import memest
from memest.cli import main
from tests.hardware.fake_nvml import Device, FakeNvml
from tests.models import GIB, MIB, example

# VGG-16's trunk at 512 px: (side, channels in, channels out) of convolutions, and (side, channels) of pools.
CONVOLUTIONS = [(512, 3, 64), (512, 64, 64), (256, 64, 128), (256, 128, 128), (128, 128, 256), *[(128, 256, 256)] * 2]
CONVOLUTIONS += [(64, 256, 512), *[(64, 512, 512)] * 2, *[(32, 512, 512)] * 3]
POOLS = [(256, 64), (128, 128), (64, 256), (32, 512), (16, 512)]
OLD = {"runtime": "keep-all"}


def test_a_512_px_vgg_pass():
    outputs = 4 * (3 * 512**2 + sum(2 * c * s**2 for s, _, c in CONVOLUTIONS) + sum(c * s**2 for s, c in POOLS))
    columns = 4 * sum(9 * c * side**2 for side, c, _ in CONVOLUTIONS)
    plain, im2col = (memest.estimate(example("vgg16_trunk"), mode="infer", im2col=on, **OLD) for on in (False, True))
    assert plain.per_sample == outputs == 573.5 * MIB
    assert im2col.per_sample == outputs + columns == 2202.5 * MIB
    assert im2col.totals.saved == columns
    assert memest.fit(example("vgg16_trunk"), mode="infer", im2col=True, gpu="Titan X", **OLD).batch == 5


def test_a_style_step():
    step = memest.estimate(example("style_step"), freeze="vgg", **OLD)
    assert step.per_sample == pytest.approx(2.2 * GIB, rel=0.02)
    today = memest.estimate(example("style_step"), freeze="vgg", optimizer="adam", loss="mean", torch_version="2.11")
    assert today.peak.allocated == pytest.approx(926 * MIB, rel=0.02)  # recorded on an H100


@pytest.mark.parametrize(("fraction", "works"), [(0.9, False), (0.7, False), (0.5, False), (0.1, True)])
def test_a_laptop_card_that_drives_a_display(fraction, works):
    pool = memest.fit(example("resnet50"), mode="infer", gpu="GT 750M", memory="900MiB", preallocate=fraction)
    assert pool.preallocation.works is works
    assert works or "only 900.0 MiB is free" in pool.preallocation.reason
    assert (pool.preallocation.lowest <= fraction <= pool.preallocation.highest) is works


def test_the_whole_card_cannot_be_had(capsys):
    status = main(["fit", str(example("unet")), "--gpu=GTX 1070", "--memory=6.63GiB", "--preallocate=1.0"])
    report = " ".join(capsys.readouterr().out.split())
    assert status == 1 and "only 6.63 GiB is free" in report
    assert all(framework in report for framework in ("PyTorch", "ONNX Runtime", "TensorFlow", "JAX", "Theano"))


def test_a_pool_that_leaves_no_room_for_the_libraries():
    def pool(**settings):
        card = {"gpu": "GTX 960M", "memory": "1.65GiB"}  # the desktop holds the rest
        return memest.fit(example("resnet50"), preallocate=0.8, **card, **settings).preallocation

    assert not pool().works and "cuDNN" in pool().reason and pool().highest < 0.8
    assert pool(context="106MiB").works


def test_a_pick_stays_inside_the_pool():
    pick = memest.fit(example("unet"), gpu="GTX 1070", preallocate=0.5)
    assert pick.preallocation.works and 0.4 < pick.peak.reserved / pick.preallocation.total <= 0.5


def test_a_workspace_in_backward():
    free, limited = (memest.estimate(example("unet"), "1x3x1280x1280", workspace_limit=w) for w in (None, "256MiB"))
    assert (free.peak.phase, free.layers[free.peak.layer_index].type) == ("backward", "Conv")
    assert limited.totals.workspace <= 256 * MIB < free.peak.breakdown["workspace"]
    assert limited.peak.process < 12 * GIB < free.peak.process


def test_a_layer_sum_of_4_gib_fails_on_12():
    arguments, settings = (example("vgg16_trunk"), "1x3x1376x1376"), {"im2col": True, "gpu": "Titan X", **OLD}
    result = memest.estimate(*arguments, **settings)
    assert result.totals.activation == pytest.approx(4 * GIB, rel=0.01) and not result.verdict.fits
    # Outputs, their gradients and the columns take 2,773 MiB at 512 px, and grow with the area.
    side = memest.fit(*arguments, solve="size", **settings).size
    assert 0.85 * 12 * GIB < 2773 * MIB * (side / 512) ** 2 < 12 * GIB


def test_of_two_cards_the_freer_is_picked(monkeypatch):
    desktop = Device("NVIDIA GeForce GTX 1070", "GPU-a", 8192, capability=(6, 1), drawing={7: 1400})
    idle = Device("NVIDIA GeForce GTX 1070", "GPU-b", 8192, capability=(6, 1))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setitem(sys.modules, "pynvml", FakeNvml((desktop, idle), {7: "/usr/lib/xorg/Xorg"}))
    pick = memest.fit(example("unet"))
    assert pick.verdict.memory == 8192 * MIB and any("Xorg" in line for line in pick.assumptions)
    assert memest.fit(example("unet"), gpu=0).batch < pick.batch
