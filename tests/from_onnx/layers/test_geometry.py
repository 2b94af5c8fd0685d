"""Receptive fields, against the pixels that autograd finds an output to depend on."""

import pytest
import torch
from torch import nn

import memest
from tests.measure.running import export
from tests.models import example


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.pool = nn.Conv2d(1, 2, 5, 2, 2), nn.AvgPool2d(2)
        self.narrow, self.wide = nn.Conv2d(2, 2, 1), nn.Conv2d(2, 2, 3, padding=3, dilation=3)

    def forward(self, x):
        x = self.stem(x)
        return self.pool(self.narrow(x) + self.wide(x))


@pytest.mark.parametrize("module", [Branches(), nn.Sequential(nn.Conv2d(1, 2, 4, 3), nn.Conv2d(2, 2, 3, 1, 1))])
def test_size_offset_and_stride(module):
    x, at = torch.rand(1, 1, 64, 64, requires_grad=True), 6
    module(x)[0, 0, at, at].backward()
    first, *_, last = (x.grad[0, 0].abs().sum(0).nonzero().flatten() + 1).tolist()
    window = memest.estimate(export(module, (x,), "script")).layers[-1].window
    assert window.field_size[1] == last - first + 1
    assert window.field_offset[1] + at * window.field_stride[1] == (first + last) / 2


def test_vgg16_pool5():
    window = memest.estimate(example("vgg16_trunk")).layers[-1].window
    assert (window.field_size, window.field_stride) == ((212, 212), (32, 32))
