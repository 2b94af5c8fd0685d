"""Architectures that are held out, but for those in split.CORRECTED_ON. No rule or margin may be corrected on them."""

from __future__ import annotations

from functools import partial

from benchmarks.accuracy.other_fields import (
    CUBE,
    LEVELS,
    PATCH,
    PICTURE,
    SMALL_VIT,
    First,
    audio,
    family,
    hf,
    monai,
    of,
    restorer,
    smp,
    yolo,
)
from benchmarks.accuracy.split import UNSEEN

timm, PHOTO = of("timm"), (3, 224, 224)
SPEECH = {"layerdrop": 0.0, "mask_time_prob": 0.0, **SMALL_VIT}

MODELS = {
    "monai_plain_unet": (monai("UNet", 3, 1, 4, norm="batch", **LEVELS), CUBE, 16),
    "monai_fully_connected_head": (monai("Classifier", CUBE, 4, (32, 64, 128), (2, 2, 2)), CUBE, 16),
    "monai_generator": (monai("Generator", (64,), (64, 8, 8, 8), (32, 16, 1), (2, 2, 2)), (64,), 32),
    "monai_efficientnet": (monai("EfficientNetBN", "efficientnet-b0", False, spatial_dims=3, in_channels=1), CUBE, 16),
    "monai_resnext": (monai("SEResNext50", layers=(1, 1, 1, 1), spatial_dims=3, in_channels=1), CUBE, 12),
    "monai_vit_autoencoder": (partial(First, monai("ViTAutoEnc", 1, 64, 16, num_layers=3)), CUBE, 16),
    "monai_globalnet": (monai("GlobalNet", [64] * 3, 3, 2, 16, 3), (2, 64, 64, 64), 3),
    "smp_unet_efficientnet": (smp("Unet", "efficientnet-b0"), PICTURE, 6),
    "smp_unet_mit": (smp("Unet", "mit_b0"), PICTURE, 6),
    "smp_fpn_resnext": (smp("FPN", "resnext50_32x4d"), PICTURE, 6),
    "smp_pspnet_mobilenet": (smp("PSPNet", "mobilenet_v2"), (3, 384, 384), 8),
    "smp_deeplabv3plus_mobilenet": (smp("DeepLabV3Plus", "mobilenet_v2"), (3, 384, 384), 6),
    "smp_manet_vgg": (smp("MAnet", "vgg11"), PICTURE, 6),
    "yolov8n_pose": (yolo("yolov8n-pose", "Pose"), (3, 640, 640), 8),
    "yolov8_ghost": (yolo("yolov8n-ghost"), (3, 640, 640), 8),
    "hf_hubert_ctc": (hf("hubert", "HubertForCTC", vocab_size=32, do_stable_layer_norm=True, **SPEECH), (32000,), 12),
    "hf_unispeech_sat": (hf("unispeech-sat", "UniSpeechSatForSequenceClassification", **SPEECH), (32000,), 12),
    "tasnet_relu": (
        audio("ConvTasNet", 3, 32, 256, msk_num_layers=3, msk_num_stacks=1, msk_activate="relu"),
        (1, 32000),
        12,
    ),
    "realplksr": (restorer("PLKSR", "RealPLKSR", n_blocks=3), (3, 96, 96), 12),
    "mosr": (restorer("MoSR", n_block=3), (3, 96, 96), 8),
    "swift_srgan": (restorer("SwiftSRGAN", num_blocks=3), PATCH, 8),
    "efficientnetv2_b0": (timm("create_model", "tf_efficientnetv2_b0"), PHOTO, 24),
    "regnety_008": (timm("create_model", "regnety_008"), PHOTO, 24),
}

ZOO = family("unseen", {UNSEEN + name: row for name, row in MODELS.items()})
