"""The default exporter writes out each step of an nn.RNN. Its file must give the peak of the module all the same."""

import functools

import pytest
import torch
from torch import nn

import memest
from tests.measure.networks import trained
from tests.measure.running import export, network_of, run_in_torch

STEPS, WIDTH = 3, 256


class OwnRnn(nn.RNN):
    pass


class Reader(nn.Module):
    def __init__(self, use, kind=nn.RNN, **settings):
        super().__init__()
        self.use, self.first, self.rnn = use, nn.Linear(WIDTH, WIDTH), kind(WIDTH, WIDTH, batch_first=True, **settings)

    def forward(self, x):
        return self.use(self.rnn, self.first(x)).sigmoid()


def outputs(rnn, x):
    return rnn(x)[0]


CASES = {
    "one layer": lambda: Reader(outputs),
    "stacked, both ways": lambda: Reader(outputs, num_layers=2, bidirectional=True, nonlinearity="relu"),
    "final states": lambda: Reader(lambda rnn, x: rnn(x)[1].transpose(0, 1), num_layers=3, bias=False),
    "a given state": lambda: Reader(lambda rnn, x: rnn(x, x.transpose(0, 1).contiguous())[0], num_layers=STEPS),
    "called twice": lambda: Reader(lambda rnn, x: rnn(rnn(x)[0])[0]),
    "a subclass": lambda: Reader(outputs, OwnRnn),
}


@functools.cache
def module_and_export(name, flavour="dynamo"):
    module = trained(CASES[name]())
    return module, export(module, (torch.rand(2, STEPS, WIDTH),), flavour)


@pytest.mark.parametrize("mode", ["train", "infer"])
@pytest.mark.parametrize("name, flavour", [*((name, "dynamo") for name in CASES), ("one layer", "static")])
def test_the_peak_is_that_of_the_module(name, flavour, mode):
    settings = {"batch": 1 << 15, "mode": mode, "loss": "mean", "gpu": "h100"}
    module, exported = module_and_export(name, flavour)
    traced = memest.estimate(module, torch.rand(2, STEPS, WIDTH), **settings).peak.allocated
    result = memest.estimate(exported, **settings)
    assert result.peak.allocated == pytest.approx(traced, rel=0.05) and not result.doubts


@pytest.mark.parametrize("name", CASES)
def test_it_has_the_weights_of_the_module_and_verify_can_run_it(name):
    module, exported = module_and_export(name)
    network, _ = network_of(exported, batch=2)
    weights = [network.tensors[name].bytes for name, role in network.roles.items() if role == "parameter"]
    assert sum(weights) == sum(weight.nbytes for weight in module.parameters())
    x = torch.rand(2, STEPS, WIDTH)
    assert run_in_torch(exported, {"x0": x.numpy()})[0].shape == module(x).shape


def test_steps_that_name_no_weight_are_a_doubt():
    exported = export(trained(CASES["one layer"]()), (torch.rand(2, STEPS, WIDTH),), "dynamo")
    for entry in (entry for node in exported.graph.node for entry in node.metadata_props):
        entry.value = entry.value.replace("weight_ih", "w")
    result = memest.estimate(exported, batch=2, gpu="h100")
    assert "steps of an RNN (rnn)" in result.doubts[0] and not result.verdict.fits
