import json

import pytest
import torch

import memest
from memest.errors import ModelError, OptionError, ShapeError

transformers = pytest.importorskip("transformers")

T5 = {"vocab_size": 500, "d_model": 64, "d_kv": 16, "d_ff": 128, "num_layers": 2, "num_heads": 4}
WHISPER = {"encoder_layers": 1, "decoder_layers": 1, "max_source_positions": 50}
WAV2VEC2 = {"conv_dim": (32,) * 7, "vocab_size": 32}


def real_model(folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    with torch.device("meta"):
        return getattr(transformers, config.architectures[0])._from_config(config)


@pytest.mark.parametrize(
    ("architecture", "fields", "name", "shape"),
    [
        ("MixtralForCausalLM", {"num_local_experts": 4}, "input_ids", (1, 1024)),
        ("BertForMaskedLM", {"max_position_embeddings": 64}, "input_ids", (1, 64)),
        ("RobertaForSequenceClassification", {"max_position_embeddings": 66, "pad_token_id": 1}, "input_ids", (1, 64)),
        ("T5ForConditionalGeneration", {"small": False, **T5}, "input_ids", (1, 1024)),
        ("ViTForImageClassification", {"image_size": 64}, "pixel_values", (1, 3, 64, 64)),
        ("WhisperForConditionalGeneration", {"small": False, **WHISPER}, "input_features", (1, 80, 100)),
        ("Wav2Vec2ForCTC", WAV2VEC2, "input_values", (1, 160_000)),
    ],
)
def test_each_kind_of_model_trains_on_its_own_loss_with_a_stated_input(save_config, architecture, fields, name, shape):
    folder = save_config(architecture, **fields)
    result = memest.estimate(folder)
    trained = sum(each.nbytes for each in real_model(folder).parameters() if each.requires_grad)
    assert result.totals.optimizer == pytest.approx(2 * trained, rel=0.002)
    assert (result.kind, result.step.loss) == ("config", "the model's own")
    assert (result.inputs[0].name, result.inputs[0].shape) == (name, shape)
    assert any(f"{name} is taken to be {'x'.join(map(str, shape))}" in each for each in result.assumptions)


@pytest.mark.parametrize(("gpu", "precision"), [("t4", "fp16"), ("rtx4090", "amp-bf16")])
def test_experts_are_modelled_in_full_where_the_grouped_kernel_is_not_used(save_config, gpu, precision):
    result = memest.estimate(save_config("MixtralForCausalLM"), "2x64", gpu=gpu, precision=precision)
    assert (result.incomplete, result.warnings) == (False, ())


def test_a_mask_means_a_padded_batch_which_takes_more(save_config):
    folder = save_config(dtype="bfloat16")
    plain, padded = (memest.estimate(folder, each).totals.saved for each in ("2x256", "attention_mask:2x256"))
    assert padded >= plain + 2 * 256 * 256 * 2


def test_the_precision_is_the_configs_and_mixed_precision_doubles_it(save_config):
    folder = save_config(dtype="bfloat16")
    parameters = real_model(folder).num_parameters()
    own, mixed = memest.estimate(folder, "1x16"), memest.estimate(folder, "1x16", precision="amp-bf16")
    assert (own.step.precision, own.totals.optimizer, mixed.totals.optimizer) == (
        "bf16",
        4 * parameters,
        8 * parameters,
    )
    assert any("keeps the weights in fp32" in each for each in (*mixed.assumptions, *mixed.warnings))


def test_a_config_reads_the_same_however_it_was_saved(save_config, tmp_path):
    folder = save_config()
    text = (folder / "config.json").read_text().replace("\n", "\r\n")
    expected = memest.estimate(folder, "1x16", mode="infer").peak
    for encoding in ("utf-8-sig", "utf-16"):
        (path := tmp_path / f"my {encoding}.JSON").write_bytes(text.encode(encoding))
        assert memest.estimate(path, "1x16", mode="infer").peak == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("<!doctype html>", "not valid JSON.*save the raw file"),
        ("[1, 2]", 'has no "model_type"'),
        ('{"peft_type": "LORA", "r": 8, "base_model_name_or_path": "acme/tiny"}', "hf:acme/tiny, with lora=8"),
        ('{"model_type": "lama"}', "doesn't know. Did you mean llama"),
        ('{"model_type": "llama", "hidden_size": "wide"}', "transformers refuses.*hidden_size"),
        ('{"model_type": "llama", "num_hidden_layers": 1000000}', "at most 1,024 layers"),
    ],
)
def test_a_file_that_is_no_usable_config_says_why(tmp_path, content, message):
    (path := tmp_path / "config.json").write_text(content)
    with pytest.raises(ModelError, match=message):
        memest.estimate(path)


def test_an_adapters_folder_points_to_its_base_model(tmp_path):
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA", "base_model_name_or_path": "acme/tiny"}')
    with pytest.raises(ModelError, match="Estimate its base model, hf:acme/tiny"):
        memest.estimate(tmp_path)


def test_a_config_without_architectures_says_which_class_it_took(tmp_path):
    (path := tmp_path / "config.json").write_text('{"model_type": "gpt2", "n_layer": 1, "n_embd": 48}')
    assert any("GPT2LMHeadModel" in each for each in memest.estimate(path, "1x8", mode="infer").assumptions)


@pytest.mark.parametrize(
    ("inputs", "settings", "error", "message"),
    [
        ("2048", {}, ShapeError, "batch x length, such as 2x2048"),
        ("input_id:2x16", {}, ShapeError, "Did you mean input_ids"),
        ("1x65", {}, ShapeError, "has 64 positions, and this job needs 65"),
        ("1x16", {"generate": 4}, OptionError, "needs a model that writes text"),
        ("1x16", {"runtime": "onnxruntime"}, OptionError, "needs an ONNX file"),
    ],
)
def test_a_job_that_the_model_cant_run_is_refused(save_config, inputs, settings, error, message):
    with pytest.raises(error, match=message):
        memest.estimate(save_config("BertForMaskedLM", max_position_embeddings=64), inputs, **settings)


def test_rotary_positions_run_past_their_length_but_a_search_stops_there(save_config):
    folder = save_config(max_position_embeddings=128)
    assert any("made for 128 positions" in each for each in memest.estimate(folder, "1x256", mode="infer").warnings)
    pick = memest.fit(folder, "1x32", mode="infer", gpu="t4", solve="size")
    assert (pick.size, pick.limited_by) == (128, "model")


def test_a_models_own_code_runs_only_when_it_is_trusted(save_config, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path)  # so that sys.path is put back
    folder, witness = save_config(), tmp_path / "ran"
    plain = memest.estimate(folder, "1x16", mode="infer").peak
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnForCausalLM"}
    own = {"model_type": "own", "architectures": ["OwnForCausalLM"], "auto_map": classes}
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | own))
    (folder / "own.py").write_text(
        f"import transformers\nopen({str(witness)!r}, 'w').close()\n"
        "class OwnConfig(transformers.LlamaConfig):\n    model_type = 'own'\n"
        "class OwnForCausalLM(transformers.LlamaForCausalLM):\n    config_class = OwnConfig\n"
    )
    with pytest.raises(ModelError, match=r"own Python code.*trust.remote.code"):
        memest.estimate(folder, "1x16")
    assert not witness.exists()
    assert memest.estimate(folder, "1x16", mode="infer", trust_remote_code=True).peak.allocated == plain.allocated
