"""Both exporters write out the gates of nn.LSTMCell and nn.GRUCell. The file must act as its module does."""

import functools

import pytest
import torch
from torch import nn

import memest
from tests.measure.networks import trained
from tests.measure.running import export, network_of, run_in_torch

EXAMPLE = torch.rand(2, 6, 64)


class Decoder(nn.Module):
    def __init__(self, kind, bias):
        super().__init__()
        self.cell, self.last = kind(64, 512, bias), nn.Linear(512, 8)

    def forward(self, x):
        state, results = None, []
        for step in x.unbind(1):
            state = self.cell(step, state)
            results.append(self.last(state[0] if isinstance(state, tuple) else state))
        return torch.stack(results, 1)


@functools.cache
def module_and_export(kind, flavour, bias):
    module = trained(Decoder(kind, bias))
    return module, export(module, (EXAMPLE,), flavour)


cases = pytest.mark.parametrize("flavour, bias", [("dynamo", True), ("dynamo", False), ("script", True)])
kinds = pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell])


@cases
@kinds
@pytest.mark.parametrize("precision", ["fp32", "amp-bf16"])
def test_the_training_peak_is_that_of_the_module(kind, flavour, bias, precision):
    settings = {"batch": 1 << 14, "mode": "train", "precision": precision, "loss": "mean", "gpu": "h100"}
    module, exported = module_and_export(kind, flavour, bias)
    traced = memest.estimate(module, EXAMPLE, **settings).peak.allocated
    assert memest.estimate(exported, **settings).peak.allocated == pytest.approx(traced, rel=0.02)


@cases
@kinds
def test_verify_runs_the_same_cell(kind, flavour, bias):
    module, exported = module_and_export(kind, flavour, bias)
    assert [layer.op for layer in network_of(exported, batch=2)[0].layers].count(kind.__name__) == EXAMPLE.shape[1]
    found = run_in_torch(exported, {"x0": EXAMPLE.numpy()})[0]
    assert found == pytest.approx(module(EXAMPLE).detach().numpy(), abs=1e-4)
