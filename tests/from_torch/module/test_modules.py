"""An nn.Module or a factory as the model."""

import threading
from dataclasses import replace

import pytest
import torch
from torch import nn

import memest
import memest.report
from memest.errors import ModelError, OptionError, ShapeError
from memest.from_torch.gpu.record.recorder import Recorder
from memest.from_torch.module.front_end import open_module
from memest.planning.estimate import estimate_of
from memest.planning.job import Job
from tests.docs.pages import blocks
from tests.from_torch.cards import H100, T4


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.act = nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.GELU()

    def forward(self, x):
        return x + self.act(self.norm(self.conv(x)))


def convnet():
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(), nn.Linear(8, 5)
    return nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.MaxPool2d(2), nn.Sequential(Block(), Block(), Block()), *head)


def estimate(model, inputs="4x3x64x64", **settings):
    return memest.estimate(model, inputs, gpu="h100", **settings)


def estimate_here(factory, inputs, **settings):
    """Without the child process that memest.estimate starts for a factory."""
    return estimate_of(Job.of(*open_module(factory, inputs, {"gpu": "h100", **settings})), judged=False)


def bytes_of(tensors):
    return sum(each.nbytes for each in tensors)


def test_rows_have_types_modules_and_windows():
    model = convnet()
    result = estimate(model)
    rows = {row.name: row for row in result.layers}
    assert [(row.type, row.module) for row in result.layers[:6]] == [
        *[("Conv", "0"), ("MaxPool", "1"), ("Conv", "2.0.conv")],
        *[("BatchNorm", "2.0.norm"), ("Gelu", "2.0.act"), ("Add", "2.0")],
    ]
    assert (rows["0"].activation, rows["0"].outputs[0].shape) == (4 * 8 * 32 * 32 * 4, (4, 8, 32, 32))
    assert rows["1"].saved == 4 * 8 * (32 * 32 * 4 + 16 * 16 * 8)  # its input, and an int64 index for each output
    first, last = rows["0"].window, rows["2.2.add"].window
    assert (first.support, first.stride, first.padding, first.filters) == ((3, 3), (2, 2), (1, 1, 1, 1), 8)
    assert (last.field_size, last.field_stride) == ((3 + 2 + 3 * 2 * 4,) * 2, (4, 4))
    assert result.totals.weights == bytes_of(model.state_dict().values())
    assert result.totals.optimizer == 2 * bytes_of(model.parameters())
    assert (result.kind, result.step.loss, result.outputs[0].shape) == ("module", "cross-entropy", (4, 5))
    assert "rf size" in memest.report.render(result, "simplenn")


def test_the_module_is_left_as_it_was():
    model = convnet().eval()
    model.lock, model.calls = threading.Lock(), []
    model[0].register_forward_hook(lambda module, args, y: setattr(module, "seen", y))
    model[0].weight.grad = gradient = torch.ones_like(model[0].weight)
    state, random = {name: x.clone() for name, x in model.state_dict().items()}, torch.get_rng_state()
    estimate(model, precision="bf16", freeze="0", checkpoint="auto", memory_format="channels-last")
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert not any(part.training or "forward" in vars(part) or hasattr(part, "seen") for part in model.modules())
    assert all(p.requires_grad and p.is_contiguous() for p in model.parameters()) and model[0].weight.grad is gradient
    assert torch.equal(torch.get_rng_state(), random)


def test_options_change_what_they_should():
    model = convnet()
    weights, trained = bytes_of(model.state_dict().values()), bytes_of(model.parameters())
    plain = estimate(model)
    assert estimate(model, freeze=["0", "2.?"]).totals.optimizer == 2 * bytes_of(model[-1].parameters())
    assert estimate(model, precision="bf16", optimizer="sgd-momentum").totals.optimizer == trained // 2
    assert estimate(model, ema=True).totals.weights == 2 * weights
    assert estimate(model, batch=9).inputs[0].shape == (9, 3, 64, 64)
    block_input = 4 * 8 * 16 * 16 * 4
    for patterns in ("auto", "2.?"):  # a block keeps its input alone, in place of that and two more of its size
        assert plain.totals.saved - estimate(model, checkpoint=patterns).totals.saved >= 3 * 2 * block_input
    wide = nn.Sequential(nn.Linear(512, 512), nn.Tanh(), nn.Linear(512, 512))
    once, again = (estimate(wide, "4096x512", optimizer="none", accumulate=each) for each in (False, True))
    assert again.peak.allocated - once.peak.allocated >= wide[0].weight.nbytes


def test_a_teacher_under_no_grad_saves_nothing():
    class Distil(nn.Module):
        def __init__(self):
            super().__init__()
            self.teacher, self.student = convnet(), convnet()

        def forward(self, x):
            with torch.no_grad():
                target = self.teacher(x)
            return {"loss": (self.student(x) - target).square().mean(), "target": target}

    result = estimate(model := Distil())
    assert not any(row.saved or row.gradient for row in result.layers if row.module.startswith("teacher"))
    assert result.totals.optimizer == 2 * bytes_of(model.student.parameters()) and "own" in result.step.loss


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.rnn, self.head = nn.Embedding(50, 8), nn.GRU(8, 8, batch_first=True), nn.Linear(8, 50)
        self.head.weight = self.embed.weight

    def forward(self, ids, lengths=None, scale=1.0):
        x = self.embed(ids) * scale
        if lengths is None:
            return self.head(self.rnn(x)[0])
        packed = nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        return self.head(nn.utils.rnn.pad_packed_sequence(self.rnn(packed)[0], batch_first=True)[0])


def test_keywords_ties_packed_sequences_and_a_meta_module():
    with torch.device("meta"):
        model = Tagger()
    inputs = {"ids": torch.ones(3, 9, dtype=torch.int64), "lengths": torch.tensor([4, 7, 2]), "scale": 2.0}
    result = estimate(model, inputs, batch=6)
    assert result.outputs[0].shape == (6, 7, 50) and [each.name for each in result.inputs] == ["ids", "lengths"]
    assert result.totals.optimizer == 2 * bytes_of(model.parameters())
    assert estimate(model, "3x5", loss="causal-lm").inputs[0].dtype == "int64"


def test_stock_sequence_modules_have_the_batch_second():
    assert estimate(nn.LSTM(4, 4), "7x2x4", mode="infer", batch=5).outputs[0].shape == (7, 5, 4)


def test_sizes_change_on_every_input_that_shares_them():
    inputs = torch.ones(2, 3, 40, 80), torch.ones(2, 40, 80), torch.ones(2, 80)
    front_end, options = open_module(convnet(), inputs, {})
    assert front_end.size(options) == 80
    assert list(front_end.with_size(options, 20).inputs.values()) == [(2, 3, 10, 20), (2, 10, 20), (2, 80)]


def test_the_third_step_is_what_running_it_would_give(monkeypatch):
    short = estimate(convnet(), precision="amp-bf16")
    monkeypatch.setattr(Recorder, "is_steady", lambda self: False)
    full = estimate(convnet(), precision="amp-bf16")
    assert (short.peak, short.run, short.layers) == (full.peak, full.run, full.layers)


def test_traces_are_shared_between_cards_with_the_same_kernels():
    front_end, options = open_module(convnet(), "2x3x32x32", {"mode": "infer"})
    trace = front_end.trace(options, H100)
    assert front_end.trace(replace(options, memory=1 << 30, batch=2), replace(H100, total=1 << 34)) is trace
    assert front_end.trace(options, T4) is not trace


def test_a_factory_in_a_file_or_a_package(tmp_path, monkeypatch):
    source = "import torch\n\ndef big():\n    return torch.nn.Linear(1 << 15, 1 << 15, bias=False).cuda()\n\nsize = 3\n"
    (tmp_path / "memest_test_net.py").write_text(source)
    monkeypatch.chdir(tmp_path)
    for name in ("memest_test_net.py:big", "memest_test_net:big()"):
        assert estimate_here(name, "1x32768", mode="infer").totals.weights == 4 << 30
    for name, message in {
        "memest_test_net:bog": "has no bog. Did you mean big",
        "memest_test_net:size": "must give an nn.Module",
        "absent.py:big": "no file absent.py",
        "memest_absent.net:big": "no module memest_absent",
        "torch.nn:Linear": "TypeError",
    }.items():
        with pytest.raises(ModelError, match=message):
            estimate_here(name, "1x4")


def test_refusals_name_the_cause():
    for kind in (ModelError, ShapeError):
        with pytest.raises(kind, match=r"Linear fails on input \[3, 5\].*example inputs"):
            estimate(nn.Linear(4, 2), torch.zeros(3, 5))
    with pytest.raises(OptionError, match="needs example inputs"):
        estimate(nn.Linear(4, 2), None)
    with pytest.raises(OptionError, match=r"matches no module. Paths look like: 2.0.conv"):
        estimate(convnet(), freeze="conv")
    with pytest.raises(OptionError, match="nothing to train"):
        estimate(convnet(), freeze="*")
    assert "dropout" in estimate(convnet(), dropout=False).warnings[0]
    assert estimate(nn.ReLU()).step.mode == "infer"


def test_a_detector_is_trained_on_its_own_losses():
    detection = pytest.importorskip("torchvision").models.detection
    backbone = nn.Conv2d(3, 8, 16, 16)
    backbone.out_channels = 8
    model = detection.FasterRCNN(backbone, 3, min_size=128, max_size=128, **small_anchors(detection))
    target = {"boxes": torch.tensor([[8.0, 8, 60, 90]]), "labels": torch.tensor([1])}
    result = estimate(model, ([torch.rand(3, 128, 128)], [target]), batch=2, precision="amp-fp16")
    scores = next(row for row in result.layers if row.name.endswith("cls_score"))
    assert scores.outputs[0].shape == (2 * 32, 3) and "own" in result.step.loss and not result.incomplete
    assert any("upper bound" in each for each in result.assumptions)
    assert estimate(model, "2x3x128x128", mode="infer").outputs[0].shape == (100, 4)


def small_anchors(detection):
    return {
        "rpn_anchor_generator": detection.rpn.AnchorGenerator(((32, 64),), ((1.0,),)),
        "box_batch_size_per_image": 32,
    }


class Hooked(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.features = convnet(), []
        self.body[0].register_forward_hook(lambda module, args, y: self.features.append(y))

    def forward(self, x):
        return self.body(x).sum() + self.features.pop().sum()


def test_a_hook_that_closes_over_the_module_reaches_the_copy():
    model = Hooked()
    assert "own" in estimate(model).step.loss and not model.features


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("wrap", [torch.jit.script, nn.DataParallel, torch.fx.symbolic_trace])
def test_a_wrapped_module_has_the_same_peak_and_stays_untouched(wrap):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Conv2d(8, 8, 3))
    wrapped, device = wrap(model), model[0].weight.device  # DataParallel moves it to a real GPU, if there is one
    assert estimate(wrapped).peak.allocated == estimate(model).peak.allocated
    assert model[1].num_batches_tracked == 0 and all(p.grad is None and p.device == device for p in model.parameters())


def test_a_lazy_module_stays_lazy():
    model = nn.LazyLinear(10, bias=False)
    assert estimate(model, "4x25").totals.weights == 1000 and model.has_uninitialized_params()


def test_a_loop_that_waits_for_the_weights_is_ended(monkeypatch):
    class Solver(nn.Linear):
        def forward(self, x):
            while x.norm() > 1e-3:
                x = super().forward(x)
            return x

    monkeypatch.setattr("memest.from_torch.module.front_end._MAX_GUESSES", 20)
    with pytest.raises(ModelError, match=r"a loop at test_modules.py:\d+"):
        estimate(Solver(4, 4), "2x4")


def test_the_manual_runs():
    pytest.importorskip("torchvision")
    names = {}
    for block in blocks("docs/models.md", "python"):
        exec(block, names)
    assert all(parameter.is_cpu for parameter in names["detector"].parameters())


def test_a_factory_runs_as_its_own_program(tmp_path, capsys):
    (tmp_path / "memest_test_neighbour.py").write_text("")
    (tmp_path / "net.py").write_text(
        "import argparse, torch\n"
        "argparse.ArgumentParser().parse_args()\n"
        "class Net(torch.nn.Linear):\n"
        "    def __init__(self):\n"
        "        super().__init__(4, 4)\n"
        "    def forward(self, x):\n"
        "        import memest_test_neighbour\n"
        "        print('running')\n"
        "        return super().forward(x)\n"
    )
    with torch.inference_mode():
        assert estimate_here(f"{tmp_path / 'net.py'}:Net", "2x4").totals.optimizer == 2 * 4 * 20
    printed = capsys.readouterr()
    assert not printed.out and "running" in printed.err


# torch.cuda.max_memory_allocated() over three steps at 128x3x224x224, on an H100 80GB with torch 2.11.0+cu130.
RESNET18_ON_AN_H100 = [
    ({"mode": "infer"}, 1_058_737_152),
    ({"optimizer": "none"}, 3_025_375_232),
    ({"precision": "amp-bf16"}, 1_870_330_880),
]


@pytest.mark.parametrize(("settings", "measured"), RESNET18_ON_AN_H100)
def test_the_peak_is_what_a_gpu_measured(settings, measured):
    torchvision = pytest.importorskip("torchvision")
    with torch.device("meta"):
        model = torchvision.models.resnet18()
    result = estimate(model, "128x3x224x224", torch_version="2.11", **settings)
    assert result.peak.allocated == pytest.approx(measured, rel=0.002)
