"""Each line of advice, passed back as flags, gives the figures that it promised."""

import dataclasses
import json
import pickle
import shlex

import pytest
import torch
from torch import nn

import memest
from memest.cli import main
from tests.measure.running import export
from tests.models import example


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
        most = [f"--max-batch={each.batch}"] if "--accumulate" in words else []
        assert run("fit", *words, "--memory=4GiB", *most)["batch"] == each.batch


def test_accumulation_reaches_the_wanted_batch():
    last = memest.fit(example("unet"), memory="4GiB", target_batch=64).advice[-1]
    passes = int(last.change.split()[1])
    assert (passes - 1) * last.batch < 64 <= passes * last.batch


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
