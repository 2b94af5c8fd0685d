"""What the parent asks of the child, and what it makes of the answer. The GPU and the child are stand-ins."""

import io
from dataclasses import replace
from importlib import metadata

import pytest
import torch

import memest
from memest.errors import MeasureError, OptionError
from memest.hardware.select import Choice, choose_gpu
from memest.measure import launch, onnxruntime_pass
from memest.measure.request import Place, Reading
from memest.planning import job as job_module
from memest.report import render
from memest.result import OutOfMemory
from memest.units import GIB, MIB

LIVE = replace(choose_gpu("h100").gpu, index=0, uuid="GPU-1234")


class Child:
    reading = Reading(100 * MIB, 120 * MIB, 800 * MIB, Place(0, "backward"), "torch 2.11")

    def __call__(self, function, arguments, job, progress, has_code=True):
        self.arguments, self.environment = arguments, launch.environment(job)
        return self.reading


@pytest.fixture
def child(monkeypatch):
    for home in (job_module, launch):
        monkeypatch.setattr(home, "choose_gpu", lambda spec: choose_gpu(spec) if spec else Choice(LIVE, ()))
    monkeypatch.setattr(launch, "_run_protected", stand_in := Child())
    return stand_in


def test_errors_are_of_the_estimate_against_the_measurement(unet, child):
    child.reading = replace(child.reading, by_place={Place(0, "forward"): 1, Place(0, "backward"): GIB})
    result = memest.verify(unet, batch=2, tolerance="1%")
    assert result.errors["allocated"] == result.peak.allocated / (100 * MIB) - 1
    assert not result.passed and result.source == "graph" and result.measured.layer == result.layers[0].name
    assert [(check.phase, check.measured) for check in result.layer_checks] == [("backward", GIB), ("forward", 1)]
    assert any("shares the estimate's guesses" in line and "module=" in line for line in result.assumptions)

    child.reading = replace(child.reading, allocated=round(result.peak.allocated * 1.009))
    assert memest.verify(unet, batch=2, tolerance="1%").passed


def test_the_options_reach_the_child(unet, child, monkeypatch):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "max_split_size_mb:64")
    monkeypatch.setattr(metadata, "version", lambda _: "2.12.1+cu130")
    settings = {"memory": "6GiB", "context": "1GiB", "workspace_limit": "64MiB", "allocator": "expandable-segments"}
    result = memest.verify(unet, module="./nets/unet.py:build", **settings)
    (request,) = child.arguments
    assert (request.cap, request.options.torch_version, request.module) == (5 * GIB, (2, 12), "./nets/unet.py:build")
    assert child.environment["CUDA_VISIBLE_DEVICES"] == "GPU-1234" and child.environment["CUDNN_CONV_WSCAP_DBG"] == "64"
    assert child.environment["PYTORCH_CUDA_ALLOC_CONF"] == "max_split_size_mb:64,expandable_segments:True"
    assert "no workspace limit" in result.warnings[-1]


def test_a_module_is_matched_by_its_paths(unet, child):
    child.reading = replace(child.reading, by_place={Place("block.conv", "forward"): 1, Place("other", "forward"): 1})
    result = memest.verify(unet, module="nets:unet")
    assert result.source == "module" and [check.name for check in result.layer_checks] == ["block.conv"]


def test_an_unread_process_is_said_to_be(unet, child):
    child.reading = replace(child.reading, process=None)
    result = memest.verify(unet)
    assert "process" not in result.errors and "NVML" in result.warnings[-1] and "not read" in render(result, "table")


def test_what_cannot_fit_is_announced_and_then_located(unet, child):
    child.reading = replace(child.reading, failed_at=Place(0, "forward"), requested=GIB)
    result = memest.verify(unet, batch=10**6, memory="2GiB", progress=(lines := []).append)
    assert "can't fit" in lines[0] and not result.passed and not result.errors
    assert result.out_of_memory == OutOfMemory(result.layers[0].name, "forward", GIB)


@pytest.mark.parametrize(
    ("failed_at", "memory", "confirmed"),
    [(None, 4, True), (Place(0, "forward"), 4, False), (Place(0, "forward"), 100, None)],
)
def test_a_pick_runs_under_its_budget(unet, child, failed_at, memory, confirmed):
    child.reading = replace(child.reading, failed_at=failed_at)
    result = memest.fit(unet, memory=memory * GIB, context="1GiB", max_batch=9, verify=True)
    (request,) = child.arguments
    assert (result.confirmed, request.cap, request.network.graph.batch) == (confirmed, (memory - 1) * GIB, 9)
    assert any(f"ran on the {LIVE.name}" in line for line in (*result.assumptions, *result.warnings))


def test_onnxruntime_gets_the_file_its_shapes_and_the_limit(unet, child):
    child.reading = replace(child.reading, fullest=Place("node", "forward"))
    result = memest.verify(unet, batch=3, runtime="onnxruntime", memory="3GiB", context="1GiB")
    assert child.arguments[1:] == ({"x0": (3, 3, 8, 8)}, {}, "next-power-of-two", 2 * GIB)
    assert (result.source, result.measured.layer) == ("onnxruntime", "node")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"runtime": "keep-all"}, 'runtime="torch"'),
        ({"runtime": "onnxruntime", "module": "nets:unet"}, "runs a file, not a module"),
        ({"module": "nets.unet"}, "is not package.module:factory"),
    ],
)
def test_what_no_pass_can_follow_is_refused(unet, settings, message):
    with pytest.raises(OptionError, match=message):
        memest.verify(unet, **settings)


def test_without_torch_or_a_gpu_it_says_what_to_do(unet, monkeypatch):
    def absent(name):
        raise metadata.PackageNotFoundError(name)

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(metadata, "version", absent)
    with pytest.raises(MeasureError, match=r'pip install "torch>=2.11".*No NVIDIA GPU'):
        memest.verify(unet)


def test_what_onnxruntime_read_becomes_a_reading(monkeypatch):
    nodes = [{"name": name, "peak": peak} for name, peak in (("conv", 5), ("pool", 9), ("head", 9))]
    refusal = {"node": "head", "phase": "forward", "requested": 7}
    found = {"allocated": 9, "reserved": 16, "process": None, "nodes": nodes, "out_of_memory": refusal}
    monkeypatch.setattr(onnxruntime_pass, "measure", lambda *_, **__: found | {"versions": {"onnxruntime": "1.30"}})
    reading = launch.on_onnxruntime("model.onnx", {}, {}, "next-power-of-two", None, print)
    assert reading == Reading(
        9, 16, None, Place("pool", "forward"), "onnxruntime 1.30", {}, Place("head", "forward"), 7
    )


def test_a_traced_module_sends_its_own_program(child):
    child.reading = replace(child.reading, by_place={Place("0", "forward"): 1})
    result = memest.verify(torch.nn.Sequential(torch.nn.Linear(8, 4)), "5x8", optimizer="rmsprop")
    program = torch.load(io.BytesIO(child.arguments[0]), weights_only=False)
    assert program.options.optimizer == "rmsprop" and program.build()[0].weight.shape == (4, 8)
    assert result.source == "module" and [check.name for check in result.layer_checks] == ["0"]
