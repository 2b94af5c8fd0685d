"""Where the rules for ONNX files depend on PyTorch's release, the card or autocast's lists."""

import pytest

import memest
from memest.kernels.convolution import Convolution, uses_cudnn
from tests.from_onnx.helpers import parse
from tests.models import MIB, example

FP16, FP32 = 2, 4


def estimate(tmp_path, text, stored, **settings):
    path = tmp_path / "model.onnx"
    path.write_bytes(parse(text, opset=23, **stored).SerializeToString())
    return memest.estimate(path, **{"gpu": "h100", "mode": "infer", **settings})


def output_of(result, layer_type):
    return next(layer for layer in result.layers if layer.type == layer_type)


@pytest.mark.parametrize(("version", "holds_scores"), [("2.11", True), ("2.14", False)])
def test_attention_of_rank_3_is_fused_from_torch_2_14(tmp_path, version, holds_scores):
    text = """g (float[8, 4096, 64] x) => (float[8, 4096, 64] y) {
        root = Constant<value = float {0.35}>()
        q = Mul(x, root)
        transposed = Transpose<perm = [0, 2, 1]>(x)
        k = Mul(transposed, root)
        scores = MatMul(q, k)
        weights = Softmax<axis = -1>(scores)
        y = MatMul(weights, x)
    }"""
    result = estimate(tmp_path, text, {}, torch_version=version)
    scores = 8 * 4096 * 4096 * FP32
    assert result.peak.allocated > 2 * scores if holds_scores else result.peak.allocated < 32 * MIB


@pytest.mark.parametrize(
    ("node", "version", "element"),
    [
        ("GridSample(half, grid)", "2.11", FP32),
        ('ScatterElements<reduction = "add">(half, places, x)', "2.11", FP32),
        ("ScatterElements(half, places, half)", "2.11", FP16),
        ("RMSNormalization(half, scale)", "2.11", FP16),
        ("RMSNormalization(half, scale)", "2.12", FP32),
    ],
)
def test_autocast_gives_the_dtype_of_pytorchs_lists(tmp_path, node, version, element):
    """The product makes an fp16 tensor, and the other operands are fp32. Sigmoid shows the dtype that comes out."""
    text = f"""g (float[4, 8, 64, 64] x, float[4, 64, 64, 2] grid, int64[4, 8, 64, 64] places)
        => (float[4, 8, 64, 64] y) {{
        half = MatMul(x, weight)
        result = {node}
        y = Sigmoid(result)
    }}"""
    stored = {"weight": (64, 64), "scale": (64,)}
    result = estimate(tmp_path, text, stored, precision="amp-fp16", torch_version=version)
    assert output_of(result, "Sigmoid").activation == 4 * 8 * 64 * 64 * element


@pytest.mark.parametrize(
    ("dtype", "channels_last", "capability", "cudnn"),
    [
        ("float16", False, (6, 1), False),
        ("float16", False, (7, 0), True),
        ("bfloat16", True, (7, 5), False),
        ("bfloat16", True, (8, 0), True),
    ],
)
def test_cudnn_serves_depthwise_fp16_from_volta_and_bf16_from_ampere(dtype, channels_last, capability, cudnn):
    geometry = (56, 56), (56, 56), (3, 3), (1, 1), (1, 1), (1, 1)
    assert uses_cudnn(Convolution(8, 64, 64, *geometry, 64, False, dtype, channels_last), capability) == cudnn


def test_vgg_at_512_px_reserves_what_an_h100_did():
    """The trees alone predict one workspace 2 MiB too small. It then fits a cached block that the real one doesn't."""
    settings = {"optimizer": "adamw", "loss": "mean", "gpu": "h100", "torch_version": "2.11"}
    peak = memest.estimate(example("vgg16_trunk"), "4x3x512x512", **settings).peak
    assert (peak.allocated, peak.reserved) == (1_810_137_088, 3_653_238_784)
