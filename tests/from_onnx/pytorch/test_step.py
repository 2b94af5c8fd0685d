"""Whole steps: what must hold of any timeline, and what the options change."""

import warnings

import pytest
from onnx import numpy_helper, parser
from onnx.backend.test.loader import load_model_tests

import memest
from memest.from_onnx.front_end import OnnxFrontEnd
from memest.from_onnx.model import load
from memest.options import Options
from memest.planning.job import Job
from tests.models import MIB, example

SHAPES = {"resnet50": "4x3x64x64", "unet": "2x3x64x64", "transformer": "2x64", "vgg16": "2x3x224x224"}


def estimate(name, **settings):
    return memest.estimate(example(name), SHAPES[name], **settings)


@pytest.mark.parametrize("name", SHAPES)
@pytest.mark.parametrize(
    "settings", [{}, {"precision": "amp-fp16"}, {"mode": "infer"}, {"checkpoint": "*.?"}, {"accumulate": True}]
)
def test_no_activation_outlives_a_step(name, settings):
    """A backward function that closed over a tensor would keep it."""
    timeline = Job.of(OnnxFrontEnd(load(example(name))), Options.of(SHAPES[name], **settings)).simulation.timeline
    live = set()
    for allocates, buffer, _, _ in timeline.steps[0]:
        (live.add if allocates else live.discard)(buffer)
    assert not [buffer for buffer in live if buffer.kind == "activations"]


@pytest.mark.parametrize("name", SHAPES)
def test_the_figures_add_up(name):
    result = estimate(name)
    peak = result.peak
    assert sum(peak.breakdown.values()) == peak.allocated <= peak.reserved < peak.process
    assert peak.allocated == max(moment.allocated for moment in result.moments)


def test_weights_and_state_follow_the_published_parameter_count():
    parameters = 138_357_544 * 4  # torchvision's VGG-16
    for optimizer, copies in {"adamw": 2, "adam": 2, "sgd-momentum": 1, "sgd": 0, "none": 0}.items():
        totals = estimate("vgg16", optimizer=optimizer).totals
        assert (totals.weights, totals.optimizer) == (parameters, copies * parameters)
    assert estimate("vgg16", precision="bf16").totals.weights == parameters // 2


def test_per_sample_predicts_the_next_batch():
    at = {batch: memest.estimate(example("resnet50"), batch=batch) for batch in (64, 96)}
    assert at[64].peak.allocated + 32 * at[64].per_sample == pytest.approx(at[96].peak.allocated, rel=0.01)


@pytest.mark.parametrize(
    ("gpu", "version", "kept"),
    [("h100", "2.11", 33 * MIB), ("h100", "2.14", 32 * MIB), ("a100", "2.14", 8_519_680), ("h100", "2.15", 0)],
)
def test_the_cublas_workspace_follows_the_card_and_the_version(gpu, version, kept):
    job = Job.of(
        OnnxFrontEnd(load(example("transformer"))), Options.of("1x8", mode="infer", gpu=gpu, torch_version=version)
    )
    events = job.simulation.timeline.steps[0]
    never_freed = {buffer for allocates, buffer, *_ in events if allocates} - {b for a, b, *_ in events if not a}
    assert sum(buffer.size for buffer in never_freed) == kept


def test_says_what_was_not_measured():
    def caveat(**settings):
        return next(line for line in estimate("unet", **settings).assumptions if "workspaces were measured" in line)

    assert "not measured" not in caveat(gpu="h100", torch_version="2.11")
    assert "RTX 4090" in caveat(gpu="rtx4090", torch_version="2.11")
    assert "torch 2.14" in caveat(gpu="h100")
    assert any("bfloat16" in line for line in estimate("unet", gpu="t4", precision="amp-bf16").warnings)


@pytest.mark.parametrize("flag", ["freeze", "checkpoint"])
def test_a_pattern_that_matches_nothing_is_refused_with_paths_that_do(flag):
    with pytest.raises(memest.OptionError, match=rf"{flag}.*conv3.? matches no module.*layer1\.0\.conv3"):
        estimate("resnet50", **{flag: "conv3"})


def test_freezing_everything_is_refused():
    with pytest.raises(memest.OptionError, match="nothing to train"):
        estimate("resnet50", freeze="*")


def test_a_graph_without_parameters_is_estimated_for_inference():
    text = '<ir_version: 10, opset_import: ["" : 20]> g (float[N,256] x) => (float[N,256] y) { y = Relu(x) }'
    result = memest.estimate(parser.parse_model(text), batch=4)
    assert (result.step.mode, result.peak.allocated, result.per_sample) == ("infer", 2 * 4096, 2 * 1024)
    assert any("can't be trained" in line for line in result.assumptions)


def test_every_onnx_operator_case_is_estimated_or_refused():
    """With its later inputs stored, so that they are weights and settings."""
    with warnings.catch_warnings(action="ignore"):
        cases = [case for case in load_model_tests(kind="node") if "expanded" not in case.name]
    estimated = 0
    for case in cases[::3]:
        model = type(case.model)()
        model.CopyFrom(case.model)
        for declared, value in list(zip(model.graph.input, case.data_sets[0][0]))[1:]:
            if hasattr(value, "ndim"):
                model.graph.initializer.append(numpy_helper.from_array(value, declared.name))
        try:
            result = memest.estimate(model)
        except memest.MemestError:
            continue
        assert sum(result.peak.breakdown.values()) == result.peak.allocated, case.name
        estimated += 1
    assert estimated > 0.9 * len(cases[::3])
