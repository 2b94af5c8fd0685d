"""Models that read images. The token counts follow from each architecture's patches and tiles."""

import json

import pytest

import memest
from memest.errors import OptionError, ShapeError
from tests.from_torch.configs import SMALL

transformers = pytest.importorskip("transformers")
pytest.importorskip("torchvision")

TEXT = {**SMALL, "num_key_value_heads": 2, "max_position_embeddings": 8192}
VISION = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
ROTARY = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 6, 6]}}
QWEN = {"depth": 2, "num_heads": 2, "hidden_size": 32, "intermediate_size": 64, "out_hidden_size": 128}
MLLAMA = {"num_global_layers": 1, "intermediate_layers_indices": [0], "vision_output_dim": 64, "image_size": 56}
# The text's fields, the vision tower's, the others, and the tokens of a 1024x1024 image.
MODELS = {
    "Llava": ({}, VISION | {"image_size": 112, "patch_size": 14}, {}, 8 * 8),
    "LlavaNext": ({}, VISION | {"image_size": 336, "patch_size": 14}, {}, 24 * 24 + 48 * (48 + 1)),
    "Qwen2VL": (ROTARY, {"depth": 2, "num_heads": 2, "embed_dim": 32, "hidden_size": 128}, {}, round(1024 / 28) ** 2),
    "Qwen2_5_VL": (ROTARY, QWEN, {}, round(1024 / 28) ** 2),
    "Qwen3VL": (ROTARY | {"head_dim": 32}, QWEN | {"deepstack_visual_indexes": [0]}, {}, (1024 // 32) ** 2),
    "Gemma3": ({}, VISION | {"image_size": 448, "patch_size": 14}, {"mm_tokens_per_image": 64}, 64),
    "PaliGemma": ({}, VISION | {"image_size": 224, "patch_size": 14}, {"projection_dim": 128}, 16 * 16),
    "Idefics3": ({}, VISION | {"image_size": 64, "patch_size": 16}, {"pad_token_id": 0}, (4 * 4 + 1) * 4),
    "Mistral3": ({}, VISION | {"image_size": 1540, "patch_size": 14}, {}, (-(-1024 // 28)) ** 2),
    "InternVL": ({}, VISION | {"image_size": [56, 56]}, {}, None),
    "Mllama": ({"cross_attention_layers": [1]}, VISION | MLLAMA, {}, 1),
}


@pytest.fixture
def save(tmp_path):
    def save(name, **more):
        text, vision, fields, _ = MODELS[name]
        architecture = f"{name}ForConditionalGeneration"
        kind = getattr(transformers, architecture).config_class
        token = "image_token_index" if hasattr(kind, "image_token_index") else "image_token_id"
        fields = {"text_config": TEXT | text, "vision_config": dict(vision), token: 999, **fields, **more}
        kind(architectures=[architecture], dtype="bfloat16", **fields).save_pretrained(tmp_path)
        return tmp_path

    return save


def shapes(result):
    return {each.name: each.shape for each in result.inputs}


@pytest.mark.parametrize("name", MODELS)
def test_an_image_is_given_by_default_and_its_tower_is_trained(save, name):
    result = memest.estimate(save(name))
    assert not result.incomplete, result.doubts
    assert any(row.saved for row in result.layers if "vis" in row.name)
    if tokens := MODELS[name][3]:
        assert shapes(result)["input_ids"] == (1, 1024 + tokens)


@pytest.mark.parametrize("name", ["Qwen2_5_VL", "Gemma3", "Mllama"])
def test_generation_has_the_images_in_its_cache(save, name):
    result = memest.estimate(save(name), ["2x200", "images:2x3x224x224"], generate=40)
    assert not result.incomplete
    head = 256 if name == "Gemma3" else 32
    # Mllama's second layer attends to four tiles of 4x4 patches and a class token, and not to the text.
    positions = 239 + (4 * 17 if name == "Mllama" else 239)
    assert result.totals.kv_cache == 2 * positions * (2 * 2 * head) * 2


@pytest.mark.parametrize("images", ["images:2x3x3x56x84", "pixel_values:6x3x56x84", "2x3x3x56x84"])
def test_the_images_are_set_by_their_size_before_the_processor(save, images):
    result = memest.estimate(save("Qwen2VL"), ["2x100", images], mode="infer")
    assert shapes(result) == {"input_ids": (2, 100), "pixel_values": (6 * 4 * 6, 1176), "image_grid_thw": (6, 3)}


def test_a_length_with_no_room_for_the_image_is_that_of_the_text(save):
    result = memest.estimate(save("Llava"), ["2x10", "attention_mask:2x10"], mode="infer")
    assert shapes(result)["input_ids"] == shapes(result)["attention_mask"] == (2, 10 + 64)


def test_the_saved_settings_of_the_processor_come_before_its_defaults(save):
    folder = save("Qwen2VL")
    (folder / "preprocessor_config.json").write_text(json.dumps({"min_pixels": 3136, "max_pixels": 280 * 280}))
    assert shapes(memest.estimate(folder, mode="infer"))["pixel_values"] == (20 * 20, 1176)


def test_fit_scales_the_images_with_the_batch_and_keeps_them_as_the_prompt_grows(save):
    folder = save("Llava")
    pick = memest.fit(folder, "1x112", memory="2GiB", max_batch=6, mode="infer")
    assert shapes(pick) == {"input_ids": (6, 112), "pixel_values": (6, 3, 112, 112)}
    pick = memest.fit(folder, "1x112", memory="2GiB", solve="size", mode="infer")
    assert shapes(pick) == {"input_ids": (1, 8192), "pixel_values": (1, 3, 112, 112)}


def test_an_image_that_cannot_be_made_is_a_doubt_unless_the_job_is_text_alone(save):
    folder = save("Llava")
    (folder / "preprocessor_config.json").write_text(json.dumps({"size": 50, "crop_size": 50}))
    result = memest.estimate(folder, gpu="t4")
    assert result.verdict.unsure and "text_only=True" in result.doubts[0]
    alone = memest.estimate(folder, gpu="t4", text_only=True)
    assert alone.verdict.fits and shapes(alone) == {"input_ids": (1, 1024)}


def test_sound_is_a_doubt_unless_the_job_is_text_alone(tmp_path):
    audio = {"d_model": 32, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 64}
    config = transformers.Qwen2AudioConfig(audio_config=audio, text_config=dict(TEXT), audio_token_index=999)
    config.architectures = ["Qwen2AudioForConditionalGeneration"]
    config.save_pretrained(tmp_path)
    assert "reads sound" in memest.estimate(tmp_path, "1x16", mode="infer").doubts[0]
    assert not memest.estimate(tmp_path, "1x16", mode="infer", text_only=True).incomplete


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (["2x99", "images:3x3x64x64"], "3 images can't be shared equally among 2"),
        (["images:1x64x64x3"], "batch x 3 x height x width"),
        (["images:1x3x99999x99999"], "at most"),
        (["imgs:1x3x64x64"], "Did you mean images"),
    ],
)
def test_wrong_images_are_refused(save, inputs, message):
    with pytest.raises(ShapeError, match=message):
        memest.estimate(save("Llava"), inputs)


def test_images_and_text_alone_contradict_each_other(save):
    with pytest.raises(OptionError, match="Keep one"):
        memest.estimate(save("Llava"), "images:1x3x64x64", text_only=True)
