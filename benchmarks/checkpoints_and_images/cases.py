"""Models with the widths of published ones and fewer layers, and the jobs that are recorded on them."""

from copy import deepcopy

import transformers


def text(width, inner, layers, heads, key_heads, vocabulary=32000, **more):
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers, "vocab_size": vocabulary}
    return {**sizes, "num_attention_heads": heads, "num_key_value_heads": key_heads, "pad_token_id": 0, **more}


def vision(width, inner, layers, heads, side, patch, **more):
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers}
    return {**sizes, "num_attention_heads": heads, "image_size": side, "patch_size": patch, **more}


def both(text_config, vision_config, token="image_token_id", **more):
    return {"text_config": text_config, "vision_config": vision_config, token: IMAGE_TOKEN, **more}


def rotary(*section):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": list(section)}}


def compressed(layout, weights, inputs=None):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    fields = {"format": layout, "config_groups": {"group_0": group}, "ignore": ["lm_head"]}
    return {"quant_method": "compressed-tensors", "quantization_status": "compressed", **fields}


IMAGE_TOKEN = 31000
SIGLIP = {"model_type": "siglip_vision_model", "vision_use_head": False}
QWEN3 = text(2560, 9728, 6, 32, 8, head_dim=128)
QWEN3_MOE = text(2048, 6144, 6, 32, 4, head_dim=128, num_experts=48, num_experts_per_tok=8, moe_intermediate_size=768)
GPT_OSS = text(2880, 2880, 2, 64, 8, num_local_experts=16)
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
MXFP4 = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}
INT4 = compressed("pack-quantized", {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 128})
FLOAT8 = {"num_bits": 8, "type": "float"}
W8A8 = compressed("float-quantized", FLOAT8 | {"strategy": "channel"}, FLOAT8 | {"strategy": "token", "dynamic": True})

# fmt: off
MODELS = {
    "qwen2.5-vl": ("Qwen2_5_VLForConditionalGeneration", both(
        text(2048, 11008, 4, 16, 2, **rotary(16, 24, 24)),
        {"depth": 6, "hidden_size": 1280, "out_hidden_size": 2048, "fullatt_block_indexes": [2, 5]})),
    "qwen3-vl": ("Qwen3VLForConditionalGeneration", both(
        text(2048, 6144, 6, 16, 8, **rotary(24, 20, 20)),
        {"depth": 6, "hidden_size": 1024, "out_hidden_size": 2048, "deepstack_visual_indexes": [1, 2, 3]})),
    "llava-next": ("LlavaNextForConditionalGeneration", both(
        text(4096, 14336, 4, 32, 8, model_type="mistral"), vision(1024, 4096, 8, 16, 336, 14), "image_token_index")),
    "gemma3": ("Gemma3ForConditionalGeneration", both(
        text(2560, 10240, 6, 8, 4, sliding_window=1024), vision(1152, 4304, 6, 16, 896, 14, vision_use_head=False),
        "image_token_index")),
    "paligemma": ("PaliGemmaForConditionalGeneration", both(
        text(2048, 16384, 3, 8, 1), vision(1152, 4304, 6, 16, 448, 14, **SIGLIP), "image_token_index")),
    "smolvlm": ("Idefics3ForConditionalGeneration", both(
        text(576, 1536, 12, 9, 3), vision(768, 3072, 6, 12, 512, 16), scale_factor=4, pad_token_id=0)),
    "mistral3": ("Mistral3ForConditionalGeneration", both(
        text(5120, 16384, 3, 32, 8, head_dim=128), vision(1024, 4096, 6, 16, 1540, 14), "image_token_index")),
    "mllama": ("MllamaForConditionalGeneration", both(
        text(4096, 14336, 4, 32, 8, cross_attention_layers=[1, 3]),
        {"num_hidden_layers": 5, "num_global_layers": 2, "intermediate_layers_indices": [0, 1, 2, 3, 4],
         "image_size": 560}, "image_token_index")),
    "internvl": ("InternVLForConditionalGeneration", both(text(1536, 8960, 6, 12, 2), {"num_hidden_layers": 6})),
    "mixtral": ("MixtralForCausalLM", text(2048, 7168, 4, 16, 4)),
    "qwen3-moe": ("Qwen3MoeForCausalLM", QWEN3_MOE),
    "qwen3": ("Qwen3ForCausalLM", QWEN3),
    "qwen3-fp8": ("Qwen3ForCausalLM", QWEN3 | {"quantization_config": FP8}),
    "qwen3-moe-fp8": ("Qwen3MoeForCausalLM", QWEN3_MOE | {"quantization_config": FP8}),
    "gpt-oss": ("GptOssForCausalLM", GPT_OSS | {"quantization_config": MXFP4}),
    "qwen3-int4": ("Qwen3ForCausalLM", QWEN3 | {"quantization_config": INT4}),
    "olmoe": ("OlmoeForCausalLM", text(1024, 512, 16, 8, 8, num_experts=64, num_experts_per_tok=8)),
    "mixtral-deep": ("MixtralForCausalLM", text(1024, 3584, 20, 8, 2)),
    "qwen2-moe": ("Qwen2MoeForCausalLM", text(2048, 5632, 6, 16, 16, num_experts=24, moe_intermediate_size=1408)),
    "mixtral-fp8": ("MixtralForCausalLM", text(2048, 4096, 8, 16, 4, quantization_config=FP8)),
    "gpt-oss-deep": ("GptOssForCausalLM", text(2880, 2880, 6, 64, 8, num_local_experts=8, quantization_config=MXFP4)),
    "llama-int4": ("LlamaForCausalLM", text(2048, 8192, 8, 32, 8, quantization_config=INT4)),
    "qwen3-w8a8": ("Qwen3ForCausalLM", QWEN3 | {"quantization_config": W8A8}),
}
# Each model's image processor, its published settings, and the tokens of one of the images in JOBS.
PROCESSORS = {
    "qwen2.5-vl": ("Qwen2VLImageProcessor", {"min_pixels": 3136, "max_pixels": 12845056}, (1036 // 28) ** 2),
    "qwen3-vl": ("Qwen2VLImageProcessor", {"patch_size": 16, "min_pixels": 65536, "max_pixels": 1 << 24}, 24 * 32),
    "llava-next": ("LlavaNextImageProcessor", {"size": {"shortest_edge": 336}, "crop_size": 336}, 576 + 48 * 49),
    "gemma3": ("Gemma3ImageProcessor", {"size": {"height": 896, "width": 896}}, 256),
    "paligemma": ("SiglipImageProcessor", {"size": {"height": 448, "width": 448}}, 1024),
    "smolvlm": ("Idefics3ImageProcessor", {"size": {"longest_edge": 2048}, "max_image_size": {"longest_edge": 512}},
                17 * 64),
    "mistral3": ("PixtralImageProcessor", {"size": {"longest_edge": 1540}, "patch_size": 28}, 37 * 37),
    "mllama": ("MllamaImageProcessor", {"size": {"height": 560, "width": 560}}, 1),
    "internvl": ("GotOcr2ImageProcessor", {"size": {"height": 448, "width": 448}, "crop_to_patches": True}, 10 * 256),
}
# fmt: on

# "kernels" says that the kernels package is installed, and "adapter" that a script loads a LoRA adapter of that rank.
JOBS = [
    {"model": "qwen2.5-vl", "inputs": ["1x2048"]},
    {"model": "qwen3-vl", "inputs": ["2x2048", "images:2x2x3x768x1024"], "generate": 24},
    {"model": "llava-next", "inputs": ["2x3072"], "generate": 24},
    {"model": "gemma3", "inputs": ["2x1024"], "lora": 16, "checkpoint": "auto"},
    {"model": "paligemma", "inputs": ["2x1280"]},
    {"model": "smolvlm", "inputs": ["2x1536"]},
    {"model": "mistral3", "inputs": ["2x1536"], "mode": "infer"},
    {"model": "mllama", "inputs": ["2x256"], "generate": 24},
    {"model": "internvl", "inputs": ["1x3072"], "lora": 16},
    {"model": "mixtral", "inputs": ["1x128"], "generate": 16},
    {"model": "qwen3-moe", "inputs": ["1x256"], "mode": "infer"},
    {"model": "qwen3-moe", "inputs": ["2x1024"], "mode": "infer"},
    {"model": "qwen3-fp8", "inputs": ["1x64"], "lora": 8, "checkpoint": "auto"},
    {"model": "qwen3-moe-fp8", "inputs": ["1x64"], "mode": "infer", "dequantize": True},
    {"model": "gpt-oss", "inputs": ["1x128"], "generate": 16},
    {"model": "qwen3-int4", "inputs": ["1x256"], "generate": 16},
    {"model": "qwen3-w8a8", "inputs": ["2x1024"], "mode": "infer"},
    {"model": "qwen3", "inputs": ["1x64"], "mode": "infer", "adapter": 256},
    {"model": "qwen3-fp8", "inputs": ["2x1024"], "mode": "infer", "kernels": True},
    {"model": "qwen3-moe-fp8", "inputs": ["2x1024"], "mode": "infer", "kernels": True},
    {"model": "gpt-oss", "inputs": ["2x512"], "mode": "infer", "kernels": True},
    # These are held out, like the first nine. The rules for loading were fitted on those between.
    {"model": "olmoe", "inputs": ["1x256"], "generate": 16},
    {"model": "mixtral-deep", "inputs": ["2x256"], "mode": "infer"},
    {"model": "qwen2-moe", "inputs": ["1x512"], "lora": 8, "checkpoint": "auto"},
    {"model": "gpt-oss-deep", "inputs": ["1x256"], "mode": "infer"},
    {"model": "llama-int4", "inputs": ["2x512"], "lora": 16},
    {"model": "mixtral-fp8", "inputs": ["1x512"], "generate": 8, "kernels": True},
    {"model": "gpt-oss-deep", "inputs": ["4x1024"], "generate": 8, "kernels": True},
]


def config_of(job):
    architecture, fields = MODELS[job["model"]]
    if job.get("dequantize"):
        fields = fields | {"quantization_config": fields["quantization_config"] | {"dequantize": True}}
    kind = getattr(transformers, architecture).config_class
    return kind(architectures=[architecture], dtype="bfloat16", **deepcopy(fields))
