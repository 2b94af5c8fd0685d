"""An export must give the peak of the module that it came from, which is run by PyTorch itself on the pretend GPU."""

import functools
import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import memest
from tests.measure.networks import trained
from tests.measure.running import export

WIDTH = 64
TOKENS, IMAGE = (128, WIDTH), (WIDTH, 32, 32)


class Formula(nn.Module):
    """Two layers around a function, which may use a weight of its own."""

    def __init__(self, function, layer, weight_shape):
        super().__init__()
        self.function, self.first, self.last = function, layer(), layer()
        self.weight = nn.Parameter(torch.rand(weight_shape))

    def forward(self, x):
        return self.last(self.function(self.first(x), self.weight))


class FusedGelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * 0.5 * (1.0 + torch.tanh(0.79788456 * x * (1 + 0.044715 * x * x)))

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        curve = torch.tanh(0.79788456 * x * (1 + 0.044715 * x * x))
        slope = 0.5 * x * ((1 - curve * curve) * (0.79788456 + 0.1070322243 * x * x)) + 0.5 * (1 + curve)
        return slope * grad


def biased_attention(x, bias):
    return torch.baddbmm(bias, x, x.transpose(1, 2), alpha=0.125, beta=0.5).softmax(-1) @ x


def einsum_attention(x, scale):
    heads = (x * scale).reshape(-1, 128, 4, 16)
    weights = torch.einsum("bqhd,bkhd->bhqk", heads, heads).softmax(-1)
    return torch.einsum("bhqk,bkhd->bqhd", weights, heads).flatten(2)


def one_key_head(x, scale):
    heads = (x * scale).reshape(-1, 128, 4, 16).transpose(1, 2)
    return F.scaled_dot_product_attention(heads, heads[:, :1], heads[:, 1:2]).transpose(1, 2).flatten(2)


def response_norm(x, weight):
    return torch.addcmul(weight, weight, x * x.norm(p=2, dim=(2, 3), keepdim=True))


def standardized_convolution(x, weight):
    rows = F.batch_norm(weight.reshape(1, WIDTH, -1), None, None, training=True)
    return F.conv2d(x, rows.reshape_as(weight), padding=1)


def assigned_slice(x, weight):
    x[:, 1:, 1:] = x[:, 1:, 1:] * 2 + weight
    return x


def partial_convolution(x, weight):
    """The TorchScript exporter drops the clone."""
    y = x.clone()
    y[:, :8] = F.conv2d(x[:, :8], weight, padding=1)
    return y


def written_out_layer_norm(x, weight):
    centred = x - x.mean(-1, keepdim=True)
    return centred / torch.sqrt(centred.pow(2).mean(-1, keepdim=True) + 1e-5) * weight


def equal_calls(x, weight):
    """The default exporter keeps one of the two."""
    return F.conv2d(F.leaky_relu(x), weight) + F.conv2d(F.leaky_relu(x), 2 * weight)


def windowed_attention(x, weight):
    """No fused kernel takes five axes."""
    q, k, v = F.linear(x, weight).reshape(-1, 8, 16, 3, 4, 16).permute(3, 0, 1, 4, 2, 5).unbind(0)
    return F.scaled_dot_product_attention(q, k, v).transpose(2, 3).reshape(-1, 128, WIDTH)


def attention_with_a_branch_for_fp16(x, scale):
    heads = (x * scale).reshape(-1, 128, 4, 16).transpose(1, 2)
    scores = heads @ heads.transpose(2, 3)
    if scores.dtype == torch.float16:
        scores = F.softmax(scores, -1, dtype=torch.float32).to(torch.float16)
    else:
        scores = F.softmax(scores, -1)
    return (scores @ heads).transpose(1, 2).flatten(2)


def linear_attention_in_fp32(x, scale):
    q, k, v = (x * scale).relu(), x.relu(), x.tanh()
    with torch.autocast(x.device.type, enabled=False):
        y = q.float() @ (k.float().transpose(1, 2) @ v.float())
        return (y / (y[..., -1:] + 1e-5)).to(x.dtype)


def padded_convolution(x, weight):
    return F.conv2d(F.pad(x.relu(), (0, 1, 0, 1)), weight, stride=2)


def channels_last_and_back(x, weight):
    return (x.permute(0, 2, 3, 1).contiguous() * weight).permute(0, 3, 1, 2).sigmoid()


def pooled_and_joined(x, weight):
    """The pooled pixel must stay channels-last, or the join and the convolution after it are not."""
    x = F.layer_norm(x.permute(0, 2, 3, 1), (WIDTH,)).permute(0, 3, 1, 2)
    context = F.interpolate(F.adaptive_avg_pool2d(x, 1), x.shape[2:], mode="bilinear")
    return F.conv2d(torch.cat([x, context, context, context], 1), weight, padding=1)


CASES = {
    "pooled and joined": (pooled_and_joined, IMAGE, (WIDTH, 4 * WIDTH, 3, 3), "dynamo"),
    "custom gelu": (lambda x, weight: FusedGelu.apply(x + weight), TOKENS, (WIDTH,), "train"),
    "written-out gelu": (lambda x, w: (x * 0.5 * (1 + torch.erf(x / math.sqrt(2)))) + w, TOKENS, (WIDTH,), "train"),
    "scalar parameter": (lambda x, weight: weight * x.relu().square(), TOKENS, (1,), "train"),
    "baddbmm": (biased_attention, TOKENS, (1, 128), "train"),
    "einsum": (einsum_attention, TOKENS, (WIDTH,), "train"),
    "key heads that broadcast": (one_key_head, TOKENS, (WIDTH,), "train"),
    "addcmul of a norm": (response_norm, IMAGE, (WIDTH, 1, 1), "train"),
    "standardized weight": (standardized_convolution, IMAGE, (WIDTH, WIDTH, 3, 3), "train"),
    "assigned slice": (assigned_slice, TOKENS, (WIDTH - 1,), "train"),
    "assigned slice of a clone": (partial_convolution, IMAGE, (8, 8, 3, 3), "train"),
    "written-out layer norm": (written_out_layer_norm, TOKENS, (WIDTH,), "train"),
    "equal calls": (equal_calls, IMAGE, (WIDTH, WIDTH, 1, 1), "dynamo"),
    "clamped relu": (lambda x, weight: F.hardtanh((x * weight).relu(), 0, 20), TOKENS, (WIDTH,), "dynamo"),
    "amax": (lambda x, weight: x * weight - x.amax(-1, keepdim=True), TOKENS, (WIDTH,), "dynamo"),
    "logsumexp": (lambda x, weight: x * weight - x.logsumexp(1, keepdim=True), TOKENS, (WIDTH,), "dynamo"),
    "windowed attention": (windowed_attention, TOKENS, (3 * WIDTH, WIDTH), "train"),
    "branch for fp16": (attention_with_a_branch_for_fp16, TOKENS, (WIDTH,), "dynamo"),
    "fp32 products": (linear_attention_in_fp32, TOKENS, (WIDTH,), "train"),
    "fp32 products in a default export": (linear_attention_in_fp32, TOKENS, (WIDTH,), "dynamo"),
    "uneven padding": (padded_convolution, IMAGE, (WIDTH, WIDTH, 3, 3), "dynamo"),
    "contiguous": (channels_last_and_back, IMAGE, (WIDTH,), "dynamo"),
}


@functools.cache
def module_and_export(name):
    function, shape, weight_shape, flavour = CASES[name]
    layer = functools.partial(nn.Linear, WIDTH, WIDTH) if shape == TOKENS else lambda: nn.Conv2d(WIDTH, WIDTH, 1)
    module = trained(nn.Sequential(*(Formula(function, layer, weight_shape) for _ in range(3))))
    return module, export(module, (torch.rand(2, *shape),), flavour)


def test_padding_that_is_folded_into_a_convolution_with_its_batch_norm():
    blocks = [(nn.ZeroPad2d(1), nn.Conv2d(8, 8, 3, bias=False), nn.BatchNorm2d(8), nn.SiLU()) for _ in range(3)]
    module, x = trained(nn.Sequential(*(layer for block in blocks for layer in block))), torch.rand(2, 8, 8, 8)
    settings = {"batch": 1 << 16, "mode": "train", "loss": "mean", "gpu": "h100"}
    traced = memest.estimate(module, x, **settings).peak.allocated
    exported = memest.estimate(export(module, (x,), "dynamo"), inplace=False, **settings).peak.allocated
    assert exported == pytest.approx(traced, rel=0.02)


@pytest.mark.parametrize("precision", ["fp32", "amp-bf16"])
@pytest.mark.parametrize("name", CASES)
def test_the_training_peak_is_that_of_the_module(name, precision):
    settings = {"batch": 1024, "mode": "train", "precision": precision, "loss": "mean", "gpu": "h100"}
    module, exported = module_and_export(name)
    traced = memest.estimate(module, torch.rand(2, *CASES[name][1]), **settings).peak.allocated
    assert memest.estimate(exported, **settings).peak.allocated == pytest.approx(traced, rel=0.02)


@pytest.mark.parametrize("mode", ["infer", "train"])
@pytest.mark.parametrize("name", ["windowed attention", "branch for fp16"])
def test_the_upper_bound_holds_for_attention_in_fp16(name, mode):
    settings = {"batch": 1024, "mode": mode, "precision": "fp16", "loss": "mean", "gpu": "h100"}
    module, exported = module_and_export(name)
    traced = memest.estimate(module, torch.rand(2, *CASES[name][1]), **settings).peak.allocated
    assert 0.99 * traced <= memest.estimate(exported, hold_variables=True, **settings).peak.allocated <= 1.5 * traced


@pytest.mark.parametrize(
    "function, name", [(lambda x, _: torch.fft.fft(x).real, "DFT"), (lambda x, w: F.bilinear(x, x, w), "bilinear")]
)
def test_a_large_call_whose_inner_memory_is_unknown_is_a_doubt(function, name):
    module = trained(Formula(function, lambda: nn.Linear(8, 8), (8, 8, 8)))
    exported = export(module, (torch.rand(2, 8),), "dynamo")
    large, small = (memest.estimate(exported, batch=batch, gpu="h100") for batch in (1 << 20, 2))
    assert f"inside {name} is unknown" in large.doubts[0] and not large.verdict.fits
    assert small.verdict.fits


def dense_layers():
    kinds = (functools.partial(nn.Linear, WIDTH), nn.BatchNorm1d, lambda _: nn.ReLU(), lambda _: nn.Dropout())
    return nn.Sequential(*(kind(WIDTH) for _ in range(4) for kind in kinds), nn.Linear(WIDTH, WIDTH))


@pytest.mark.parametrize("flavour", ["dynamo", "script"])
def test_dropout_is_put_back_after_a_dense_layer_with_a_norm(flavour):
    module, x = trained(dense_layers()), torch.rand(2, WIDTH)
    settings = {"batch": 1 << 20, "mode": "train", "loss": "mean", "gpu": "h100"}
    traced = memest.estimate(module, x, **settings).peak.allocated
    exported = memest.estimate(export(module, (x,), flavour), dropout=True, inplace=False, **settings).peak.allocated
    assert exported == pytest.approx(traced, rel=0.02)


def test_a_forward_that_left_no_frame_still_holds_its_arguments():
    exec("def forward(self, x): return self.rest(self.first(x)).sigmoid()", names := {})
    module, x = type("Typed", (nn.Module,), {"forward": names["forward"]})(), torch.rand(2, WIDTH)
    module.first, module.rest = nn.Linear(WIDTH, WIDTH), dense_layers()
    settings = {"batch": 1 << 20, "mode": "infer", "gpu": "h100"}
    traced = memest.estimate(trained(module), x, **settings).peak.allocated
    exported = memest.estimate(export(module, (x,), "dynamo"), inplace=False, **settings).peak.allocated
    assert exported == pytest.approx(traced, rel=0.02)


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.rest = nn.Conv2d(8, 8, 1), nn.Sequential(nn.Conv2d(8, 8, 1, bias=False), nn.BatchNorm2d(8))

    def forward(self, x):
        x = self.first(x)
        return self.rest(x) * x


def test_a_convolution_before_one_with_a_folded_norm_runs_once():
    layers = memest.estimate(export(trained(Branching()), (torch.rand(2, 8, 4, 4),), "dynamo"), batch=2).layers
    assert [layer.type for layer in layers][:4] == ["Conv", "Conv", "BatchNorm", "Mul"]
