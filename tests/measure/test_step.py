"""Whole steps on the CPU, of the graph and of a module."""

import gc
from dataclasses import replace

import pytest
import torch
from torch import nn

from memest.errors import MemestError, OptionError
from memest.from_torch.real_gpu import Peaks
from memest.measure import native
from memest.measure.probe import Probe
from memest.measure.request import Arguments, Place
from memest.measure.step import MeasuredStep
from memest.measure.torch_pass import prepare, run_steps
from memest.options import Options
from tests.measure.networks import UNet, images
from tests.measure.running import idle_probe, request_for

NETWORKS = "tests.measure.networks"
SETTINGS = [
    {},
    {"mode": "infer", "precision": "bf16"},
    {"precision": "amp-bf16", "optimizer": "sgd-momentum", "accumulate": True},
    {"precision": "amp-fp16", "optimizer": "none", "checkpoint": "block", "freeze": "stem"},
]


def counting_probe():
    return Probe(lambda: Peaks(1, 1, 1))


def memory_events(step):
    """The bytes of every allocation and free in two steps."""
    gc.collect()  # or an earlier test's tensors may be freed meanwhile
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        step()
        step()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return [event.nbytes() for event in events if event.name() == "[memory]"]


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
@pytest.mark.parametrize("module", [None, f"{NETWORKS}:Answers"])
def test_three_steps_visit_the_layers_in_each_phase(unet, module, settings):
    request, lines = request_for(unet, module, "cross-entropy", batch=2, **settings), []
    reading = run_steps(request, "cpu", counting_probe(), lines.append)
    assert lines[-3:] == ["Step 1 of 3", "Step 2 of 3", "Step 3 of 3"] and reading.failed_at is None

    def phases_of(path):
        index = next(index for index, layer in enumerate(request.network.layers) if layer.module == path)
        return {phase for layer, phase in reading.by_place if layer == (path if module else index)}

    trains = "mode" not in settings
    assert phases_of("block.conv") == ({"forward", "backward"} if trains else {"forward"})
    assert ("backward" in phases_of("stem.0")) == (trains and "freeze" not in settings)


@pytest.mark.parametrize("checkpoint", [False, True])
def test_watching_a_module_changes_no_allocation_and_no_lifetime(checkpoint):
    def events(watched):
        module, probe, options = UNet(), idle_probe(), Options(mode="train", checkpoint=("block",) * checkpoint)
        if watched:
            native.set_up(module, options, torch.device("cpu"), probe)
        elif checkpoint:
            forward = module.block.forward
            module.block.forward = lambda x: torch.utils.checkpoint.checkpoint(forward, x, use_reentrant=False)
        step = MeasuredStep(module, Arguments(images(2), {}), options, "mse", "cpu", probe)
        return memory_events(step)

    plain = events(watched=False)
    assert len(plain) > 100 and events(watched=True) == plain


@pytest.mark.parametrize("settings", [{}, {"checkpoint": "block"}], ids=str)
def test_the_graph_peaks_as_its_module_does(unet, settings):
    def peak(module):
        step = prepare(request_for(unet, module, inputs="16x3x8x8", **settings), "cpu", idle_probe())
        return torch.tensor(memory_events(step)).cumsum(0).max().item()

    assert peak(None) == pytest.approx(peak(f"{NETWORKS}:UNet"), rel=0.02)


def test_an_overflow_under_the_grad_scaler_still_makes_the_optimizers_state():
    module, x = nn.Linear(2, 2), torch.full((2, 2), torch.inf)
    step = MeasuredStep(module, Arguments((x,), {}), Options(precision="amp-fp16"), "mean", "cpu", idle_probe())
    step()
    assert not module.weight.isfinite().any()  # a skipped step would have left it alone


def test_out_of_memory_is_a_result_with_its_place_and_size(unet):
    reading = run_steps(request_for(unet, f"{NETWORKS}:Greedy"), "cpu", idle_probe(), print)
    assert (reading.failed_at, reading.requested) == (Place("block.conv", "backward"), 3 << 29)


def test_a_local_class_on_the_meta_device_travels_and_stays_tied():
    class Tied(nn.Sequential):
        def __init__(self):
            super().__init__(nn.Linear(3, 3, device="meta"), nn.Linear(3, 3, device="meta"))
            self[1].weight = self[0].weight

    module = native.set_up(native.build(native.saved(Tied())), Options(), torch.device("cpu"), idle_probe())
    assert module[0].weight is module[1].weight and module(torch.ones(3)).isfinite().all()


@pytest.mark.parametrize(
    ("module", "message"),
    [
        ("no_such_package:net", "no module no_such_package"),
        (f"{NETWORKS}:absent", "has no absent"),
        ("builtins:dict", "gives a dict"),
        (f"{NETWORKS}:Block", "failed in forward at conv with RuntimeError.*takes the graph's inputs"),
    ],
)
def test_a_wrong_module_gets_its_cause(unet, module, message):
    with pytest.raises(MemestError, match=message):
        run_steps(request_for(unet, module), "cpu", idle_probe(), print)


def test_a_pattern_that_the_module_lacks_is_refused(unet):
    request = replace(request_for(unet, freeze="stem"), module=f"{NETWORKS}:Block")
    with pytest.raises(OptionError, match="'stem' matches the graph but nothing in the module"):
        prepare(request, "cpu", idle_probe())
