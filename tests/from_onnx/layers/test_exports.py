"""Every kind of export gives back the layers and parameters of the module that it came from."""

import functools
from collections import Counter

import onnx
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import memest
from tests.measure.networks import trained
from tests.measure.running import export

FLAVOURS = ("train", "script", "dynamo", "static")


def cnn():
    def stage(a, b, activation):
        return nn.Sequential(nn.Conv2d(a, b, 3, padding=1, bias=False), nn.BatchNorm2d(b), activation)

    tail = nn.Conv2d(8, 8, 1), nn.GroupNorm(2, 8), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 4)
    return nn.Sequential(stage(3, 8, nn.SiLU()), stage(8, 8, nn.ReLU()), *tail)


class Decoder(nn.Module):
    def __init__(self, tied=True):
        super().__init__()
        self.embed, self.head = nn.Embedding(600, 16), nn.Linear(16, 600, bias=False)
        self.norms = nn.ModuleList(nn.LayerNorm(16) for _ in range(2))
        self.qkv, self.out, self.drop = nn.Linear(16, 48), nn.Linear(16, 16), nn.Dropout(0.1)
        self.rnn = nn.GRU(16, 8, 2, batch_first=True, bidirectional=True)
        self.positions = nn.Parameter(torch.rand(6, 16))
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, ids):
        x = self.embed(ids) + self.positions
        q, k, v = (t.reshape(-1, 6, 2, 8).transpose(1, 2) for t in self.qkv(self.norms[0](x)).split(16, -1))
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        x = x + self.drop(self.out(F.gelu(y)))
        return self.head(self.rnn(self.norms[1](x))[0])


NETWORKS = {
    "cnn": (cnn, lambda batch: torch.rand(batch, 3, 8, 8)),
    "decoder": (Decoder, lambda batch: torch.ones(batch, 6, dtype=torch.int64)),
}


@functools.cache
def exported(name, flavour):
    build, example = NETWORKS[name]
    return export(trained(build()), (example(1 if flavour == "static" else 2),), flavour)


def parameter_bytes(module):
    return sum(parameter.nbytes for parameter in module.parameters())


def trained_bytes(model, **settings):
    return memest.estimate(model, batch=4, optimizer="sgd-momentum", **settings).totals.optimizer


@pytest.mark.parametrize("flavour", FLAVOURS)
@pytest.mark.parametrize(
    ("name", "layers"),
    [
        ("cnn", {"Conv": 3, "BatchNorm": 2, "Silu": 1, "Relu": 1, "GroupNorm": 1, "Linear": 1, "Mul": 0}),
        ("decoder", {"Attention": 1, "Linear": 3, "LayerNorm": 2, "Gelu": 1, "GRU": 1, "Dropout": 1, "Softmax": 0}),
    ],
)
def test_layers_and_parameters(name, layers, flavour):
    result = memest.estimate(exported(name, flavour), batch=4)
    found = Counter(row.type for row in result.layers)
    assert {kind: found[kind] for kind in layers} == layers
    assert trained_bytes(exported(name, flavour)) == parameter_bytes(NETWORKS[name][0]())
    assert result.outputs[0].shape[0] == 4


@pytest.mark.parametrize("flavour", FLAVOURS)
def test_module_paths(flavour):
    rows = memest.estimate(exported("cnn", flavour)).layers
    assert [row.module for row in rows if row.type == "Conv"] == ["0.0", "1.0", "2"]


@pytest.mark.parametrize("flavour", ["script", "dynamo"])
def test_the_equal_weights_of_an_untrained_model_are_separate(flavour):
    module = nn.Sequential(*(layer for _ in range(3) for layer in (nn.Linear(8, 8), nn.LayerNorm(8))))
    assert trained_bytes(export(module, (torch.rand(2, 8),), flavour)) == parameter_bytes(module)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", NETWORKS)
def test_an_export_without_parameters_still_has_weights(name, tmp_path):
    build, example = NETWORKS[name]
    module = trained(build() if name == "cnn" else Decoder(tied=False))
    torch.onnx.export(module, (example(2),), path := tmp_path / "m.onnx", dynamo=False, export_params=False)
    # A parameter of the top module with a name of its own can't be told from an input.
    bare = dict(module.named_parameters(recurse=False))
    assert trained_bytes(path) == parameter_bytes(module) - sum(each.nbytes for each in bare.values())
    assert [each.name for each in memest.estimate(path).inputs[1:]] == list(bare)


def test_an_output_head_is_compared_with_the_embedding_or_else_guessed(tmp_path):
    separate = export(trained(Decoder(tied=False)), (torch.ones(2, 6, dtype=torch.int64),), "script")
    assert trained_bytes(separate) == parameter_bytes(Decoder(tied=False))
    path = tmp_path / "weightless.onnx"
    onnx.save(separate, path, save_as_external_data=True, location="absent", size_threshold=8192)
    (tmp_path / "absent").unlink()
    assert any("tied_embeddings" in line for line in memest.estimate(path).assumptions)
    assert trained_bytes(path, tied_embeddings=True) == parameter_bytes(Decoder())


def test_each_guess_is_stated_with_the_flag_that_settles_it():
    def guesses(name, flavour, **settings):
        return " ".join(memest.estimate(exported(name, flavour), **settings).assumptions)

    assert "dropout=False" in guesses("decoder", "script")
    assert "dropout" not in guesses("decoder", "train").lower() + guesses("decoder", "script", dropout=False).lower()
    assert "BatchNorm" in guesses("cnn", "dynamo")
    assert "inplace=False" in guesses("cnn", "train")


def test_a_training_export_without_dropout_gets_none():
    module = Decoder()
    module.drop.p = 0.0
    rows = memest.estimate(export(module, (torch.ones(2, 6, dtype=torch.int64),), "train")).layers
    assert "Dropout" not in {row.type for row in rows}


def stack(depth, groups):
    hidden = (layer for _ in range(depth) for layer in (nn.Conv2d(3, 3, 3, padding=1, groups=groups), nn.ReLU()))
    return nn.Sequential(*hidden, nn.Conv2d(3, 2, 1))


def test_dropout_can_be_put_before_a_segmentation_head():
    model = export(stack(2, groups=1), (torch.rand(2, 3, 8, 8),), "script")
    kinds = [[row.type for row in memest.estimate(model, dropout=flag).layers][-2] for flag in (None, True)]
    assert kinds == ["Relu", "Dropout"]


@pytest.mark.parametrize(
    ("module", "settings", "norms"),
    [
        (stack(20, groups=3), {}, 20),
        (stack(20, groups=3), {"folded_batch_norm": False}, 0),
        (stack(20, groups=1), {}, 0),
        (stack(2, groups=3), {}, 0),
        (stack(2, groups=1), {"folded_batch_norm": True}, 2),
    ],
)
def test_batch_norm_that_was_fused_before_the_export(module, settings, norms):
    rows = memest.estimate(export(module, (torch.rand(2, 3, 8, 8),), "script"), **settings).layers
    assert sum(row.type == "BatchNorm" for row in rows) == norms
