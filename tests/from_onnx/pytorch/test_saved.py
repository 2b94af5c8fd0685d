"""What each operator keeps for backward, against real autograd, wherever the CPU and CUDA agree."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import memest
from tests.measure.networks import trained
from tests.measure.running import export


class After(nn.Module):
    """A function of a trained convolution's output. The sum after it makes it save nothing by being last."""

    def __init__(self, function):
        super().__init__()
        self.conv, self.function = nn.Conv2d(3, 8, 1), function

    def forward(self, x):
        return self.function(self.conv(x)) + 1


def heads(x):
    return x.flatten(2).unflatten(2, (6, 6)).transpose(1, 2)


def written_out_rms_norm(x):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)


def written_out_gelu(x):
    return 0.5 * x * (1 + torch.tanh(0.7978845608 * (x + 0.044715 * x.pow(3))))


FUNCTIONS = {
    **{kind.__name__: kind() for kind in (nn.ReLU, nn.ReLU6, nn.Sigmoid, nn.Tanh, nn.GELU, nn.SiLU, nn.Mish, nn.ELU)},
    **{kind.__name__: kind() for kind in (nn.LeakyReLU, nn.Hardswish, nn.Hardsigmoid, nn.Softplus, nn.PReLU)},
    **{f.__name__: f for f in (torch.exp, torch.log, torch.sqrt, torch.rsqrt, torch.erf, torch.abs, torch.neg)},
    **{f.__name__: f for f in (torch.sin, torch.reciprocal, written_out_rms_norm, written_out_gelu)},
    "tanh gelu": nn.GELU("tanh"),
    "softmax": nn.Softmax(-1),
    "log softmax": nn.LogSoftmax(1),
    "power": lambda x: x**3,
    "product": lambda x: x.exp() * (x + 1),
    "quotient": lambda x: (x + 1) / (x + 2),
    "difference": lambda x: x.exp() - x,
    "maximum": lambda x: torch.maximum(x + 1, x + 2),
    "where": lambda x: torch.where(x > 0, x, x + 1),
    "max pool": nn.MaxPool2d(2),
    "average pool": nn.AvgPool2d(2),
    "global pool": nn.AdaptiveAvgPool2d(1),
    "upsample": nn.Upsample(scale_factor=2, mode="bilinear"),
    "pixel shuffle": nn.PixelShuffle(2),
    "zero pad": nn.ZeroPad2d(1),
    "reflect": nn.ReflectionPad2d(1),
    "concatenate": lambda x: torch.cat([x, x.exp()], 1),
    "slice keeps its base": lambda x: x[:, :2].sin(),
    "roll": lambda x: x.roll(2, 2).sin(),
    "convolution": nn.Conv2d(8, 4, 3, groups=2),
    "transposed convolution": nn.ConvTranspose2d(8, 4, 2, 2),
    "linear": nn.Linear(6, 5),
    "linear of a transpose": nn.Sequential(nn.Flatten(2), nn.Linear(36, 5)),
    "batch norm": nn.BatchNorm2d(8),
    "layer norm": nn.LayerNorm(6),
    "group norm": nn.GroupNorm(2, 8),
    "split heads are copied": lambda x: heads(x) @ heads(x + 1).transpose(2, 3),
    "whole heads are not": lambda x: x @ (x + 1).transpose(2, 3),
}


def saved_by_autograd(module, x):
    storages, own = {}, {t.untyped_storage().data_ptr() for t in (*module.parameters(), *module.buffers())}

    def note(tensor):
        if tensor.dim() and tensor.untyped_storage().data_ptr() not in own:
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        module(x)
    return sum(storage.nbytes() for storage in storages.values())


def saved_by_memest(module, x, **settings):
    return memest.estimate(export(module, (x,), "train"), x.shape, dropout=False, **settings).totals.saved


@pytest.mark.parametrize("name", FUNCTIONS)
def test_operator(name):
    module, x = trained(After(FUNCTIONS[name])), torch.rand(2, 3, 6, 6)
    assert saved_by_memest(module, x, inplace=False) == saved_by_autograd(module, x)


@pytest.mark.parametrize("kind", [nn.ReLU, nn.ReLU6, nn.SiLU, nn.Hardswish, nn.LeakyReLU, nn.ELU])
def test_in_place_activation(kind):
    module, x = After(nn.Sequential(kind(inplace=True), nn.Conv2d(8, 2, 1))), torch.rand(2, 3, 6, 6)
    assert saved_by_memest(module, x, inplace=True) == saved_by_autograd(module, x)


@pytest.mark.parametrize("frozen", ["0", "2", "4", "[02]"])
def test_frozen_layers(frozen):
    layers = (nn.Conv2d(3, 8, 1), nn.Tanh(), nn.Conv2d(8, 8, 1), nn.GELU(), nn.Linear(6, 6), nn.GELU(), nn.Linear(6, 2))
    module, x = nn.Sequential(*layers), torch.rand(2, 3, 6, 6)
    estimated = saved_by_memest(module, x, freeze=frozen)
    for index in frozen.strip("[]"):
        module[int(index)].requires_grad_(False)
    assert estimated == saved_by_autograd(module, x)


def test_dropout_keeps_a_byte_for_each_element():
    """The CPU keeps a float, so this is derived from CUDA's native_dropout."""
    x = torch.rand(2, 3, 6, 6)
    assert saved_by_memest(After(nn.Dropout()), x) == x.nbytes + 2 * 8 * 6 * 6


def test_fused_attention_keeps_no_score_matrix():
    class Attend(nn.Linear):
        def forward(self, x):
            return F.scaled_dot_product_attention(*[super().forward(x)] * 3)

    x = torch.rand(2, 3, 64, 8)
    assert saved_by_memest(Attend(8, 8), x) == saved_by_autograd(Attend(8, 8), x)
    assert saved_by_memest(Attend(8, 8), x, attention="eager") > 2 * 3 * 64 * 64 * 4
