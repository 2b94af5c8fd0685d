import json
from pathlib import Path

import pytest
import torch

import memest
from memest.errors import ShapeError
from memest.from_torch.pipeline import generation
from memest.from_torch.pipeline.repeats import Repeats
from memest.from_torch.pipeline.weights import instantiate
from memest.from_torch.real_gpu import Peaks
from memest.front_ends import open_model
from memest.measure import native
from memest.measure.probe import Probe
from memest.measure.torch_pass import read_steps
from memest.planning.changes import combinable_changes
from memest.planning.job import Job
from memest.planning.need import own_replays
from memest.planning.verdict import has_room
from memest.report import render
from memest.units import MIB

diffusers = pytest.importorskip("diffusers")
transformers = pytest.importorskip("transformers")

RECORDED = Path(__file__).parents[3] / "benchmarks" / "pipelines" / "peaks.jsonl"
CLIP = "1x3x9x64x64"


def job_of(folder, inputs=None, **settings):
    return Job.of(*open_model(folder, inputs, {"gpu": "h100", **settings}))


def stages(result):
    return {stage.kind: stage.allocated for stage in result.step_peaks}


def on_the_cpu(folder):
    """The models as their own libraries build them."""
    index = json.loads((folder / "model_index.json").read_text())
    denoiser = "unet" if "unet" in index else "transformer"
    kinds = {name: getattr(diffusers, index[name][1]) for name in (denoiser, "vae")}
    models = {name: kind.from_config(kind.load_config(folder / name)) for name, kind in kinds.items()}
    config = transformers.AutoConfig.from_pretrained(folder / "text_encoder")
    return models | {"text_encoder": getattr(transformers, index["text_encoder"][1])(config)}


def weights(model):
    """In 16 bits, with each tensor rounded up to the allocator's 512 bytes."""
    tensors = (*model.parameters(), *model.buffers())
    return sum(-(-x.numel() * (2 if x.is_floating_point() else x.itemsize) // 512) * 512 for x in tensors)


@pytest.mark.parametrize("case", ["pixart-shallow", "ltx-shallow"])
def test_a_recorded_job(tmp_path, case):
    from benchmarks.pipelines.record import estimated

    recorded = next(line for line in map(json.loads, RECORDED.read_text().splitlines()) if case in line["case"])
    estimate = estimated(tmp_path, recorded["case"])
    assert estimate["allocated"] == pytest.approx(recorded["allocated"], rel=0.005)
    assert estimate["process"] == pytest.approx(recorded["process"], rel=0.02)


def test_it_generates_at_the_models_own_size_with_a_peak_for_each_stage(folders):
    result = memest.estimate(folders / "image")
    assert (result.kind, result.step.mode, result.step.precision) == ("pipeline", "infer", "fp16")
    assert result.inputs[0].shape == (1, 3, 32, 32)  # 16 latents, and a VAE that doubles them
    assert list(stages(result)) == ["set-up", "text encoders", "denoiser", "decoder"]
    assert result.peak.breakdown["weights"] == sum(map(weights, on_the_cpu(folders / "image").values()))
    for form in ("table", "markdown", "html"):
        assert "The peak of each stage" in render(result, form)
    assert json.loads(render(result, "json"))["step_peaks"][-1]["kind"] == "decoder"


@pytest.mark.parametrize(
    ("name", "given", "made"),
    [
        ("image", "48x64", (1, 3, 48, 64)),
        ("image", "3x3x64x48", (3, 3, 64, 48)),
        ("video", "2x9x3x64x96", (2, 3, 9, 64, 96)),
        ("video", "1x3x10x64x64", (1, 3, 9, 64, 64)),  # 4n + 1 frames
    ],
)
def test_the_size_is_what_the_pipeline_makes(folders, name, given, made):
    job = job_of(folders / name, given)
    assert job.workload.inputs[0].shape == made
    assert any("rounds the size" in str(each) for each in job.simulation.remarks) == ("x10x" in given)


def test_offloading_leaves_one_model_or_one_layer_on_the_gpu(folders):
    models = on_the_cpu(folders / "image")
    by_model, by_layer = (memest.estimate(folders / "image", "256x256", offload=x) for x in ("models", "layers"))
    running = {"decoder": "vae", "denoiser": "unet"}[max(stages(by_model), key=stages(by_model).get)]
    assert by_model.peak.breakdown["weights"] == weights(models[running])
    layers = (layer for model in models.values() for layer in model.modules() if not list(layer.children()))
    assert by_layer.peak.breakdown["weights"] <= max(map(weights, layers))
    assert by_model.host.tensors == pytest.approx(sum(map(weights, models.values())), rel=0.1)


def test_a_tiled_decoder_never_holds_the_features_of_a_whole_image(folders):
    whole, tiled = (job_of(folders / "image", "256x256", vae_tiling=each).simulation for each in (False, True))
    features = 32 * 256 * 256 * 2
    assert max(buffer.size for _, buffer, _, _ in tiled.timeline.steps[-1] if buffer.kind == "activations") < features
    assert max(buffer.size for _, buffer, _, _ in whole.timeline.steps[-1] if buffer.kind == "activations") >= features


def test_quantizing_stores_every_linear_of_the_denoiser_in_half_a_byte(folders):
    linear = (each for each in on_the_cpu(folders / "video")["transformer"].modules() if type(each) is torch.nn.Linear)
    events = job_of(folders / "video", CLIP, quantize="nf4").simulation.timeline.setup
    packed = {x.size for _, x, _, _ in events if x.origin and x.origin.dtype == "uint8" and x.origin.shape[1:] == (1,)}
    # Its time embedder, from 256 to 128 features and on to 128, stays in fp32.
    assert {each.weight.numel() // 2 for each in linear} - {256 * 128 // 2} <= packed
    assert 256 * 128 // 2 not in packed


@pytest.mark.parametrize(
    ("name", "inputs", "settings"),
    [
        ("image", "2x3x64x64", {"vae_tiling": True}),
        ("image", None, {"offload": "layers"}),
        ("two-denoisers", "1x3x17x64x64", {"offload": "models"}),
    ],
)
def test_repeated_calls_give_the_events_of_calls_that_run(folders, monkeypatch, name, inputs, settings):
    def events():
        parts = job_of(folders / name, inputs, **settings).simulation.timeline.parts
        return [[(allocates, buffer.size, buffer.optional) for allocates, buffer, _, _ in part] for part in parts]

    repeated, repeat = [], Repeats._repeat
    monkeypatch.setattr(Repeats, "_repeat", lambda *args: repeated.append(None) or repeat(*args))
    short = events()
    monkeypatch.setattr(Repeats, "call", lambda _, run, /, *args, **kwargs: run(*args, **kwargs))
    assert len(repeated) >= 3
    assert short == events()


def test_blending_few_rows_leaves_the_peak_as_it_is(folders, monkeypatch):
    short = job_of(folders / "image", "96x96", vae_tiling=True).usage()
    monkeypatch.setattr(generation, "blend_few_rows", lambda *_: None)
    whole = job_of(folders / "image", "96x96", vae_tiling=True).usage()
    assert (short.allocated, short.reserved) == (whole.allocated, whole.reserved)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_weights_as_loaded_have_the_dtypes_that_from_pretrained_gives(folders, tmp_path, dtype):
    def dtypes(model):
        return {name: each.dtype for name, each in (*model.named_parameters(), *model.named_buffers())}

    real = on_the_cpu(folders / "video")
    for model in job_of(folders / "video").front_end._blueprint.models:
        real[model.name].save_pretrained(tmp_path / model.name)
        loaded = model.kind.from_pretrained(tmp_path / model.name, torch_dtype=dtype)
        assert dtypes(instantiate(model, dtype, as_loaded=True, on_host=False)) == dtypes(loaded)


def test_the_need_allows_for_the_layers_that_from_pretrained_keeps_in_fp32(folders):
    """transformers keeps T5's output projection in fp32 under fp16, and not under bf16."""
    fp16, bf16 = (job_of(folders / "video", CLIP, precision=each) for each in ("fp16", "bf16"))
    assert fp16.demand.state == bf16.demand.state
    assert fp16.worst_case.demand.state - bf16.changed(is_worst_case=True).demand.state == 512 * 2048 * 2
    assert own_replays(fp16).tensors >= own_replays(bf16).tensors + 2 * MIB


def test_a_denoiser_that_never_ran_is_a_doubt(folders, edited):
    assert not job_of(folders / "two-denoisers", CLIP).simulation.doubts
    (doubt,) = job_of(edited("two-denoisers", boundary_ratio=1e-9), CLIP).simulation.doubts
    assert "transformer_2 didn't run" in doubt


def test_weights_that_another_library_quantized_are_a_doubt(edited):
    folder = edited("image", "unet/config.json", quantization_config={"quant_method": "torchao"})
    verdict = (result := memest.estimate(folder, gpu="h100")).verdict
    assert (verdict.fits, verdict.unsure) == (False, True)
    assert "unet was saved with torchao" in result.doubts[0]


def test_a_pipeline_that_starts_from_an_image_is_given_one(folders):
    result = memest.estimate(folders / "image-to-image", "1x3x48x64")
    assert [(each.name, each.shape) for each in result.inputs] == [
        ("images", (1, 3, 48, 64)),
        ("image", (1, 3, 48, 64)),
    ]
    assert "encoder" in stages(result)


def test_a_size_that_the_pipeline_ignores_is_refused(folders):
    with pytest.raises(ShapeError, match="makes 1x3x32x32 when it is asked for 1x3x128x128"):
        memest.estimate(folders / "image-to-image", {"images": "128x128", "image": "32x32"})


@pytest.mark.parametrize("solve", ["batch", "size"])
def test_fit_picks_the_limit_of_the_verdict(folders, solve):
    settings = {"gpu": "h100", "memory": "1GiB"}
    pick = memest.fit(folders / "image", "256x256", solve=solve, **settings)
    shapes = [(pick.batch + more, 3, 256, 256) for more in (0, 1)]
    shapes = shapes if solve == "batch" else [(1, 3, pick.size + more, pick.size + more) for more in (0, 64)]
    jobs = [job_of(folders / "image", shape, **settings) for shape in shapes]
    assert [has_room(job) for job in jobs] == [True, False]


def test_a_job_that_does_not_fit_is_told_what_makes_it_fit(edited):
    folder = edited("image", "text_encoder/config.json", vocab_size=2_000_000)
    changes = [set(each.settings) for each in combinable_changes(job_of(folder))]
    assert all(each in changes for each in ({"vae_tiling"}, {"offload"}, {"quantize"}))
    room = {"gpu": "h100", "context": 0, "batch": 1, "inputs": "512x512", "allocator": "expandable-segments"}
    offloaded = memest.estimate(folder, offload="models", **room)
    result = memest.estimate(folder, memory=offloaded.verdict.needed, **room)
    assert not result.verdict.fits
    assert [(row.flags, row.reaches_goal) for row in result.advice] == [("--offload models", True)]


@pytest.mark.parametrize("settings", [{}, {"lora": 2, "checkpoint": "auto"}])
def test_the_program_that_verify_runs_works_on_real_tensors(folders, settings):
    job = job_of(folders / "image", "2x3x32x32", precision="fp32", **settings)
    program = native.loaded(native.saved(job.front_end.program(job.options)))
    program.device = "cpu"
    assert read_steps(program, None, Probe(lambda: Peaks(0, 0, 0)), lambda _: None, steps=1).failed_at is None
    assert all(each.is_cpu for each in program.model.parameters())
    assert program.is_training == bool(getattr(program, "optimizer", None) and program.optimizer.state)
