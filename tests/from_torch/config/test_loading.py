"""What transformers' loader does with a checkpoint on each card. The sizes follow from the formats' layouts."""

from unittest import mock

import pytest
import torch

import memest
from memest.errors import OptionError
from memest.from_torch.libraries.install import libraries_for_scripts
from memest.from_torch.session import tracing
from memest.hardware.select import choose_gpu
from memest.options import Options

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

WIDE = {"hidden_size": 256, "intermediate_size": 512, "num_key_value_heads": 4, "dtype": "bfloat16"}
LAYERS = [(256, 256)] * 8 + [(256, 512)] * 4 + [(512, 256)] * 2  # inputs and outputs of the two blocks' Linears
VALUES = sum(inputs * outputs for inputs, outputs in LAYERS)
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
INT4 = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "quantization_status": "compressed",
    "ignore": ["lm_head"],
    "config_groups": {"all": {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 128}}},
}


def weights(folder, gpu="h100", **settings):
    return memest.estimate(folder, "1x16", gpu=gpu, **{"mode": "infer"} | settings).totals.weights


@pytest.fixture
def others(save_config):
    """The bytes of the weights that no method packs."""
    return weights(save_config(**WIDE)) - 2 * VALUES


def loaded(folder, gpu="h100", then=lambda model: model, **keywords):
    """The bytes that a script holds after it has loaded the model, and the most that it held."""
    with tracing(choose_gpu(gpu).gpu, Options()) as recorder, libraries_for_scripts(recorder):
        model = then(transformers.AutoModelForCausalLM.from_pretrained(folder, device_map="cuda", **keywords))
        live = most = 0
        for allocates, buffer, _, _ in recorder.events:
            live += buffer.size if allocates else -buffer.size
            most = max(most, live)
        del model
    return live, most


def test_fp8_stays_packed_only_from_compute_capability_8_9(save_config, others):
    folder = save_config(**WIDE, quantization_config=FP8)
    assert weights(folder, "rtx4090") == others + VALUES + 4 * VALUES // 128**2
    assert weights(folder, "rtx3090") == others + 2 * VALUES
    assert "has 8.6" in memest.estimate(folder, "1x16", gpu="rtx3090", mode="infer").remarks[0]
    assert loaded(folder, "rtx3090")[0] - loaded(folder, "rtx4090")[0] == VALUES - 4 * VALUES // 128**2


def test_compare_tells_apart_the_cards_of_one_generation(save_config):
    folder, cards = save_config(**WIDE, quantization_config=FP8), ["rtx4090", "rtx3090"]
    rows = memest.compare(folder, "1x16", gpus=cards, mode="infer", memory=None).cards
    assert [row.allocated for row in rows] == [
        memest.estimate(folder, "1x16", gpu=card, mode="infer").peak.allocated for card in cards
    ]
    assert rows[0].allocated != rows[1].allocated


def test_fp8_is_unpacked_for_training_and_where_a_script_asks(save_config, others):
    folder = save_config(**WIDE, quantization_config=FP8)
    assert weights(folder, mode="train") == others + 2 * VALUES
    asked = transformers.FineGrainedFP8Config(dequantize=True)
    assert loaded(folder, quantization_config=asked)[0] == loaded(save_config(**WIDE))[0]


@pytest.mark.parametrize(
    ("gpu", "has_kernels", "is_packed"), [("t4", True, True), ("v100", True, False), ("h100", False, False)]
)
def test_mxfp4_stays_packed_only_with_its_kernels_from_7_5(save_config, gpu, has_kernels, is_packed):
    pytest.importorskip("triton")
    fields = WIDE | {"num_local_experts": 4, "architecture": "GptOssForCausalLM"}
    plain, folder = save_config(**fields), save_config(**fields, quantization_config={"quant_method": "mxfp4"})
    values, biases = 2 * 4 * 3 * 256 * 512, 2 * 4 * (1024 + 256)
    with mock.patch("transformers.quantizers.quantizer_mxfp4.is_kernels_available", return_value=has_kernels):
        saved = loaded(plain, gpu)[0] - loaded(folder, gpu)[0]
        assert not memest.estimate(folder, "2x16", gpu=gpu, generate=4).incomplete
    # Half a byte for each value and a byte for each 32, but the biases are in fp32.
    assert saved == (2 * values - values // 2 - values // 32 - 2 * biases if is_packed else 0)


@pytest.mark.parametrize(
    ("method", "bits", "group"), [("gptq", 4, 128), ("gptq", 8, 32), ("gptq", 4, -1), ("awq", 4, 64)]
)
def test_gptq_and_awq_have_scales_and_zeros_for_each_group(save_config, method, bits, group):
    folder = save_config(**WIDE, quantization_config={"quant_method": method, "bits": bits, "group_size": group})
    groups = sum((inputs // group if group > 0 else 1) * outputs for inputs, outputs in LAYERS)
    indices = 4 * sum(inputs for inputs, _ in LAYERS) if method == "gptq" else 0
    packed = VALUES * bits // 8 + groups * 2 + groups * bits // 8 + indices
    assert loaded(save_config(**WIDE))[0] - loaded(folder)[0] == 2 * VALUES - packed
    result = memest.estimate(folder, "2x16", lora=4)
    assert not result.incomplete
    assert result.totals.optimizer == 2 * 4 * 4 * sum(inputs + outputs for inputs, outputs in LAYERS)


def test_exllama_keeps_a_buffer_where_marlin_cannot_run(save_config):
    folder = save_config(**WIDE, quantization_config={"quant_method": "gptq", "bits": 4, "group_size": 128})
    assert loaded(folder, "v100")[0] - loaded(folder, "t4")[0] == 2 * 256 * 512 + 4 * 8 * 2048 * 512
    with pytest.raises(OptionError, match='GPTQ weights with parallel="fsdp"'):
        memest.estimate(folder, "1x16", devices=2, parallel="fsdp", lora=4)


def test_compressed_tensors_are_unpacked_in_the_first_pass(save_config, others):
    pytest.importorskip("compressed_tensors")
    folder = save_config(**WIDE, quantization_config=INT4)
    result = memest.estimate(folder, "1x16", mode="infer")
    assert loaded(folder)[0] < others + VALUES
    assert result.totals.weights >= others + 2 * VALUES and not result.incomplete


def test_without_its_library_compressed_tensors_count_as_unpacked_with_a_doubt(save_config, others):
    with mock.patch("memest.from_torch.libraries.transformers.quantizers.find_spec", return_value=None):
        result = memest.estimate(save_config(**WIDE, quantization_config=INT4), "1x16", mode="infer")
    assert result.totals.weights == others + 2 * VALUES
    assert "pip install compressed-tensors" in result.doubts[0]


@pytest.mark.parametrize("experts", [8, 1024])
def test_stacking_the_experts_holds_one_stack_twice(save_config, experts):
    fields = {"num_local_experts": experts, "num_hidden_layers": 6, "intermediate_size": 4096 // experts * 8}
    folder = save_config("MixtralForCausalLM", **WIDE | fields)
    gate_and_up = 2 * (4096 * 8) * 256 * 2
    live, most = loaded(folder)
    assert most - live == pytest.approx(gate_and_up, abs=1024)  # the rotary buffers come later
    if experts == 8:
        result = memest.estimate(folder, "1x1", gpu="t4", mode="infer")
        assert result.peak.phase == "setup" and result.peak.allocated == pytest.approx(most, rel=0.01)
        assert result.verdict.needed - result.verdict.context >= most + 4 * gate_and_up


def test_peft_reads_a_whole_adapter_onto_the_gpu_before_it_copies_it(save_config, tmp_path):
    folder = save_config(**WIDE)
    peft.LoraConfig(r=8, target_modules="all-linear").save_pretrained(tmp_path / "adapter")
    adapter = 4 * 8 * sum(inputs + outputs for inputs, outputs in LAYERS)
    live, most = loaded(folder, then=lambda model: peft.PeftModel.from_pretrained(model, tmp_path / "adapter"))
    assert (live, most) == (loaded(folder)[0] + adapter, live + adapter)


def test_transformers_own_load_adapter_loads_only_the_adapter(save_config, tmp_path):
    folder = save_config(**WIDE)
    peft.LoraConfig(r=8, target_modules=["q_proj"]).save_pretrained(tmp_path / "adapter")
    live, _ = loaded(folder, then=lambda model: (model.load_adapter(str(tmp_path / "adapter")), model))
    assert live - loaded(folder)[0] == 2 * 2 * 2 * 8 * 256


def test_the_block_that_the_loader_reserves_is_no_activation(save_config):
    """As one, it would count as a tensor that may leave a gap of its size, and double the need."""
    with tracing(choose_gpu("t4").gpu, Options()) as recorder, libraries_for_scripts(recorder):
        transformers.AutoModelForCausalLM.from_pretrained(save_config(**WIDE), device_map="cuda")
        assert max((buffer for _, buffer, _, _ in recorder.events), key=lambda each: each.size).kind == "weights"


def test_int32_indices_are_copied_to_int64():
    """Unpacking MXFP4 does this with billions of them; the copy was 27% of the peak on an H200."""
    with tracing(choose_gpu("t4").gpu, Options()) as recorder:
        table, positions = torch.ones(16, device="cuda"), torch.zeros(1000, dtype=torch.int32, device="cuda")
        table[positions]
        assert 8000 in [buffer.size for _, buffer, _, _ in recorder.events]
