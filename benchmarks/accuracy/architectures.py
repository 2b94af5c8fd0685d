"""The sweep's architectures from timm, torchvision, transformers and diffusers: random weights, a few blocks each."""

# Calling an nn.Module is typed as Any.
# mypy: disable-error-code="no-any-return"

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from importlib import import_module
from itertools import groupby
from typing import Any

import timm
import torch
import torchvision
import transformers
from torch import Tensor, nn

from benchmarks.accuracy import other_fields, unseen
from benchmarks.accuracy.zoo import IMAGE, Entry, FirstOutput, MaskedFirstOutput, floats, padded_tokens, tokens

BLOCKS_KEPT = 2

TIMM_CNNS = """
    botnet26t_256:256 convformer_s18 convmixer_768_32 convnextv2_atto cs3darknet_m cspresnet50 darknet53
    densenetblur121d dla34 dm_nfnet_f0 dpn68 eca_nfnet_l0 ecaresnet26t edgenext_xx_small efficientnet_lite0
    ese_vovnet19b_dw fasternet_t0 fbnetv3_b focalnet_tiny_srf gcresnext26ts:256 gernet_s ghostnet_100 ghostnetv2_100
    halonet26t:256 hardcorenas_a hgnetv2_b0 hrnet_w18_small inception_next_atto inception_resnet_v2 inception_v4
    lambda_resnet26t:256 lcnet_100 mambaout_femto mixnet_s mobilenetv4_conv_small mobileone_s0 nf_regnet_b0
    nf_resnet26 rdnet_tiny regnetz_b16 repghostnet_100 repvgg_a0 repvit_m0_9 res2net50_26w_4s resnest14d resnetblur18
    resnetrs50 resnetv2_50 resnetv2_50d_evos resnetv2_50d_frn resnetv2_50x1_bit rexnet_100 selecsls42b
    seresnext26d_32x4d skresnet18 starnet_s1 tf_efficientnet_b0 tresnet_m vovnet39a
"""
TIMM_TRANSFORMERS = """
    beit_base_patch16_224 caformer_s18 cait_xxs24_224 coat_lite_tiny coatnet_nano_rw_224 convit_tiny
    crossvit_tiny_240:240 davit_tiny efficientformer_l1 efficientformerv2_s0 efficientvit_b1 efficientvit_m0
    eva02_tiny_patch14_224 fastvit_t8 gcvit_xxtiny gmlp_ti16_224 hiera_tiny_224 levit_128s maxvit_pico_rw_256:256
    mobilevit_xxs:256 mobilevitv2_050:256 mvitv2_tiny nest_tiny nextvit_small pit_ti_224 poolformer_s12 pvt_v2_b0
    resmlp_12_224 shvit_s1 swiftformer_xs swinv2_tiny_window8_256:256 tiny_vit_5m_224 tnt_s_patch16_224
    twins_svt_small visformer_tiny vit_relpos_small_patch16_224 volo_d1_224 xcit_nano_12_p16_224
"""
TORCHVISION = "mnasnet1_0 regnet_x_400mf swin_v2_t vgg11_bn wide_resnet50_2"
DECODERS = """
    biogpt codegen cohere ctrl falcon gemma2 gemma3_text glm gpt_bigcode gpt_neo gptj granite mistral mpt nemotron olmo
    olmo2 openai-gpt persimmon phi phi3 qwen3 stablelm starcoder2 xglm
"""
ENCODERS = """
    big_bird convbert data2vec-text electra ernie esm flaubert ibert layoutlm megatron-bert mobilebert modernbert mpnet
    nystromformer rembert roberta-prelayernorm roformer squeezebert xlm xlnet
"""
ENCODER_DECODERS = "bart blenderbot-small m2m_100 marian mbart mt5 pegasus t5"
VISION_MODELS = "bit convnextv2 cvt data2vec-vision dinov2 ijepa mobilenet_v1 pvt regnet swin vit"
SPEECH_MODELS = "data2vec-audio hubert sew unispeech wav2vec2-conformer wavlm"

# Each setting has several names in transformers; a configuration gets those that it has.
SMALL_TRANSFORMER: dict[str, Any] = {
    name: value
    for names, value in (
        ("hidden_size d_model n_embd emb_dim", 384),
        ("num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers num_decoder_layers", 3),
        ("num_attention_heads num_heads n_head n_heads encoder_attention_heads decoder_attention_heads", 4),
        ("intermediate_size d_ff ffn_dim dff d_inner encoder_ffn_dim decoder_ffn_dim", 1536),
        ("head_dim d_kv d_head", 96),
        ("num_key_value_heads", 2),
        ("vocab_size decoder_vocab_size", 4096),
        ("max_position_embeddings", 1024),
        ("pad_token_id bos_token_id eos_token_id decoder_start_token_id", 0),
        ("use_cache", False),
        ("layerdrop encoder_layerdrop decoder_layerdrop mask_time_prob", 0.0),  # these make each step differ
    )
    for name in names.split()
}
FURTHER_SETTINGS: dict[str, dict[str, Any]] = {
    "big_bird": {"attention_type": "original_full"},
    "esm": {"position_embedding_type": "rotary"},
    "gpt_neo": {"attention_types": [[["global", "local", "global"], 1]]},
    "mobilebert": {"intermediate_size": 512},
    "nystromformer": {"segment_means_seq_len": 256, "num_landmarks": 256},
    "squeezebert": {"embedding_size": 384},
    "xlnet": {"use_mems_eval": False},
}


def shortened(model: nn.Module) -> nn.Module:
    """Cuts each run of alike blocks down to its first few."""

    def structure(child: tuple[str, nn.Module]) -> object:
        return type(child[1]), [weight.shape for weight in child[1].parameters()]

    for path, container in list(model.named_modules()):
        if type(container).forward is nn.Sequential.forward or path.endswith(".blocks"):
            for _, run in groupby(list(container.named_children()), structure):
                for name, _ in list(run)[BLOCKS_KEPT:]:
                    delattr(container, name)
    return model


def from_timm(name: str) -> nn.Module:
    stacked = ("beit", "cait", "convit", "eva", "tnt", "vit", "xcit")  # these take their depth as a setting
    settings: dict[str, Any] = {"depth": 3} if name.startswith(stacked) else {}
    return shortened(timm.create_model(name, **settings))


def timm_entries(names: str, family: str) -> dict[str, Entry]:
    sides = {name: int(side or 224) for name, _, side in (word.partition(":") for word in names.split())}
    return {
        name: Entry(partial(from_timm, name), floats(3, side, side), 24, family=family) for name, side in sides.items()
    }


def from_torchvision(name: str) -> nn.Module:
    return shortened(torchvision.models.get_model(name))


class Translator(MaskedFirstOutput):
    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        return self.model(x, attention_mask=mask, decoder_input_ids=x).logits


def from_transformers(kind: str, task: str, wrapper: type[nn.Module]) -> nn.Module:
    defaults = transformers.AutoConfig.for_model(kind).to_dict()
    settings = {name: value for name, value in SMALL_TRANSFORMER.items() if name in defaults}
    settings = {name: value for name, value in settings.items() if not isinstance(defaults[name], list | tuple)}
    if "depths" in defaults:
        settings = {"depths": [min(depth, BLOCKS_KEPT) for depth in defaults["depths"]]}
    config = transformers.AutoConfig.for_model(kind, **{**settings, **FURTHER_SETTINGS.get(kind, {})})
    return wrapper(getattr(transformers, f"AutoModelFor{task}").from_config(config))


def transformers_entries(kinds: str, task: str, wrapper: type[nn.Module], *rest: Any, family: str) -> dict[str, Entry]:
    return {
        f"hf_{kind.replace('-', '_')}": Entry(partial(from_transformers, kind, task, wrapper), *rest, family=family)
        for kind in kinds.split()
    }


class Denoiser(nn.Module):
    """Gives a diffusers model its other arguments, which depend only on the batch size."""

    def __init__(self, kind: str, arguments: Callable[[Tensor], dict[str, Tensor]], **settings: Any) -> None:
        super().__init__()
        self.model, self.arguments = getattr(import_module("diffusers"), kind)(**settings), arguments

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x, **self.arguments(x)).sample


def timestep(x: Tensor) -> dict[str, Tensor]:
    return {"timestep": x.new_ones(x.shape[0], dtype=torch.int64)}


def prompt(x: Tensor) -> dict[str, Tensor]:
    return {**timestep(x), "encoder_hidden_states": x.new_ones(x.shape[0], 77, 128)}


def label(x: Tensor) -> dict[str, Tensor]:
    return {**timestep(x), "class_labels": x.new_ones(x.shape[0], dtype=torch.int64)}


def diffusers_entry(kind: str, arguments: Callable[[Tensor], dict[str, Tensor]], *shape: int, **settings: Any) -> Entry:
    return Entry(partial(Denoiser, kind, arguments, **settings), floats(*shape), 16, "mean", "diffusion")


def two_levels(down: str, up: str) -> dict[str, Any]:
    blocks = {"down_block_types": down.split(), "up_block_types": up.split()}
    return {"block_out_channels": (64, 128), "layers_per_block": 1, **blocks}


CODER = two_levels("DownEncoderBlock2D DownEncoderBlock2D", "UpDecoderBlock2D UpDecoderBlock2D")
PLAIN_UNET = two_levels("DownBlock2D AttnDownBlock2D", "AttnUpBlock2D UpBlock2D")
PROMPTED_UNET = two_levels("CrossAttnDownBlock2D DownBlock2D", "UpBlock2D CrossAttnUpBlock2D")
DIT = {"num_layers": 3, "num_attention_heads": 6, "attention_head_dim": 64, "sample_size": 32}
SHALLOW_CODER = {"num_encoder_blocks": (1, 1, 1, 1), "num_decoder_blocks": (1, 1, 1, 1)}
TEXT, PADDED_TEXT = (tokens(256), 16), (padded_tokens(256), 16)

ZOO = {
    **timm_entries(TIMM_CNNS, "cnn"),
    **timm_entries(TIMM_TRANSFORMERS, "vision transformer"),
    **{
        name: Entry(
            partial(from_torchvision, name), IMAGE, 24, family="vision transformer" if "swin" in name else "cnn"
        )
        for name in TORCHVISION.split()
    },
    **transformers_entries(DECODERS, "CausalLM", FirstOutput, *TEXT, family="text decoder"),
    **transformers_entries(ENCODERS, "SequenceClassification", MaskedFirstOutput, *PADDED_TEXT, family="text encoder"),
    **transformers_entries(ENCODER_DECODERS, "Seq2SeqLM", Translator, *PADDED_TEXT, family="encoder-decoder"),
    **transformers_entries(VISION_MODELS, "ImageClassification", FirstOutput, IMAGE, 24, family="transformers vision"),
    **transformers_entries(SPEECH_MODELS, "CTC", FirstOutput, floats(32000), 12, family="audio"),
    "unet_2d": diffusers_entry("UNet2DModel", timestep, 3, 64, 64, **PLAIN_UNET),
    "unet_2d_condition": diffusers_entry(
        "UNet2DConditionModel", prompt, 4, 32, 32, cross_attention_dim=128, **PROMPTED_UNET
    ),
    "autoencoder_kl": diffusers_entry("AutoencoderKL", lambda _: {}, 3, 64, 64, **CODER),
    "autoencoder_tiny": diffusers_entry("AutoencoderTiny", lambda _: {}, 3, 128, 128, **SHALLOW_CODER),
    "vq_model": diffusers_entry("VQModel", lambda _: {}, 3, 64, 64, **CODER),
    "dit": diffusers_entry("DiTTransformer2DModel", label, 4, 32, 32, **DIT),
    **other_fields.ZOO,
    **unseen.ZOO,
}
