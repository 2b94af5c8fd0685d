"""The sweep's architectures for medical volumes, segmentation, detection, audio, video, super-resolution and flow.

They come from MONAI, segmentation-models-pytorch, ultralytics, torchaudio, spandrel, torchvision and transformers. Each
library is imported when one of its models is built.
"""

# Calling an nn.Module is typed as Any.
# mypy: disable-error-code="no-any-return"

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.accuracy.split import UNSEEN
from benchmarks.accuracy.zoo import Entry, floats

Build = Callable[[], nn.Module]
LIBRARIES = "monai.networks.nets segmentation_models_pytorch ultralytics.nn.tasks torchaudio.models spandrel"

# ultralytics would otherwise send usage data, and install what it misses.
os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="0", YOLO_VERBOSE="0")


def first_tensor(result: Any) -> Tensor:
    while not isinstance(result, Tensor):
        result = next(iter(result.values() if isinstance(result, dict) else result))
    return result


class First(nn.Module):
    """Makes one tensor of the list or the dictionary that a model returns."""

    def __init__(self, build: Build) -> None:
        super().__init__()
        self.model = build()

    def forward(self, x: Tensor) -> Tensor:
        return first_tensor(self.model(x))


class WithLengths(First):
    def forward(self, x: Tensor) -> Tensor:
        return self.model(x, torch.full((x.shape[0],), x.shape[1], device=x.device))[0]


class Flow(First):
    """The input holds both frames."""

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x[:, :3], x[:, 3:], num_flow_updates=3)[-1]


class Registration(First):
    def forward(self, x: Tensor) -> Tensor:
        return self.model(x[:, :1], x[:, 1:])[0]


class Detections(First):
    """An ultralytics head returns its raw predictions in training, and decodes them in inference."""

    def forward(self, x: Tensor) -> Tensor:
        found = self.model(x)
        if not self.training:
            return first_tensor(found)
        leaves = torch.utils._pytree.tree_leaves(found)
        return torch.stack([each.mean() for each in leaves if isinstance(each, Tensor)])


def made(path: str, *args: Any, **settings: Any) -> nn.Module:
    module, _, name = path.rpartition(".")
    return getattr(import_module(module), name)(*args, **settings)


def of(library: str) -> Callable[..., Build]:
    return lambda name, *args, **settings: partial(made, f"{library}.{name}", *args, **settings)


def configured(kind: str, model: str, **settings: Any) -> nn.Module:
    library = import_module("transformers")
    if "backbone_config" in settings:
        settings["backbone_config"] = library.AutoConfig.for_model(**settings["backbone_config"])
    return getattr(library, model)(library.AutoConfig.for_model(kind, **settings))


def hf(kind: str, model: str, **settings: Any) -> Build:
    return partial(First, partial(configured, kind, model, **settings))


def smp(decoder: str, encoder: str) -> Build:
    return of("segmentation_models_pytorch")(decoder, encoder, encoder_weights=None, classes=8)


def yolo(config: str, task: str = "Detection") -> Build:
    return partial(Detections, of("ultralytics.nn.tasks")(f"{task}Model", f"{config}.yaml", verbose=False))


def restorer(package: str, name: str = "", **settings: Any) -> Build:
    return of(f"spandrel.architectures.{package}")(name or package, **settings)


def family(name: str, rows: dict[str, tuple[Build, tuple[int, ...], int]]) -> dict[str, Entry]:
    return {key: Entry(build, floats(*shape), batch, "mean", name) for key, (build, shape, batch) in rows.items()}


monai, audio, vision = of("monai.networks.nets"), of("torchaudio.models"), of("torchvision.models")
CUBE, PICTURE, PATCH, CLIP = (1, 64, 64, 64), (3, 320, 320), (3, 64, 64), (3, 16, 112, 112)
LEVELS = {"channels": (16, 32, 64, 128), "strides": (2, 2, 2)}
SMALL_VIT = {"hidden_size": 384, "num_hidden_layers": 3, "num_attention_heads": 6, "intermediate_size": 1536}
STAGES = ["stage1", "stage2", "stage3", "stage4"]
RESNET = {"model_type": "resnet", "depths": [1, 1, 1, 1], "out_features": STAGES}
DETR = {"encoder_layers": 2, "decoder_layers": 2}
WINDOWS = {"embed_dim": 60, "depths": [2, 2], "num_heads": [6, 6], "upscale": 2, "upsampler": "pixelshuffle"}

MEDICAL = {
    "monai_unet": (monai("UNet", 3, 1, 4, num_res_units=2, **LEVELS), CUBE, 12),
    "monai_basic_unet": (monai("BasicUNet", dropout=0.1), CUBE, 3),
    "monai_unet_plus_plus": (partial(First, monai("BasicUNetPlusPlus", features=(16, 16, 32, 64, 128, 16))), CUBE, 2),
    "monai_attention_unet": (monai("AttentionUnet", 3, 1, 4, **LEVELS), CUBE, 4),
    "monai_dynunet": (monai("DynUNet", 3, 1, 4, [3] * 4, [1, 2, 2, 2], [2] * 3, res_block=True), CUBE, 2),
    "monai_segresnet": (monai("SegResNet", init_filters=16, dropout_prob=0.2), CUBE, 4),
    "monai_segresnet_ds": (monai("SegResNetDS", init_filters=16), CUBE, 4),
    "monai_vnet": (monai("VNet"), CUBE, 4),
    "monai_unetr": (monai("UNETR", 1, 4, 64, hidden_size=192, mlp_dim=768, num_heads=6), CUBE, 4),
    "monai_swin_unetr": (monai("SwinUNETR", 1, 4, feature_size=12), CUBE, 2),
    "monai_highresnet": (monai("HighResNet"), (1, 32, 32, 32), 4),
    "monai_densenet": (monai("DenseNet", 3, 1, 4, block_config=(3, 3, 3)), CUBE, 16),
    "monai_resnet": (monai("resnet10", n_input_channels=1), CUBE, 2),
    "monai_senet": (monai("SEResNet50", layers=(1, 1, 1, 1), spatial_dims=3, in_channels=1), CUBE, 12),
    "monai_mednext": (monai("MedNeXt", init_filters=16, blocks_down=(1, 1, 1), blocks_up=(1, 1, 1)), CUBE, 2),
    "monai_autoencoder": (monai("AutoEncoder", 3, 1, 1, (16, 32, 64), (2, 2, 2), num_res_units=1), CUBE, 12),
    "monai_vit": (partial(First, monai("ViT", 1, 64, 8, 384, 1536, 3, 6)), CUBE, 12),
    "monai_voxelmorph": (partial(Registration, monai("VoxelMorph", integration_steps=3)), (2, 64, 64, 64), 3),
    "monai_regunet": (monai("RegUNet", 3, 2, 16, 3), (2, 64, 64, 64), 3),
    "monai_localnet": (monai("LocalNet", 3, 2, 16, (0, 1, 2), out_channels=3), (2, 64, 64, 64), 3),
    "monai_discriminator": (monai("Discriminator", CUBE, (32, 64, 128), (2, 2, 2)), CUBE, 24),
    "monai_patch_gan": (partial(First, monai("PatchDiscriminator", 3, 32, 1)), CUBE, 24),
    "monai_vqvae": (
        partial(First, monai("VQVAE", 3, 1, 1, (32, 64), 1, (32, 64), ((2, 4, 1, 1),) * 2, ((2, 4, 1, 1, 0),) * 2)),
        CUBE,
        12,
    ),
    "monai_flexible_unet": (monai("FlexibleUNet", 3, 4, "efficientnet-b0"), (3, 256, 256), 12),
}
SEGMENTATION = {
    "smp_unet": (smp("Unet", "resnet18"), PICTURE, 12),
    "smp_unet_plus_plus": (smp("UnetPlusPlus", "resnet18"), PICTURE, 6),
    "smp_fpn": (smp("FPN", "resnet18"), PICTURE, 16),
    "smp_linknet": (smp("Linknet", "mobilenet_v2"), PICTURE, 8),
    "smp_pspnet": (smp("PSPNet", "resnet34"), (3, 384, 384), 16),
    "smp_manet": (smp("MAnet", "resnet18"), PICTURE, 12),
    "smp_pan": (smp("PAN", "resnet18"), (3, 384, 384), 12),
    "smp_deeplabv3": (smp("DeepLabV3", "resnet18"), PICTURE, 12),
    "smp_deeplabv3plus": (smp("DeepLabV3Plus", "resnet34"), (3, 384, 384), 12),
    "smp_upernet": (smp("UPerNet", "resnet18"), (3, 384, 384), 8),
    "smp_segformer": (smp("Segformer", "mit_b0"), PICTURE, 8),
    "smp_fpn_densenet": (smp("FPN", "densenet121"), PICTURE, 6),
    "smp_linknet_se": (smp("Linknet", "se_resnet50"), PICTURE, 6),
    "smp_unet_vgg": (smp("Unet", "vgg11_bn"), PICTURE, 6),
    "hf_upernet": (
        hf(
            "upernet",
            "UperNetForSemanticSegmentation",
            backbone_config=RESNET,
            hidden_size=128,
            use_auxiliary_head=False,
            num_labels=8,
        ),
        (3, 384, 384),
        6,
    ),
    "hf_glpn": (hf("glpn", "GLPNForDepthEstimation"), PICTURE, 6),
    "hf_mobilevit_deeplab": (hf("mobilevit", "MobileViTForSemanticSegmentation"), (3, 256, 256), 10),
}
DETECTION = {
    "yolov3_tiny": (yolo("yolov3-tiny"), (3, 640, 640), 8),
    "yolov5n": (yolo("yolov5n"), (3, 640, 640), 8),
    "yolov6n": (yolo("yolov6n"), (3, 640, 640), 8),
    "yolov8n": (yolo("yolov8n"), (3, 640, 640), 8),
    "yolov8n_seg": (yolo("yolov8n-seg", "Segmentation"), (3, 640, 640), 8),
    "yolov9t": (yolo("yolov9t"), (3, 640, 640), 6),
    "yolov10n": (yolo("yolov10n"), (3, 640, 640), 6),
    "yolov8n_obb": (yolo("yolov8n-obb", "OBB"), (3, 640, 640), 8),
    "rtdetr_resnet50": (yolo("rtdetr-resnet50", "RTDETRDetection"), (3, 512, 512), 3),
    "yolo11n": (yolo("yolo11n"), (3, 640, 640), 8),
    "yolo11n_pose": (yolo("yolo11n-pose", "Pose"), (3, 640, 640), 8),
    "yolo12n": (yolo("yolo12n"), (3, 640, 640), 6),
    "hf_rt_detr": (
        hf(
            "rt_detr",
            "RTDetrModel",
            decoder_layers=2,
            num_denoising=0,
            backbone_config={"model_type": "rt_detr_resnet", "depths": [1, 1, 1, 1], "out_indices": [2, 3, 4]},
        ),
        (3, 512, 512),
        4,
    ),
    "hf_detr": (hf("detr", "DetrForObjectDetection", backbone_config=RESNET, **DETR), (3, 512, 512), 6),
    "hf_conditional_detr": (
        hf("conditional_detr", "ConditionalDetrForObjectDetection", backbone_config=RESNET, **DETR),
        (3, 512, 512),
        6,
    ),
    "hf_yolos": (hf("yolos", "YolosForObjectDetection", image_size=[512, 512], **SMALL_VIT), (3, 512, 512), 8),
}
AUDIO = {
    "convtasnet_small": (audio("ConvTasNet", msk_num_layers=4, msk_num_stacks=2), (1, 16000), 12),
    "deepspeech": (audio("DeepSpeech", 80, 1024, dropout=0.1), (1, 600, 80), 32),
    "wav2letter": (audio("Wav2Letter", input_type="mfcc", num_features=40), (40, 1000), 32),
    "wav2letter_waveform": (audio("Wav2Letter"), (1, 64000), 32),
    "conformer": (partial(WithLengths, audio("Conformer", 256, 4, 1024, 3, 31, dropout=0.1)), (400, 256), 16),
    "emformer": (partial(WithLengths, audio("Emformer", 256, 4, 1024, 2, 100)), (400, 256), 16),
    "torchaudio_wav2vec2": (
        partial(
            First,
            audio(
                "wav2vec2_model",
                "group_norm",
                None,
                False,
                384,
                0.1,
                128,
                16,
                3,
                6,
                0.1,
                1536,
                0.1,
                0.1,
                False,
                0.0,
                32,
            ),
        ),
        (32000,),
        12,
    ),
    "squim": (partial(First, audio("squim_objective_base")), (16000,), 4),
    "hf_ast": (hf("audio-spectrogram-transformer", "ASTForAudioClassification", **SMALL_VIT), (1024, 128), 8),
    "hf_hifigan": (
        hf(
            "speecht5_hifigan",
            "SpeechT5HifiGan",
            upsample_initial_channel=128,
            resblock_kernel_sizes=[3, 11],
            resblock_dilation_sizes=[[1, 3], [1, 3]],
        ),
        (200, 80),
        8,
    ),
    "hf_whisper": (hf("whisper", "WhisperForAudioClassification", encoder_layers=2), (80, 3000), 8),
    "hf_wav2vec2_bert": (
        hf("wav2vec2-bert", "Wav2Vec2BertForCTC", layerdrop=0.0, mask_time_prob=0.0, vocab_size=32, **SMALL_VIT),
        (300, 160),
        12,
    ),
    "hf_xvector": (hf("wav2vec2", "Wav2Vec2ForXVector", layerdrop=0.0, mask_time_prob=0.0, **SMALL_VIT), (32000,), 12),
}
VIDEO = {
    "mc3_18": (vision("video.mc3_18"), CLIP, 8),
    "swin3d_t": (vision("video.SwinTransformer3d", [2, 4, 4], 96, [2, 2], [3, 6], [8, 7, 7]), CLIP, 4),
    "mvit_v2_s": (vision("video.mvit_v2_s"), (3, 16, 224, 224), 2),
    "mvit_v1_b": (vision("video.mvit_v1_b"), (3, 16, 224, 224), 2),
    "hf_videomae": (hf("videomae", "VideoMAEForVideoClassification", **SMALL_VIT), (16, 3, 224, 224), 8),
    "hf_timesformer": (hf("timesformer", "TimesformerForVideoClassification", **SMALL_VIT), (8, 3, 224, 224), 4),
    "hf_vivit": (hf("vivit", "VivitForVideoClassification", num_frames=16, **SMALL_VIT), (16, 3, 224, 224), 8),
}
SUPER_RESOLUTION = {
    "esrgan": (restorer("ESRGAN", num_blocks=1), PATCH, 12),
    "srvgg": (restorer("Compact", num_conv=8), (3, 128, 128), 16),
    "swinir": (restorer("SwinIR", window_size=8, **WINDOWS), PATCH, 8),
    "swin2sr": (restorer("Swin2SR", window_size=8, **WINDOWS), PATCH, 8),
    "hat": (restorer("HAT", window_size=8, **WINDOWS), PATCH, 6),
    "span": (restorer("SPAN", num_in_ch=3, num_out_ch=3), (3, 128, 128), 8),
    "safmn": (restorer("SAFMN", dim=36, n_blocks=2), (3, 128, 128), 16),
    "nafnet": (restorer("NAFNet", width=32, enc_blk_nums=[1, 1], dec_blk_nums=[1, 1]), (3, 128, 128), 8),
    "dncnn": (restorer("DnCNN", nb=8), (1, 128, 128), 16),
    "drunet": (restorer("DRUNet", nb=1), (1, 128, 128), 16),
    "real_cugan": (restorer("RealCUGAN", "UpCunet2x"), (3, 128, 128), 4),
    "rcan": (restorer("RCAN", n_resgroups=2, n_resblocks=2), PATCH, 16),
    "omni_sr": (restorer("OmniSR"), PATCH, 8),
    "craft": (restorer("CRAFT", embed_dim=48, depths=[2], num_heads=[6], split_size_0=4, split_size_1=16), PATCH, 8),
    "dat": (restorer("DAT", embed_dim=60, depth=[2, 2], num_heads=[6, 6]), PATCH, 6),
    "scunet": (restorer("SCUNet", config=[1] * 7), (3, 128, 128), 6),
    "fbcnn": (partial(First, restorer("FBCNN", nb=1)), (3, 128, 128), 8),
    "plksr": (restorer("PLKSR", n_blocks=3), (3, 96, 96), 12),
}
FLOW = {
    "raft_small": (partial(Flow, vision("optical_flow.raft_small")), (6, 256, 384), 6),
    "raft_large": (partial(Flow, vision("optical_flow.raft_large")), (6, 256, 384), 3),
}

ZOO = {
    **family("medical", MEDICAL),
    **family("segmentation", SEGMENTATION),
    **family("detection", DETECTION),
    **family("audio", AUDIO),
    **family("video", VIDEO),
    **family("super-resolution", SUPER_RESOLUTION),
    **family("optical flow", FLOW),
}


def import_libraries_for(models: Iterable[str]) -> None:
    """The imports are slow, so they happen once, before the forks."""
    for library in LIBRARIES.split() if any(name in ZOO or name.startswith(UNSEEN) for name in models) else ():
        import_module(library)
