"""Architectures that no other benchmark, calibration or test has. No rule or margin may be corrected on them."""

from __future__ import annotations

from functools import partial

from benchmarks.accuracy.architectures import PADDED_TEXT, TEXT, Translator, timm_entries, transformers_entries
from benchmarks.accuracy.other_fields import CUBE, PATCH, PICTURE, First, audio, family, hf, monai, restorer, smp, yolo
from benchmarks.accuracy.zoo import IMAGE, FirstOutput, MaskedFirstOutput, floats

TIMM = """
    coatnext_nano_rw_224 cpubone_b0_bfrobust cspresnext50 flexivit_small:240 gcresnet33ts:256 gmixer_12_224
    haloregnetz_b hieradet_small:256 lcnetv2_small legacy_seresnet18 lowformer_b0 maxxvitv2_nano_rw_256:256
    poolformerv2_s12 regnetv_040 sebotnet33ts_256:256 sequencer2d_s spnasnet_100 vitamin_small_224
"""
DECODERS = "apertus bitnet cohere2 diffllama exaone4 lfm2 nanochat trocr"
ENCODERS = "eurobert nomic_bert roc_bert xlm-roberta-xl"
VISION_MODELS = "dinov2_with_registers hgnet_v2 textnet vit_msn"

SLICES = {"channels": (32, 64), "attention_levels": (False, False), "num_res_blocks": 1}
FOUR_LAYERS = {"hidden_size": 384, "num_hidden_layers": 4, "num_attention_heads": 6, "intermediate_size": 1536}
DEPTH = {"backbone_out_indices": [0, 1, 2, 3], "image_size": 320, **FOUR_LAYERS}
OTHER_FIELDS = {
    "monai_autoencoder_kl": (partial(First, monai("AutoencoderKL", 3, **SLICES)), (1, 32, 32, 32), 6),
    "monai_convnext": (monai("ConvNeXt", 3, 1, 4, depths=(1, 1, 2, 1)), CUBE, 24),
    "monai_quicknat": (monai("Quicknat"), (1, 128, 128), 6),
    "monai_regressor": (monai("Regressor", CUBE, (1,), (24, 48, 96), (2, 2, 2)), CUBE, 16),
    "monai_restormer": (monai("restormer.Restormer", dim=24), (3, 96, 96), 6),
    "smp_fpn_efficientnet": (smp("FPN", "efficientnet-b1"), PICTURE, 6),
    "smp_linknet_vgg": (smp("Linknet", "vgg13"), PICTURE, 4),
    "smp_pan_mobileone": (smp("PAN", "mobileone_s1"), PICTURE, 6),
    "hf_dpt": (hf("dpt", "DPTForDepthEstimation", **DEPTH), PICTURE, 4),
    "hf_depth_anything": (hf("depth_anything", "DepthAnythingForDepthEstimation"), (3, 308, 308), 6),
    "yolo11n_seg": (yolo("yolo11n-seg", "Segmentation"), (3, 640, 640), 6),
    "yolo26n": (yolo("yolo26n"), (3, 640, 640), 6),
    "hdemucs": (audio("HDemucs", ["voice", "rest"], channels=24, nfft=1024, depth=5), (2, 44100), 6),
    "dctlsa": (restorer("DCTLSA", num_modules=6), PATCH, 4),
    "ditn": (restorer("DITN", ITL_blocks=2, SAL_blocks=2), PATCH, 12),
    "moesr": (restorer("MoESR", n_blocks=2, n_block=2), PATCH, 12),
    "retinexformer": (restorer("RetinexFormer", stage=1), (3, 128, 128), 6),
    "uformer": (restorer("Uformer", img_size=128, depths=[1] * 9), (3, 128, 128), 6),
}

ZOO = {
    **family("other fields", OTHER_FIELDS),
    **timm_entries(TIMM, "timm"),
    **transformers_entries(DECODERS, "CausalLM", FirstOutput, *TEXT, family="text decoder"),
    **transformers_entries(ENCODERS, "SequenceClassification", MaskedFirstOutput, *PADDED_TEXT, family="text encoder"),
    **transformers_entries("plbart umt5", "Seq2SeqLM", Translator, *PADDED_TEXT, family="encoder-decoder"),
    **transformers_entries(VISION_MODELS, "ImageClassification", FirstOutput, IMAGE, 24, family="transformers vision"),
    **transformers_entries("sew-d", "CTC", FirstOutput, floats(32000), 12, family="audio"),
}
