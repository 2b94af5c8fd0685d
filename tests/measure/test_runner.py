"""The layers, run as torch operators, compute what ONNX Runtime makes of the file."""

import copy
from pathlib import Path

import numpy as np
import pytest
import torch

from memest.measure.runner import Runner
from memest.measure.values import Values
from tests.measure.networks import Sequences, UNet, images, tokens, trained
from tests.measure.running import export, idle_probe, network_of, run_in_onnxruntime, run_in_torch

MODELS = sorted((Path(__file__).parents[2] / "models").glob("*.onnx"))


def feed_of(example):
    return {f"x{index}": x.numpy() for index, x in enumerate(example)}


@pytest.mark.parametrize("flavour", ["train", "script", "dynamo", "static"])
@pytest.mark.parametrize("family", ["unet", "sequences"])
def test_outputs_equal_onnxruntime(family, flavour):
    make = images if family == "unet" else tokens
    module = trained(UNet() if family == "unet" else Sequences(fused_gqa=flavour in ("dynamo", "static")))
    example = make(1 if flavour == "static" else 2)
    # ONNX Runtime would drop values and use the batch's statistics in a training export, so it gets its twin.
    twin = export(module, example, "script") if flavour == "train" else None
    proto = export(copy.deepcopy(module), example, flavour)
    (expected,) = run_in_onnxruntime(twin or proto, feed_of(example))
    np.testing.assert_allclose(run_in_torch(proto, feed_of(example))[0], expected, rtol=1e-3, atol=1e-4)

    other_batch = make(3)
    with torch.no_grad():
        native = module.eval()(*other_batch)
    np.testing.assert_allclose(run_in_torch(proto, feed_of(other_batch))[0], native, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("checkpoint", [None, "block"])
def test_gradients_equal_the_modules(checkpoint):
    module, (x,) = trained(UNet()), images(2)
    module.head[0].p = 0.0
    proto = export(copy.deepcopy(module), (x,), "train")
    network, options = network_of(proto, batch=2, checkpoint=checkpoint, freeze="head")
    runner = Runner(network, options, torch.device("cpu"), idle_probe())
    runner(x)[0].square().mean().backward()
    module(x).square().mean().backward()
    *learning, head_weight, head_bias = runner.parameters()
    assert head_weight.grad is None and head_bias.grad is None
    for ours, theirs in zip(learning, list(module.parameters())[:-2], strict=True):
        torch.testing.assert_close(ours.grad.view_as(theirs), theirs.grad, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("path", MODELS, ids=lambda path: path.stem)
def test_every_example_trains_without_its_weights(path):
    network, options = network_of(path, "2x16" if path.stem == "transformer" else None)
    device = torch.device("meta")
    runner = Runner(network, options, device, idle_probe())
    (y,) = runner(*(Values(network, {}).input(name, device) for name in network.graph.inputs))
    y.mean().backward()
    assert y.shape == network.tensors[network.graph.outputs[0]].shape
    assert all(weight.grad is not None for weight in runner.parameters())


def test_made_up_weights_keep_the_pass_finite():
    network, options = network_of(MODELS[0].with_name("unet.onnx"), "2x3x16x16")
    runner = Runner(network, options, torch.device("cpu"), idle_probe())
    assert runner.eval()(torch.randn(2, 3, 16, 16))[0].isfinite().all()
