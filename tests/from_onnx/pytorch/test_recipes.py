"""Optimizers, EMA, channels-last, the language-model loss and automatic checkpoints, for ONNX files."""

import pytest

import memest
from memest.optimizers import OPTIMIZERS, Parameter
from tests.from_onnx.helpers import parse
from tests.models import example

SHAPES = [(7,), (300, 20), (8, 3, 5, 5)]
LANGUAGE_MODEL = parse(
    "g (int64[N,128] ids) => (y) { e = Gather(table, ids)  y = MatMul(e, head) }", table=(10, 8), head=(8, 4096)
)


@pytest.mark.parametrize("name", [name for name in OPTIMIZERS if name != "none"])
def test_the_state_is_what_the_real_optimizer_keeps(name):
    torch = pytest.importorskip("torch")
    pytest.importorskip(OPTIMIZERS[name].factory.partition(".")[0])
    parameters = [torch.ones(shape, requires_grad=True) for shape in SHAPES]
    optimizer = OPTIMIZERS[name].build(parameters)
    sum(each.sum() for each in parameters).backward()
    optimizer.step()
    # The 8-bit code tables are shared, and only a fused optimizer counts its steps on the GPU.
    elsewhere = {"qmap1", "qmap2"} | (set() if name == "adamw-fused" else {"step"})
    for each in parameters:
        real = [value.nbytes for key, value in optimizer.state[each].items() if key not in elsewhere]
        assert OPTIMIZERS[name].state(Parameter(tuple(each.shape), 4)) == real


def test_only_the_foreach_optimizers_hold_a_copy_of_all_parameters_during_their_step():
    def peak(optimizer):
        return memest.estimate(example("resnet50"), "2x3x32x32", optimizer=optimizer).peak.allocated

    copy = 25_557_032 * 4  # torchvision's ResNet-50
    assert peak("adamw") - peak("adamw-fused") == pytest.approx(copy, rel=0.15)
    assert peak("adamw") - peak("rmsprop") == pytest.approx(copy, rel=0.05)


@pytest.mark.parametrize("runtime", ["torch", "keep-all"])
def test_ema_adds_one_copy_of_the_weights(runtime):
    plain, averaged = (memest.estimate(example("unet"), runtime=runtime, ema=ema) for ema in (False, True))
    assert averaged.peak.allocated - plain.peak.allocated == pytest.approx(plain.totals.weights, rel=0.1)


def test_channels_last_spares_a_convolution_its_transposed_copies():
    def workspace(memory_format):
        settings = {"mode": "infer", "precision": "fp16", "gpu": "h100", "memory_format": memory_format}
        return memest.estimate(example("vgg16"), batch=32, **settings).layers[2].workspace

    image = 32 * 64 * 224 * 224 * 2
    assert workspace("channels-last") < image / 10 < image < workspace("contiguous")


def test_the_causal_lm_loss_holds_three_fp32_copies_of_the_logits():
    """In backward: the saved log-softmax, its gradient, and the gradient of the logits."""
    result = memest.estimate(LANGUAGE_MODEL, batch=64, precision="bf16", loss="causal-lm", gpu="a100")
    assert result.peak.allocated == pytest.approx(3 * 64 * 128 * 4096 * 4, rel=0.05)


def test_the_causal_lm_loss_needs_logits():
    with pytest.raises(memest.OptionError, match="tokens x vocabulary"):
        memest.estimate(example("resnet50"), loss="causal-lm")


def test_checkpoint_auto_takes_the_repeated_blocks():
    auto, named = (memest.estimate(example("transformer"), "8x128", checkpoint=each) for each in ("auto", "blocks.*"))
    assert auto.peak == named.peak and not auto.warnings and not named.warnings
    assert any("'blocks.*'" in line for line in auto.assumptions)


@pytest.mark.parametrize(("pattern", "message"), [("auto", "has no effect"), ("features.0", "saves no memory")])
def test_a_checkpoint_that_saves_nothing_is_warned_of(pattern, message):
    assert any(message in line for line in memest.estimate(example("vgg16"), checkpoint=pattern).warnings)


def test_asking_to_train_what_can_not_train_is_warned_of():
    result = memest.estimate(parse("g (float[N,4] x) => (y) { y = Relu(x) }"), mode="train")
    assert result.step.mode == "infer" and "no parameters" in result.warnings[0]
