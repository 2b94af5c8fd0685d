import pytest
import torch
from torch import nn

import memest
from memest.errors import OptionError

pytest.importorskip("peft")
pytest.importorskip("bitsandbytes")

WIDTH, CLASSES = 1024, 10
HEAD = 4 * WIDTH * CLASSES


def layers():
    hidden = [each for _ in range(2) for each in (nn.Linear(WIDTH, WIDTH, bias=False), nn.ReLU())]
    return nn.Sequential(*hidden, nn.Linear(WIDTH, CLASSES, bias=False))


def test_lora_trains_two_thin_matrices_for_each_linear_but_the_head():
    model = layers()
    result = memest.estimate(model, (4, WIDTH), lora=8)
    adapters = 2 * (2 * WIDTH * 8 * 4)
    assert result.totals.optimizer == 2 * adapters
    assert result.totals.weights == 2 * WIDTH * WIDTH * 4 + HEAD + adapters
    assert all(each.requires_grad for each in model.parameters())
    assert type(model[0]) is nn.Linear


@pytest.mark.parametrize("targets", ["q_proj,v_proj", ["q_proj", "v_proj"], "[qv]_proj", "['q_proj', 'v_proj']"])
def test_lora_targets_are_names_or_globs(save_config, targets):
    result = memest.estimate(save_config(), "1x16", lora=4, lora_targets=targets)
    query, value = 4 * (128 + 128), 4 * (128 + 64)
    assert result.totals.optimizer == 2 * 2 * 4 * (query + value)  # two moments, two layers, fp32


def test_a_target_that_names_no_layer_is_refused_with_the_nearest(save_config):
    with pytest.raises(OptionError, match=r"no layer named 'qproj'\. Did you mean q_proj"):
        memest.estimate(save_config(), "1x16", lora=4, lora_targets="v_proj,qproj")


@pytest.mark.parametrize(
    ("quantize", "each_layer"),
    [
        # Half a byte a weight, a byte for each 64, a float for each 256 of those, two code books and an offset.
        ("nf4", WIDTH**2 // 2 + WIDTH**2 // 64 + WIDTH**2 // 64 // 256 * 4 + 4 * (16 + 256 + 1)),
        ("int8", WIDTH**2 + 4 * WIDTH),
    ],
)
def test_quantized_weights_have_the_size_of_their_format(quantize, each_layer):
    result = memest.estimate(layers(), (4, WIDTH), quantize=quantize, mode="infer")
    assert result.totals.weights == pytest.approx(2 * each_layer + HEAD, abs=1024)


def test_the_8_bit_optimizer_keeps_a_byte_for_each_moment_and_a_scale_for_each_256():
    weights = 2 * WIDTH * WIDTH + WIDTH * CLASSES
    state = memest.estimate(layers(), (4, WIDTH), optimizer="adamw-8bit").totals.optimizer
    assert state == 2 * (weights + weights // 256 * 4 + 256 * 4)


def test_a_configs_own_quantization_is_followed(save_config):
    nf4 = {"load_in_4bit": True, "bnb_4bit_use_double_quant": True, "bnb_4bit_compute_dtype": "bfloat16"}
    by_flag = memest.estimate(save_config(), "1x16", quantize="nf4", mode="infer")
    stored = memest.estimate(save_config(quantization_config=nf4), "1x16", mode="infer")
    assert (stored.peak, stored.incomplete) == (by_flag.peak, False)
    hqq = memest.estimate(save_config(quantization_config={"quant_method": "hqq", "nbits": 4}), "1x16", mode="infer")
    assert (hqq.totals.weights, hqq.incomplete) == (by_flag.totals.weights, True)
    assert any("quantized with hqq" in each for each in hqq.warnings)


def test_it_warns_of_experts_that_stay_unquantized_and_of_training_without_adapters(save_config):
    result = memest.estimate(save_config("MixtralForCausalLM", dtype="bfloat16"), "1x16", quantize="nf4")
    assert any("experts' weights are not quantized" in each for each in result.warnings)
    assert any("Quantized weights can't be trained" in each for each in result.warnings)


def test_bitsandbytes_still_computes_on_the_cpu_afterwards():
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    memest.estimate(layers(), (4, WIDTH), quantize="nf4", mode="infer")
    weight = torch.linspace(-1, 1, 256).view(4, 64)
    assert torch.allclose(dequantize_4bit(*quantize_4bit(weight, compress_statistics=True)), weight, atol=0.2)
