"""Networks from timm, torchvision and transformers, whose every allocation is recorded on a GPU."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

Built = tuple[nn.Module, dict[str, Tensor]]

_TIMM = """
    regnety_016 resnext50_32x4d seresnet50 resnest26d res2net50_26w_4s inception_v3 legacy_xception dla34 cspdarknet53
    ghostnet_100 mobilenetv3_large_100 efficientnetv2_rw_t mnasnet_100 repvgg_a2 nfnet_l0 resnetv2_50x1_bit
    hrnet_w18_small convnextv2_nano pit_ti_224 mobilevit_s levit_128 swin_tiny_patch4_window7_224
    swinv2_tiny_window8_256 maxvit_nano_rw_256 coatnet_nano_rw_224 poolformer_s12 pvt_v2_b1 mixer_s16_224
    beit_base_patch16_224 xcit_tiny_12_p16_224 edgenext_small efficientvit_b1 focalnet_tiny_srf eva02_tiny_patch14_224
    botnet26t_256 fastvit_t8
"""
_TORCHVISION = {
    "squeezenet1_1": (64, 3, 224, 224),
    "shufflenet_v2_x1_0": (96, 3, 224, 224),
    "wide_resnet50_2": (24, 3, 256, 256),
    "r2plus1d_18": (4, 3, 16, 112, 112),
    "s3d": (4, 3, 16, 224, 224),
    "lraspp_mobilenet_v3_large": (8, 3, 512, 512),
}
_TEXT = {"num_hidden_layers": 3, "hidden_size": 512, "num_attention_heads": 8}
_DECODER = _TEXT | {"intermediate_size": 1408, "num_key_value_heads": 2, "vocab_size": 32000}
_TRANSFORMERS: dict[str, dict[str, Any]] = {
    "RobertaForMaskedLM": _TEXT,
    "AlbertForMaskedLM": _TEXT | {"intermediate_size": 2048},
    "DebertaV2ForMaskedLM": _TEXT | {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]},
    "MPNetForMaskedLM": _TEXT,
    "ConvBertForMaskedLM": _TEXT,
    "FNetForMaskedLM": {"num_hidden_layers": 3},
    "BloomForCausalLM": _TEXT | {"vocab_size": 32000},
    "FalconForCausalLM": _TEXT,
    "GPTNeoXForCausalLM": _TEXT | {"intermediate_size": 2048},
    "OPTForCausalLM": _TEXT,
    "Qwen3ForCausalLM": _DECODER,
    "Gemma2ForCausalLM": _DECODER,
    "T5EncoderModel": {"num_layers": 3},
    "BartForConditionalGeneration": {"encoder_layers": 2, "decoder_layers": 2},
    "Wav2Vec2Model": {"num_hidden_layers": 2, "layerdrop": 0.0, "mask_time_prob": 0.0},
    "SegformerForSemanticSegmentation": {},
}
_OTHER_INPUTS = {"Wav2Vec2Model": (8, 64000), "SegformerForSemanticSegmentation": (8, 3, 512, 512)}


def _timm(name: str, batch: int) -> Built:
    import timm

    model = timm.create_model(name)
    return model, {"x": torch.ones(batch, *model.pretrained_cfg["input_size"])}


def _torchvision(name: str) -> Built:
    from torchvision.models import get_model

    options = {"weights_backbone": None} if name.startswith("lraspp") else {}
    return get_model(name, **options), {"x": torch.ones(_TORCHVISION[name])}


def _transformers(name: str) -> Built:
    import transformers

    kind = getattr(transformers, name)
    model = kind(kind.config_class(**_TRANSFORMERS[name]))
    if name in _OTHER_INPUTS:
        return model, {"x": torch.ones(_OTHER_INPUTS[name])}
    tokens = torch.full((12, 384), 5)
    mask = {} if name.startswith("FNet") else {"attention_mask": (torch.arange(384) < 370).long().repeat(12, 1)}
    return model, {"input_ids": tokens, **mask}


MODELS: dict[str, Callable[[], Built]] = {
    **{name: partial(_timm, name, (32, 24, 64, 16)[at % 4]) for at, name in enumerate(_TIMM.split())},
    **{name: partial(_torchvision, name) for name in _TORCHVISION},
    **{name: partial(_transformers, name) for name in _TRANSFORMERS},
}


def variants_of(name: str) -> list[str]:
    takes_images = name not in _TRANSFORMERS and len(_TORCHVISION.get(name, range(4))) == 4
    third = "train fp16 channels-last" if takes_images else "train fp32"
    return ["infer fp32", "train bf16", third, "infer fp16"]
