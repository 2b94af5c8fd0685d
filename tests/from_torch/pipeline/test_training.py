import json

import pytest
import torch

import memest
from tests.from_torch.pipeline.test_generation import CLIP, RECORDED, job_of, on_the_cpu, weights


def test_a_recorded_job(tmp_path):
    from benchmarks.pipelines.record import estimated

    recorded = next(line for line in map(json.loads, RECORDED.read_text().splitlines()) if "--lora 8" in line["case"])
    assert estimated(tmp_path, recorded["case"])["allocated"] == pytest.approx(recorded["allocated"], rel=0.005)


def test_only_the_denoiser_is_trained_and_it_stays_in_fp32(folders):
    result, models = memest.estimate(folders / "image", mode="train"), on_the_cpu(folders / "image")
    assert (result.step.precision, result.step.loss, result.inputs[0].shape) == ("amp-bf16", "mse", (1, 3, 32, 32))
    assert result.totals.optimizer == 2 * 4 * sum(each.numel() for each in models["unet"].parameters())


@pytest.mark.parametrize(("precision", "itemsize"), [("amp-bf16", 2), ("amp-fp16", 4)])
def test_lora_adapts_the_projections_of_attention(folders, precision, itemsize):
    modules = on_the_cpu(folders / "video")["transformer"].named_modules()
    layers = [layer for path, layer in modules if ".attn" in path and isinstance(layer, torch.nn.Linear)]
    adapters = sum(4 * (layer.in_features + layer.out_features) for layer in layers)
    job = job_of(folders / "video", CLIP, lora=4, precision=precision)
    assert (job.trains, job.simulation.optimizer_state) == (True, 2 * itemsize * adapters)


def test_checkpointing_keeps_fewer_activations_and_offloading_no_frozen_model(folders):
    def resident(job):
        return job.demand.state - job.simulation.optimizer_state

    plain, lean = (
        job_of(folders / "image", "8x3x32x32", mode="train", precision="bf16", **settings)
        for settings in ({}, {"checkpoint": "auto", "offload": "models"})
    )
    models = on_the_cpu(folders / "image")
    assert resident(lean) == pytest.approx(weights(models["unet"]), rel=0.05)
    assert resident(plain) == pytest.approx(sum(map(weights, models.values())), rel=0.05)
    assert lean.demand.activations < plain.demand.activations


def test_a_size_that_never_reaches_the_denoiser_is_refused(folders):
    with pytest.raises(memest.ShapeError, match="gives its denoiser less than 1x3x128x128"):
        memest.estimate(folders / "image-to-image", {"images": "128x128", "image": "32x32"}, mode="train")
