"""The loss that is chosen for a network is the same whether it comes as a module or as a file."""

import pytest
import torch
from torch import nn

import memest
from tests.measure.running import export

IMAGES, SEQUENCES = (2, 4, 8, 8), (2, 6, 4)
NETWORKS = {
    "autoencoder": (lambda: [nn.Conv2d(4, 8, 2, 2), nn.ConvTranspose2d(8, 4, 2, 2)], IMAGES, "mse"),
    "RGB generator": (lambda: [nn.Conv2d(4, 3, 1), nn.Tanh()], IMAGES, "mse"),
    "segmenter": (lambda: [nn.Conv2d(4, 5, 2, 2), nn.Upsample(scale_factor=2)], IMAGES, "cross-entropy"),
    "backbone": (lambda: [nn.Conv2d(4, 8, 1), nn.ReLU()], IMAGES, "mean"),
    "classifier": (lambda: [nn.Flatten(), nn.Linear(256, 9), nn.Sigmoid()], IMAGES, "cross-entropy"),
    "regressor": (lambda: [nn.Flatten(), nn.Linear(256, 1)], IMAGES, "mse"),
    "tagger": (lambda: [nn.Linear(4, 9), nn.LogSoftmax(-1)], SEQUENCES, "cross-entropy"),
    "encoder": (lambda: [nn.Linear(4, 8), nn.LayerNorm(8)], SEQUENCES, "mean"),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_a_module_and_its_file_get_the_same_loss(name):
    layers, shape, expected = NETWORKS[name]
    module, x = nn.Sequential(*layers()), torch.zeros(shape)
    as_module = memest.estimate(module, x, gpu="h100")
    as_file = memest.estimate(export(module, (x,), "train"), batch=shape[0], gpu="h100")
    assert (as_module.step.loss, as_file.step.loss) == (expected, expected)
