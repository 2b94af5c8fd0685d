"""Whole steps on the CPU, of the graph and of a module."""

import gc
import sys
from itertools import accumulate

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from memest.errors import MemestError, OptionError
from memest.from_torch.module.front_end import open_module
from memest.from_torch.real_gpu import Peaks
from memest.measure import native
from memest.measure.probe import Probe
from memest.measure.request import Place
from memest.measure.torch_pass import prepared, program_of, read_steps, run_steps
from tests.from_torch.cards import H100
from tests.measure.networks import UNet, images
from tests.measure.running import idle_probe, request_for

NETWORKS = "tests.measure.networks"
SETTINGS = [
    {},
    {"mode": "infer", "precision": "bf16"},
    {"precision": "amp-bf16", "optimizer": "sgd-momentum", "accumulate": True},
    {"precision": "amp-fp16", "optimizer": "none", "checkpoint": "block", "freeze": "stem"},
    {"ema": True, "memory_format": "channels-last", "attention": "eager"},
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


def events_of(request):
    probe = idle_probe()
    with prepared(program_of(request, "cpu", probe), probe) as step:
        return memory_events(step)


def levels_at_allocations(events):
    return [level for size, level in zip(events, accumulate(events)) if size > 0]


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


@pytest.mark.parametrize("checkpoint", [(), ("block",)])
def test_the_probed_step_allocates_and_frees_as_a_plain_loop_does(unet, checkpoint):
    module, (x,), target = UNet(), images(2), []
    optimizer = torch.optim.AdamW(module.parameters())
    if checkpoint:
        forward = module.block.forward
        module.block.forward = lambda x: torch.utils.checkpoint.checkpoint(forward, x, use_reentrant=False)

    def plain_step():
        module.zero_grad()
        y = module(x)
        target[:] = target or [torch.zeros_like(y)]
        loss = F.mse_loss(y, target[0])
        loss.backward()
        optimizer.step()
        del y, loss

    plain = memory_events(plain_step)
    probed = events_of(request_for(unet, f"{NETWORKS}:UNet", "mse", batch=2, checkpoint=checkpoint))
    assert len(plain) > 100 and [size for size in probed if size > 0] == [size for size in plain if size > 0]
    assert levels_at_allocations(probed) == levels_at_allocations(plain)


@pytest.mark.parametrize("settings", [{}, {"checkpoint": "block"}], ids=str)
def test_the_graph_peaks_as_its_module_does(unet, settings):
    def peak(module):
        return max(accumulate(events_of(request_for(unet, module, inputs="16x3x8x8", **settings))))

    assert peak(None) == pytest.approx(peak(f"{NETWORKS}:UNet"), rel=0.02)


def test_out_of_memory_is_a_result_with_its_place_and_size(unet):
    reading = run_steps(request_for(unet, f"{NETWORKS}:Greedy"), "cpu", idle_probe(), print)
    assert (reading.failed_at, reading.requested) == (Place("block.conv", "backward"), 3 << 29)


def test_a_local_class_on_the_meta_device_travels_and_stays_tied():
    class Tied(nn.Sequential):
        def __init__(self):
            super().__init__(nn.Linear(3, 3, device="meta"), nn.Linear(3, 3, device="meta"))
            self[1].weight = self[0].weight

    module = native.loaded(native.saved(Tied()))
    native.ProbeListener(idle_probe()).on_model(module)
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


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"freeze": "stem"}, "stem matches no module. Paths look like: layers"),
        ({"checkpoint": "layers"}, r"layers is a list of modules and is never called. Pass .*layers\.\*"),
    ],
)
def test_a_pattern_that_the_module_cannot_follow_is_refused(unet, settings, message):
    module = nn.Module()
    module.layers = nn.ModuleList([nn.Linear(2, 2)])
    with pytest.raises(OptionError, match=message):
        run_steps(request_for(unet, native.saved(module), **settings), "cpu", idle_probe(), print)


NET = """
import argparse
from tests.from_torch.cards import H100
from tests.measure.networks import UNet

argparse.ArgumentParser().parse_args()

class Net(UNet):
    def forward(self, x):
        import {neighbour}
        return super().forward(x)
"""


@pytest.mark.parametrize("name", ["my nets/u-net.py:Net", "memest_test_unet:Net()"])
def test_a_factory_is_loaded_as_for_an_estimate(unet, name, tmp_path, monkeypatch):
    """With a file, and in the program that a front end sends to a process that has never imported the factory."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [each for each in sys.path if each not in ("", ".")])
    path = tmp_path / (name.partition(":")[0].removesuffix(".py") + ".py")
    path.parent.mkdir(exist_ok=True)
    path.write_text(NET.format(neighbour="memest_test_sibling"))
    path.with_name("memest_test_sibling.py").touch()

    def forget():
        for module in ("memest_test_unet", "memest_test_sibling"):
            sys.modules.pop(module, None)

    reading = run_steps(request_for(unet, name), "cpu", counting_probe(), print)
    assert Place("block.conv", "backward") in reading.by_place

    front_end, options = open_module(name, "2x3x8x8", {})
    saved = native.saved(front_end.program(options))
    forget()
    program = native.loaded(saved)
    with program.running():
        assert program.build()(*images(2)).shape == (2, 5, 8, 8)
    forget()


def test_a_traced_program_is_followed_by_the_paths_of_its_trace():
    pytest.importorskip("peft")
    with torch.device("meta"):
        module = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 3))
    front_end, options = open_module(module, "2x4", {"lora": 2, "lora_targets": "0", "mode": "train"})
    program = native.loaded(native.saved(front_end.program(options)))
    program.device, program.make_batch = "cpu", lambda: ((torch.ones(2, 4),), {})
    reading = read_steps(program, None, counting_probe(), print)
    traced = {row.module for row in front_end.simulate(options, H100).layers}
    assert "0.lora_A.default" in traced and traced <= {layer for layer, _ in reading.by_place}
    assert {phase for layer, phase in reading.by_place if layer is None} == {"forward", "loss", "backward", "optimizer"}
