"""Each line of advice, passed back as flags, gives the figures that it promised."""

import dataclasses
import json
import pickle
import shlex
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import memest
from memest.cli import main
from memest.planning.changes import combinable_changes
from tests.measure.running import export
from tests.models import example
from tests.planning.timelines import opened


def test_the_flags_give_what_was_promised(capsys):
    def run(*words):
        main([*words, "--format=json"])
        return json.loads(capsys.readouterr().out)

    model, shape = str(example("unet")), "--input=24x3x256x256"
    advice = memest.estimate(model, "24x3x256x256", memory="4GiB", target_batch=100).advice
    flags = {each.flags.split()[0] for each in advice}
    assert flags >= {"--precision", "--checkpoint", "--freeze", "--optimizer", "--input", "--accumulate"}
    assert [each.batch for each in advice[:-1]] == sorted((each.batch for each in advice[:-1]), reverse=True)
    for each in advice:
        words = [model, *shlex.split(each.flags), *([] if "--input" in each.flags else [shape])]
        assert run(*words)["peak"]["allocated"] == each.allocated
        assert run("fit", *words, "--memory=4GiB")["batch"] == each.batch


def test_accumulation_reaches_the_wanted_batch():
    last = memest.fit(example("unet"), memory="4GiB", target_batch=64).advice[-1]
    passes, each = int(last.change.split()[1]), int(last.flags.split()[-1])
    assert (passes - 1) * last.batch < 64 <= passes * each and each <= last.batch


def test_the_row_for_accumulation_gives_the_largest_batch_and_not_the_size_of_a_pass():
    job = example("vgg16"), "24x3x512x512"
    row = memest.estimate(*job, gpu="rtx3060").advice[-1]
    assert row.flags == "--accumulate --batch 12"
    assert row.batch == memest.fit(*job, gpu="rtx3060", accumulate=True).batch > 12


def test_hand_written_attention_can_be_fused():
    class Attend(nn.Linear):
        def forward(self, x):
            q = super().forward(x)
            return (q @ q.transpose(2, 3) / 4).softmax(-1) @ q

    model = export(Attend(16, 16), (torch.rand(2, 4, 512, 16),), "script")
    result = memest.estimate(model, batch=64, gpu="t4", advise=True)
    fused = next(each for each in result.advice if each.flags == "--attention fused")
    assert result.peak.allocated - fused.allocated > 64 * 4 * 512 * 512 * 4


def test_the_curve_passes_through_the_estimate():
    result = memest.estimate(example("unet"), batch=4, curve=True)
    assert (4, result.peak.allocated, result.peak.process) in result.peak_by_batch
    assert result.peak_by_batch[0][0] == 1 and result.peak_by_batch[-1][0] == 8


def test_results_are_frozen_and_show_themselves():
    result = memest.estimate(example("unet"))
    with pytest.raises(AttributeError):
        result.batch = 2
    with pytest.raises(TypeError):
        result.peak.breakdown["weights"] = 0
    assert pickle.loads(pickle.dumps(result)) == result
    assert json.loads(json.dumps(dataclasses.asdict(result)))["peak"]["breakdown"] == result.peak.breakdown
    assert "<table" in result._repr_html_() and "Alive at the peak" in str(result) and len(repr(result)) < 200


def test_a_job_that_does_not_fit_gets_one_way_that_does():
    result = memest.estimate(example("unet"), batch=32, memory="6GiB")
    (best,) = (each for each in result.advice if each.recommended)
    assert best.reaches_goal and 0 < result.fitting_batch < 32 and len(result.advice) <= 2
    assert main([str(example("unet")), "--batch=32", "--memory=6GiB", *shlex.split(best.flags)]) == 0


def test_changes_are_combined_when_no_single_one_is_enough():
    """VGG-16 has 528 MiB of weights. With AdamW it holds five times that, and 16 images add 1.1 GiB."""
    settings = {"batch": 16, "memory": "2400MiB", "context": 0}
    advice = memest.estimate(example("vgg16"), **settings).advice
    (best,) = (each for each in advice if each.reaches_goal)
    flags = shlex.split(best.flags)
    assert best.recommended and len(flags) > 2 and "--optimizer" in flags

    def fits(flags):
        return main([str(example("vgg16")), *(f"--{name}={value}" for name, value in settings.items()), *flags]) == 0

    assert fits(flags)
    assert not any(fits(flags[:at] + flags[at + 2 :]) for at in range(0, len(flags), 2))


def test_expandable_segments_are_advised_in_the_variable_that_is_read_first(monkeypatch):
    def notes():
        job = opened(example("unet"), None, {})
        return [change.note for change in combinable_changes(job) if "allocator" in change.settings]

    monkeypatch.delenv("PYTORCH_CUDA_ALLOC_CONF", raising=False)
    assert notes() == ["set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True"]
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "max_split_size_mb:128")
    assert "hides PYTORCH_ALLOC_CONF" in notes()[0]
    monkeypatch.setattr("memest.planning.changes.sys", SimpleNamespace(platform="win32"))
    assert notes() == []


def test_the_chart_is_drawn_from_the_verdict_of_fit():
    pick = memest.fit(example("unet"), memory="4GiB", curve=True)
    points = {point.batch: point for point in pick.batch_curve.points}
    assert pick.batch_curve.pick == pick.batch and {1, pick.batch + 1} <= points.keys()
    assert all(point.fits == (batch <= pick.batch) == (point.needed <= 4 << 30) for batch, point in points.items())
    assert (pick.batch, pick.peak.allocated, pick.peak.process) in pick.peak_by_batch
    assert memest.estimate(example("unet"), batch=2, memory="4GiB", curve=True).batch_curve.pick == pick.batch


def test_a_small_language_model_gets_lora_when_its_training_state_is_too_large(tmp_path):
    """64M parameters: 244 MiB in fp32, and as much again for gradients whatever the optimizer."""
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("peft")
    sizes = {"hidden_size": 1024, "intermediate_size": 8192, "num_hidden_layers": 2, "num_attention_heads": 8}
    transformers.LlamaConfig(vocab_size=2560, dtype="float32", **sizes).save_pretrained(tmp_path)
    settings = {"memory": "450MiB", "context": 0, "gpu": "t4"}
    (best,) = memest.estimate(tmp_path, "1x64", **settings).advice
    assert (best.flags, best.reaches_goal) == ("--lora 16", True)
    assert memest.estimate(tmp_path, "1x64", lora=16, **settings).verdict.fits


def test_a_batch_whose_own_replay_fails_is_neither_advised_nor_named_as_fitting():
    """The line between batches 4 and 8 says that 7 fits, but its blocks land badly."""
    torch, torchvision = pytest.importorskip("torch"), pytest.importorskip("torchvision")
    with torch.device("meta"):
        estimate = partial(memest.estimate, torchvision.models.vgg16(), "1x3x1024x1024", gpu="t4")
    refused = estimate(batch=7, accumulate=True)
    assert not refused.verdict.fits and refused.fitting_batch < 7
    assert not any("same shapes" in row.change for row in refused.advice)
    (row,) = (row for row in estimate(batch=64).advice if "--accumulate" in row.flags)
    assert row.reaches_goal and estimate(batch=int(row.flags.split()[-1]), accumulate=True).verdict.fits
