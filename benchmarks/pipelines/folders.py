"""Writes pipelines as folders of configs, with no weights.

    python -m benchmarks.pipelines.folders FOLDER [NAME ...]

The models have diffusers' default sizes unless a size is given here. Each tokenizer knows no words, and gives a token
for each.
"""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import Any

import diffusers
import tokenizers
import torch
import transformers

Part = tuple[str, dict[str, Any]]  # the class, and its settings

CLIP = {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12, "projection_dim": 768}
BIG_CLIP = {"hidden_size": 1280, "intermediate_size": 5120, "num_attention_heads": 20, "projection_dim": 1280}
BIG_CLIP |= {"num_hidden_layers": 32, "hidden_act": "gelu"}
T5 = {"d_model": 4096, "d_ff": 10240, "num_heads": 64, "num_layers": 24, "feed_forward_proj": "gated-gelu"}
GEMMA = {"hidden_size": 2304, "num_hidden_layers": 26}
LLAMA = {"vocab_size": 128320, "intermediate_size": 14336, "num_key_value_heads": 8}
QWEN_TEXT = {"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28, "num_attention_heads": 28}
QWEN_TEXT |= {"num_key_value_heads": 4, "rope_parameters": {"rope_type": "default", "mrope_section": [16, 24, 24]}}
QWEN = {"text_config": QWEN_TEXT, "vision_config": {"hidden_size": 1280, "intermediate_size": 3420}}
VAE = {"block_out_channels": [128, 256, 512, 512], "layers_per_block": 2, "sample_size": 1024}
VAE |= {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
WIDE_VAE = VAE | {"latent_channels": 16, "shift_factor": 0.1, "use_quant_conv": False, "use_post_quant_conv": False}
XL = {
    "sample_size": 128,
    "block_out_channels": [320, 640, 1280],
    "down_block_types": ["DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"],
    "up_block_types": ["CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"],
    "transformer_layers_per_block": [1, 2, 10],
    "attention_head_dim": [5, 10, 20],
    "cross_attention_dim": 2048,
    "use_linear_projection": True,
    "addition_embed_type": "text_time",
    "addition_time_embed_dim": 256,
    "projection_class_embeddings_input_dim": 2816,
}
SD3 = {"num_layers": 24, "num_attention_heads": 24, "caption_projection_dim": 1536, "pos_embed_max_size": 192}
SMALL_WAN = {"num_layers": 30, "num_attention_heads": 12, "ffn_dim": 8960}
FLOW: Part = ("FlowMatchEulerDiscreteScheduler", {})
SHIFTED_FLOW: Part = ("FlowMatchEulerDiscreteScheduler", {"use_dynamic_shifting": True})
UNIPC: Part = ("UniPCMultistepScheduler", {"prediction_type": "flow_prediction", "use_flow_sigmas": True})


def pipeline(
    kind: str, scheduler: Part, denoiser: Part, vae: Part, *text_encoders: Part
) -> tuple[str, dict[str, Part]]:
    parts = {"scheduler": scheduler, "unet" if "UNet" in denoiser[0] else "transformer": denoiser, "vae": vae}
    for suffix, encoder in zip(("", "_2", "_3"), text_encoders):
        parts |= {f"text_encoder{suffix}": encoder, f"tokenizer{suffix}": ("PreTrainedTokenizerFast", {})}
    return kind, parts


# fmt: off
PIPELINES = {
    "sd15": pipeline(
        "StableDiffusionPipeline", ("PNDMScheduler", {"skip_prk_steps": True, "steps_offset": 1}),
        ("UNet2DConditionModel", {"sample_size": 64, "cross_attention_dim": 768}),
        ("AutoencoderKL", VAE | {"sample_size": 512, "force_upcast": False}), ("CLIPTextModel", CLIP)),
    "sdxl": pipeline(
        "StableDiffusionXLPipeline", ("EulerDiscreteScheduler", {}), ("UNet2DConditionModel", XL),
        ("AutoencoderKL", VAE), ("CLIPTextModel", CLIP), ("CLIPTextModelWithProjection", BIG_CLIP)),
    "sd3": pipeline(
        "StableDiffusion3Pipeline", FLOW, ("SD3Transformer2DModel", SD3), ("AutoencoderKL", WIDE_VAE),
        ("CLIPTextModelWithProjection", CLIP), ("CLIPTextModelWithProjection", BIG_CLIP), ("T5EncoderModel", T5)),
    "flux": pipeline(
        "FluxPipeline", SHIFTED_FLOW, ("FluxTransformer2DModel", {"guidance_embeds": True}),
        ("AutoencoderKL", WIDE_VAE), ("CLIPTextModel", CLIP), ("T5EncoderModel", T5 | {"dtype": "bfloat16"})),
    "pixart": pipeline(
        "PixArtSigmaPipeline", ("DPMSolverMultistepScheduler", {}),
        ("PixArtTransformer2DModel", {"caption_channels": 4096, "use_additional_conditions": False}),
        ("AutoencoderKL", VAE), ("T5EncoderModel", T5)),
    "sana": pipeline(
        "SanaPipeline", ("DPMSolverMultistepScheduler", {}), ("SanaTransformer2DModel", {}), ("AutoencoderDC", {}),
        ("Gemma2Model", GEMMA | {"dtype": "bfloat16"})),
    "qwen-image": pipeline(
        "QwenImagePipeline", SHIFTED_FLOW, ("QwenImageTransformer2DModel", {}), ("AutoencoderKLQwenImage", {}),
        ("Qwen2_5_VLForConditionalGeneration", QWEN | {"dtype": "bfloat16"})),
    "wan": pipeline(
        "WanPipeline", UNIPC, ("WanTransformer3DModel", SMALL_WAN), ("AutoencoderKLWan", {}),
        ("UMT5EncoderModel", T5 | {"vocab_size": 256384})),
    "cogvideox": pipeline(
        "CogVideoXPipeline", ("CogVideoXDDIMScheduler", {}), ("CogVideoXTransformer3DModel", {}),
        ("AutoencoderKLCogVideoX", {}), ("T5EncoderModel", T5)),
    "ltx": pipeline(
        "LTXPipeline", SHIFTED_FLOW, ("LTXVideoTransformer3DModel", {}), ("AutoencoderKLLTXVideo", {}),
        ("T5EncoderModel", T5)),
    "hunyuan-video": pipeline(
        "HunyuanVideoPipeline", FLOW, ("HunyuanVideoTransformer3DModel", {}), ("AutoencoderKLHunyuanVideo", {}),
        ("LlamaModel", LLAMA), ("CLIPTextModel", CLIP)),
}
# fmt: on


def shallow(name: str, layers: int = 4) -> tuple[str, dict[str, Part]]:
    """The same widths with few layers in the transformers, so that many jobs can share a GPU."""
    kind, parts = PIPELINES[name]
    depths = {
        "T5EncoderModel": {"num_layers": layers},
        "UMT5EncoderModel": {"num_layers": layers},
        "LlamaModel": {"num_hidden_layers": layers},
        "Qwen2_5_VLForConditionalGeneration": {"text_config": QWEN_TEXT | {"num_hidden_layers": layers}},
        "FluxTransformer2DModel": {"num_layers": layers, "num_single_layers": layers},
        "HunyuanVideoTransformer3DModel": {"num_layers": layers, "num_single_layers": layers},
        "QwenImageTransformer2DModel": {"num_layers": layers},
    }
    return kind, {role: (part, fields | depths.get(part, {})) for role, (part, fields) in parts.items()}


def write_named(parent: Path, name: str) -> Path:
    """Such as "flux", or "flux-shallow"."""
    whole = name.removesuffix("-shallow")
    return write(parent / name, *(PIPELINES[name] if name == whole else shallow(whole)))


def write(folder: Path, kind: str, parts: dict[str, Part], **settings: Any) -> Path:
    index = {"_class_name": kind, "_diffusers_version": diffusers.__version__, **settings}
    for name, (part, fields) in parts.items():
        library = diffusers if hasattr(diffusers, part) else transformers
        index[name] = [library.__name__, part]
        if "Tokenizer" in part:
            words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<pad>": 0, "<unk>": 1, "</s>": 2}, "<unk>"))
            words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
            special = {"pad_token": "<pad>", "unk_token": "<unk>", "eos_token": "</s>", "model_max_length": 77}
            transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special).save_pretrained(folder / name)
        elif library is transformers:
            getattr(library, part).config_class(**fields).save_pretrained(folder / name)
        else:
            with torch.device("cpu" if "Scheduler" in part else "meta"):
                getattr(library, part)(**fields).save_config(folder / name)
    if kind == "StableDiffusionPipeline":
        index |= {"safety_checker": [None, None], "feature_extractor": [None, None], "requires_safety_checker": False}
    (folder / "model_index.json").write_text(json.dumps(index, indent=2))
    return folder


if __name__ == "__main__":
    for each in sys.argv[2:] or PIPELINES:
        write_named(Path(sys.argv[1]), each)
