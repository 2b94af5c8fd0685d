"""Where the rules for ONNX files depend on PyTorch's release, the card or autocast's lists."""

import pytest

import memest
from tests.graph.helpers import parse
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


def test_vgg_at_512_px_reserves_what_an_h100_did():
    """The trees alone predict one workspace 2 MiB too small. It then fits a cached block that the real one doesn't."""
    settings = {"optimizer": "adamw", "loss": "mean", "gpu": "h100", "torch_version": "2.11"}
    peak = memest.estimate(example("vgg16_trunk"), "4x3x512x512", **settings).peak
    assert (peak.allocated, peak.reserved) == (ALLOC, RES)
