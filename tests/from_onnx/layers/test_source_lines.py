"""What the recorded source lines say of each tensor's life, against the module that PyTorch itself runs."""

import functools

import onnx
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import memest
from memest.from_onnx.layers.source.statements import parse
from tests.measure.networks import trained
from tests.measure.running import export

WIDTH, SHAPE = 8, (8, 16, 16)


def conv(stride=1, channels=WIDTH):
    """Depthwise, so that no workspace hides a tensor."""
    return nn.Conv2d(channels, channels, 3, stride, 1, groups=channels)


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c, self.d = (conv() for _ in range(4))
        self.blocks = nn.ModuleList(conv() for _ in range(4))
        self.norm = nn.BatchNorm2d(WIDTH)


class OneName(Layers):
    def forward(self, x):
        x = self.a(x)
        x = self.b(x)
        x = self.c(x)
        return self.d(x)


class OwnNames(Layers):
    def forward(self, x):
        first = self.a(x)
        second = self.b(first)
        third = self.c(second)
        return self.d(third)


class Nested(Layers):
    def forward(self, x):
        x = self.a(x)
        x = self.d(self.c(self.b(x)))
        return x.tanh()


class AddedInPlace(Layers):
    def forward(self, x):
        x = self.a(x)
        y = self.b(x)
        y += x
        y *= 2
        return y


class AddedAnew(Layers):
    def forward(self, x):
        x = self.a(x)
        y = self.b(x)
        y = y + x
        return F.relu(y)


class Rectified(Layers):
    def forward(self, x):
        y = self.a(x)
        z = F.elu(y, inplace=True)
        return z.sigmoid_()


class Loop(Layers):
    def forward(self, x):
        x = self.a(x)
        for block in self.blocks:
            x = block(x)
        return x


class ResidualLoop(Layers):
    def forward(self, x):
        for block in self.blocks:
            residual = x
            x = block(x)
            x = x.tanh()
            x = residual + x
        return x


class Alias(Layers):
    def forward(self, x):
        x = self.a(x)
        shortcut = x
        x = shortcut + self.b(x)
        x = self.c(x)
        return self.d(x).tanh() + x


class Appended(Layers):
    def forward(self, x):
        results = []
        for block in self.blocks:
            results.append(block(x))
        joined = torch.cat(results, 1)
        return joined.tanh().exp()


class Popped(Layers):
    def forward(self, x):
        skips = []
        skips.append(self.a(x))
        x = self.b(x) + skips.pop()
        return torch.cat([x, x], 1).tanh()


class LongStatement(Layers):
    def forward(self, x):
        x = torch.cat(
            [
                self.a(x),
                self.b(x),
            ],
            dim=1,
        )
        return x.tanh().exp()


class FoldedNorm(Layers):
    def forward(self, x):
        x = self.a(x)
        x = self.b(x)
        x = self.norm(x)
        return x  # noqa: RET504


class Unpacked(Layers):
    def forward(self, x):
        left, right = self.a(x), self.b(x)
        left = self.c(left)
        right = self.d(right)
        return left * right


class TimesOne(Layers):
    """The exporter removes the product, which still gives `x` a new tensor."""

    def __init__(self):
        super().__init__()
        self.inner = OneName()

    def forward(self, x):
        x = self.a(x) * 1.0
        shortcut = self.inner(x)
        x = self.b(x)
        return torch.cat([x, x, shortcut], 1).tanh()


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.middle, self.last = conv(), conv(2), conv(2)

    def forward(self, x):
        features = []
        x = self.stem(x)
        features.append(x)
        x = self.middle(x)
        features.append(x)
        x = self.last(x)
        features.append(x)
        return features


class Segmenter(nn.Module):
    """It reads only the last of its encoder's features, but the list has them all."""

    def __init__(self):
        super().__init__()
        self.encoder, self.head = Encoder(), conv()

    def forward(self, x):
        features = self.encoder(x)
        return self.head(F.interpolate(features[-1], scale_factor=4))


class Helper(Layers):
    def features(self, x):
        first = self.a(x)
        second = self.b(first)
        third = self.c(second)
        return self.d(third)

    def forward(self, x):
        return self.features(x)


SHOWN = [OneName, OwnNames, Nested, AddedInPlace, AddedAnew, Rectified, Loop, ResidualLoop, Alias, Appended, Popped]
SHOWN += [LongStatement, FoldedNorm, Unpacked, TimesOne, Segmenter]
SETTINGS = {"batch": 8192, "mode": "infer", "gpu": "h100"}


@functools.cache
def exported(kind, flavour):
    return export(trained(kind()), (torch.rand(2, *SHAPE),), flavour)


@functools.cache
def traced_peak(kind):
    return memest.estimate(kind(), torch.rand(2, *SHAPE), **SETTINGS).peak.allocated


@pytest.mark.parametrize("kind", SHOWN)
def test_the_peak_is_that_of_the_module(kind):
    peak = memest.estimate(exported(kind, "dynamo"), **SETTINGS).peak.allocated
    assert peak == pytest.approx(traced_peak(kind), rel=0.01)


class InSequence(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(OwnNames(), nn.Sequential(conv(), OwnNames()), Helper())

    def forward(self, x):
        y = self.blocks(x)
        return torch.cat([y, y, y, y], 1)


@pytest.mark.parametrize("kind", [Helper, InSequence])
def test_a_strict_export_shows_helper_functions_and_so_has_an_exact_bound(kind):
    example, free = (torch.rand(2, *SHAPE),), ({0: torch.export.Dim("batch")},)
    program = torch.export.export(trained(kind()).eval(), example, dynamic_shapes=free, strict=True)
    model = torch.onnx.export(program, verbose=False).model_proto
    for hold_variables in (None, True):
        peak = memest.estimate(model, hold_variables=hold_variables, **SETTINGS).peak.allocated
        assert peak == pytest.approx(traced_peak(kind), rel=0.01)


class LoopedUNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.ModuleList(nn.Sequential(conv(), conv()) for _ in range(2))
        self.up = nn.ModuleList(
            nn.Sequential(conv(channels=2 * WIDTH), nn.Conv2d(2 * WIDTH, WIDTH, 1)) for _ in range(2)
        )

    def forward(self, x):
        skips = []
        for down in self.down:
            skips.append(down(x))
            x = F.avg_pool2d(skips[-1], 2)
        for up in self.up:
            x = up(torch.cat([skips.pop(), F.interpolate(x, scale_factor=2)], 1))
        return x


def test_without_source_a_decoder_that_loops_over_its_stages_pops_its_skip_connections():
    peak = memest.estimate(exported(LoopedUNet, "script"), **SETTINGS).peak.allocated
    assert peak == pytest.approx(traced_peak(LoopedUNet), rel=0.01)


class TwoResults(Layers):
    def forward(self, x):
        return self.a(x), self.b(x)


class SummedSkips(Layers):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(TwoResults() for _ in range(3))

    def forward(self, x):
        x, total = self.a(x), self.b(x)
        for index, block in enumerate(self.blocks):
            residual, skip = block(x)
            total = total + skip
            x = x + residual if index < 2 else x
        total = total + residual
        return total.repeat(1, 8, 1, 1)


def test_without_source_a_loop_that_sums_two_results_of_each_block_keeps_the_last_ones():
    peak = memest.estimate(exported(SummedSkips, "script"), **SETTINGS).peak.allocated
    assert peak == pytest.approx(traced_peak(SummedSkips), rel=0.01)


class WithInnerResult(Layers):
    def forward(self, x):
        inner = self.a(x)
        return self.b(inner), inner


class NamesEveryResult(Layers):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.third = (WithInnerResult() for _ in range(3))

    def forward(self, x):
        x1, _inner1 = self.first(x)
        x2, _inner2 = self.second(x1)
        x3, inner3 = self.third(x2)
        return torch.cat([x1, x2, x3, inner3], 1)


@pytest.mark.parametrize("flavour", ["dynamo", "script"])
@pytest.mark.parametrize("kind", [*SHOWN, Helper, NamesEveryResult])
def test_the_longest_lifetimes_are_an_upper_bound(kind, flavour):
    bound = memest.estimate(exported(kind, flavour), hold_variables=True, inplace=False, **SETTINGS).peak.allocated
    assert bound >= 0.999 * traced_peak(kind)


@pytest.mark.parametrize("kind", [OwnNames, Segmenter, Helper])
def test_a_pick_without_source_lines_fits_the_module(kind):
    settings = {"mode": "infer", "memory": "4GiB", "context": 0, "gpu": "h100"}
    batch = memest.fit(exported(kind, "script"), **settings).batch
    assert 0 < traced_peak(kind) / SETTINGS["batch"] * batch <= 4 << 30


def test_only_a_file_without_source_lines_says_that_variables_are_guessed():
    with_lines, without = (memest.estimate(exported(OneName, each), **SETTINGS) for each in ("dynamo", "script"))
    assert "no source lines" in " ".join(without.assumptions)
    assert "no source lines" not in " ".join(with_lines.assumptions)


@pytest.mark.parametrize(
    "line", ["x = open({marker!r}, 'w')", "(" * 300, "x = " + "-" * 390 + "y", "\0", "x = y\n" * 3, "x" * 10**5, ""]
)
def test_a_line_is_never_run_and_never_fails(line, tmp_path):
    model, marker = onnx.ModelProto.FromString(exported(OneName, "dynamo").SerializeToString()), tmp_path / "marker"
    for entry in (entry for node in model.graph.node for entry in node.metadata_props if "stack_trace" in entry.key):
        entry.value = f'File "model.py", line 1, in forward\n    {line.format(marker=str(marker))}'
    peak = memest.estimate(model, **SETTINGS).peak.allocated
    assert peak >= 0.99 * traced_peak(OneName) and not marker.exists()


@pytest.mark.parametrize(
    ("line", "binds", "adds_to", "is_complete"),
    [
        ("x = self.relu(x)  # y = 1", {"x"}, set(), True),
        ("a, (b, *c) = f(x)", {"a", "b", "c"}, set(), True),
        ("x: Tensor = f(')')", {"x"}, set(), True),
        ("x = torch.cat([", {"x"}, set(), False),
        ('maps[f"x_{i}"] = self.blocks[', set(), {"maps"}, False),
        ("query=self.q(x),", set(), set(), False),
        ("states += (f(x),)", set(), {"states"}, True),
        ("y.extend(m(y[-1]) for m in self.m)", set(), {"y"}, True),
        ("if (x > 0).any():", set(), set(), True),
        (") + x", set(), set(), False),
    ],
)
def test_what_a_line_binds(line, binds, adds_to, is_complete):
    statement = parse(line)
    assert (set(statement.binds), set(statement.adds_to), statement.is_complete) == (binds, adds_to, is_complete)


class WrittenGelu(nn.Module):
    def forward(self, x):
        return 0.5 * x * (1.0 + torch.tanh(x * 0.7978845608 * (1.0 + 0.044715 * x * x)))


class TimeFirstAttention(nn.Module):
    def __init__(self, need_weights):
        super().__init__()
        self.attention, self.need_weights = nn.MultiheadAttention(64, 4), need_weights

    def forward(self, x):
        x = x.transpose(0, 1)
        x, _ = self.attention(x, x, x, need_weights=self.need_weights)
        return x.transpose(0, 1)


SEQUENCE_MODELS = {
    "a GELU that is plain arithmetic": WrittenGelu,
    "attention with time first": functools.partial(TimeFirstAttention, False),
    "attention that returns its weights": functools.partial(TimeFirstAttention, True),
    "PReLU": nn.PReLU,
}


@pytest.mark.parametrize("mode", ["train", "infer"])
@pytest.mark.parametrize("name", SEQUENCE_MODELS)
def test_layers_between_two_projections(name, mode):
    module = trained(nn.Sequential(nn.Linear(64, 64), SEQUENCE_MODELS[name](), nn.Linear(64, 64)))
    settings = {"batch": 2048, "mode": mode, "loss": "mean", "gpu": "h100"}
    traced = memest.estimate(module, torch.rand(2, 128, 64), **settings).peak.allocated
    model = export(module, (torch.rand(2, 128, 64),), "dynamo")
    assert 0.99 * traced <= memest.estimate(model, dropout=False, **settings).peak.allocated <= 1.05 * traced


class WideSoftmax(nn.Linear):
    def forward(self, x):
        scores = super().forward(x) @ x.transpose(1, 2)
        return F.softmax(scores.float(), dim=-1).type_as(x) @ x


def test_a_softmax_whose_line_casts_to_fp32_takes_that_memory_in_half_precision():
    module, x = trained(WideSoftmax(8, 8)), torch.rand(2, 256, 8)
    settings = {"batch": 2048, "mode": "infer", "precision": "fp16", "gpu": "h100"}
    traced = memest.estimate(module, x, **settings).peak.allocated
    assert memest.estimate(export(module, (x,), "dynamo"), **settings).peak.allocated == pytest.approx(traced, rel=0.02)


def test_dropout_that_left_no_node_counts_for_the_pick():
    module = nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 4, 256, batch_first=True), 3)
    settings = {"batch": 512, "mode": "train", "loss": "mean", "gpu": "h100"}
    traced = memest.estimate(module, torch.rand(2, 128, 64), **settings).peak.allocated
    model = export(trained(module), (torch.rand(2, 128, 64),), "dynamo")
    assert memest.estimate(model, dropout=True, **settings).peak.allocated >= 0.99 * traced


def test_dropout_between_dense_layers_counts_for_the_pick_after_any_activations():
    layers = [(nn.Linear(64, 64), nn.ReLU(), nn.Hardtanh(0, 20), nn.Dropout()) for _ in range(4)]
    module, x = nn.Sequential(*(layer for each in layers for layer in each), nn.Linear(64, 4)), torch.rand(2, 128, 64)
    settings = {"batch": 4096, "mode": "train", "loss": "mean", "gpu": "h100"}
    traced = memest.estimate(module, x, **settings).peak.allocated
    bound = memest.estimate(export(trained(module), (x,), "script"), dropout=True, inplace=False, **settings)
    assert bound.peak.allocated >= 0.99 * traced
