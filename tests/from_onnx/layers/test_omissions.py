"""What a default export leaves out must be counted or doubted. The oracle is the module that PyTorch itself runs."""

import copy
from collections import OrderedDict

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import memest
from tests.measure.networks import trained
from tests.measure.running import export

IMAGE, TOKENS = torch.rand(2, 8, 16, 16), torch.ones(2, 16, dtype=torch.int64)


def conv(kernel=3):
    return nn.Conv2d(8, 8, kernel, padding=kernel // 2)


def block():
    return nn.Sequential(conv(), nn.ReLU(), conv(), nn.ReLU())


def model_of(forward, **modules):
    model = type("Model", (nn.Module,), {"forward": forward})()
    for name, module in modules.items():
        model.add_module(name, module)
    return model


def judged(module, example=IMAGE, flavour="dynamo", **settings):
    return memest.estimate(export(trained(module), (example,), flavour), gpu="h100", **settings)


def dropped_last_output():
    return model_of(lambda self, x: (x := self.body(x), self.masks(x))[0], body=block(), masks=conv())


def dropped_side_output():
    body = model_of(lambda self, x: (self.side(x), self.main(x))[1], side=conv(), main=block())
    return model_of(lambda self, x: self.head(self.body(x)), body=body, head=conv())


def head_for_training():
    def forward(self, x):
        x = self.body(x)
        return (self.head(x), self.auxiliary(x)) if self.training else self.head(x)

    return model_of(forward, body=block(), auxiliary=conv(), head=conv())


def unused_stage():
    encoder = model_of(lambda self, x: self.early(x), early=block(), late=block())
    return model_of(lambda self, x: self.head(self.encoder(x)), encoder=encoder, head=conv())


def teacher_that_runs_last():
    teacher = block()
    return model_of(
        lambda self, x: (self.student(x), self.teacher(x))[0], teacher=teacher, student=copy.deepcopy(teacher)
    )


def dropped_call_of_a_shared_head():
    return model_of(lambda self, x: (self.head(x), self.head(self.body(x)))[1], body=block(), head=conv())


DOUBTED = {
    dropped_last_output: "masks",
    dropped_side_output: "body.side",
    head_for_training: "auxiliary",
    unused_stage: "encoder.late",
    teacher_that_runs_last: "teacher",
    dropped_call_of_a_shared_head: "dropped 1 of the model's convolutions",
}


@pytest.mark.parametrize("build", DOUBTED)
def test_what_may_run_or_hold_any_weights_is_a_doubt(build):
    result = judged(build())
    (doubt,) = result.doubts
    assert DOUBTED[build] in doubt and "Export every output" in doubt
    assert not result.verdict.fits


def test_a_tied_head_whose_logits_are_dropped_is_a_doubt():
    table, head = nn.Embedding(64, 8), nn.Linear(8, 64, bias=False)
    head.weight = table.weight
    model = model_of(
        lambda self, x: (x := self.mix(self.table(x)), self.head(x))[0], table=table, mix=nn.Linear(8, 8), head=head
    )
    assert ": head." in judged(model, TOKENS).doubts[0]


def test_onnx_runtime_runs_only_the_file():
    assert judged(dropped_last_output(), runtime="onnxruntime").verdict.fits


def regrouped_backbone():
    base = model_of(None, stem=conv(), first=block(), second=block(), classifier=nn.Linear(8, 2))
    stages = nn.Sequential(base.stem, base.first, base.second)
    return model_of(lambda self, x: self.head(self.stages(x)), base=base, stages=stages, head=conv()), IMAGE


def embedding_of_two_halves():
    table = nn.Embedding(64, 8)
    halves = [model_of(lambda self, x: self.mix(self.table(x)), table=table, mix=nn.Linear(8, 8)) for _ in range(2)]
    return model_of(lambda self, x: self.a(x) + self.b(x + 1), shared=table, a=halves[0], b=halves[1]), TOKENS


def backbone_without_its_classifier():
    base = model_of(None, features=block(), classifier=nn.Linear(8, 2))
    return model_of(lambda self, x: self.head(self.base.features(x)), base=base, head=conv()), IMAGE


def dropped_pooler():
    def forward(self, x):
        x = self.mix(self.table(x))
        return (x, self.pooler(x[:, 0]))[0]

    return model_of(forward, table=nn.Embedding(64, 8), mix=nn.Linear(8, 8), pooler=nn.Linear(8, 8)), TOKENS


@pytest.mark.parametrize(
    "build", [regrouped_backbone, backbone_without_its_classifier, embedding_of_two_halves, dropped_pooler]
)
def test_aliases_and_idle_layers_are_no_doubt(build):
    result = judged(*build())
    assert result.verdict.fits
    assert any("left no node" in line for line in result.assumptions)


def test_the_upper_bound_has_the_weights_of_an_unused_layer():
    encoder = model_of(lambda self, x: self.used(x), used=nn.Linear(4096, 4096), unused=nn.Linear(4096, 4096))
    module = model_of(lambda self, x: self.head(self.encoder(x)), encoder=encoder, head=nn.Linear(4096, 2))
    x = torch.rand(2, 4096)
    traced = memest.estimate(module, x, mode="infer", gpu="h100").peak.allocated
    bound = judged(module, x, mode="infer", hold_variables=True)
    assert bound.verdict.fits and bound.peak.allocated == pytest.approx(traced, rel=0.01)


class MergedInForward(nn.Module):
    def __init__(self):
        super().__init__()
        self.wide, self.narrow = conv(), conv(1)

    def forward(self, x):
        if self.training:
            return self.wide(x) + self.narrow(x)
        kernel = self.wide.weight + F.pad(self.narrow.weight, (1, 1, 1, 1))
        return F.conv2d(x, kernel, self.wide.bias + self.narrow.bias, padding=1)


def merged_before():
    def forward(self, x):
        return self.wide(x) + self.narrow(x) if self.training else self.eval_conv(x)

    return model_of(forward, wide=conv(), narrow=conv(1), eval_conv=conv())


@pytest.mark.parametrize(("build", "flavour"), [(MergedInForward, "dynamo"), (merged_before, "script")])
def test_merged_convolutions_are_a_doubt_only_in_training(build, flavour):
    module = nn.Sequential(build(), nn.ReLU(), conv())
    assert "merges from several" in judged(module, flavour=flavour, mode="train").doubts[0]
    assert judged(module, flavour=flavour, mode="infer").verdict.fits


def dropout_before_a_head():
    return model_of(lambda self, x: self.head(self.drop(self.body(x))), body=block(), drop=nn.Dropout2d(), head=conv())


def dropout_inside_sequentials():
    return nn.Sequential(*(each for _ in range(4) for each in (conv(), nn.ReLU(), nn.Dropout2d())), conv())


def dropout_in_lines():
    def forward(self, x):
        x = F.dropout2d(self.a(x).relu(), training=self.training)
        x = self.b(x).relu()
        x = self.c(F.dropout2d(x, training=self.training)).relu()
        return self.d(x)

    return model_of(forward, a=conv(), b=conv(), c=conv(), d=conv())


def dropout_after_each_block_of_a_unet():
    def forward(self, x):
        skip = self.down(x)
        x = F.interpolate(self.middle(F.max_pool2d(skip, 2)), scale_factor=2)
        return self.head(torch.cat([skip, self.up(x)], 1))

    blocks = {name: block().append(nn.Dropout2d()) for name in ("down", "middle", "up")}
    return model_of(forward, **blocks, head=nn.Conv2d(16, 8, 1))


def dropout_between_a_norm_and_its_activation():
    wrappers = (OrderedDict(norm=nn.InstanceNorm2d(8), drop=nn.Dropout(), act=nn.PReLU()) for _ in range(4))
    return nn.Sequential(*(each for wrapper in wrappers for each in (conv(), nn.Sequential(wrapper))), conv())


DROPPING = [dropout_before_a_head, dropout_inside_sequentials, dropout_in_lines, dropout_after_each_block_of_a_unet]


@pytest.mark.parametrize("build", [*DROPPING, dropout_between_a_norm_and_its_activation])
def test_the_upper_bound_covers_dropout_of_whole_channels(build):
    module, settings = build(), {"batch": 1 << 15, "mode": "train", "loss": "mean"}
    traced = memest.estimate(module, IMAGE, gpu="h100", **settings).peak.allocated
    assert judged(module, dropout=False, **settings).peak.allocated < 0.99 * traced
    assert judged(module, dropout=True, **settings).peak.allocated >= traced
