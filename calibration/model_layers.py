"""List the convolutions of real networks, as the shapes that the sweep varies.

python -m calibration.model_layers OUT.jsonl
"""

from __future__ import annotations

import json
import sys
from collections.abc import Callable, Iterator
from functools import partial

import timm
import torch
import torchvision
from torch import nn

from benchmarks.accuracy import other_fields
from benchmarks.accuracy.split import is_held_out

TORCHVISION = """resnet18 resnet50 vgg16 alexnet densenet121 mobilenet_v2 efficientnet_b0 convnext_tiny vit_b_16 swin_t
googlenet inception_v3 squeezenet1_1 shufflenet_v2_x1_0 mnasnet1_0 mobilenet_v3_large mobilenet_v3_small regnet_y_400mf
regnet_x_3_2gf regnet_y_8gf resnext50_32x4d wide_resnet50_2 efficientnet_v2_s efficientnet_b3 densenet161 vit_b_32"""
SEGMENTATION = "fcn_resnet50 deeplabv3_resnet50 lraspp_mobilenet_v3_large deeplabv3_mobilenet_v3_large"
VIDEO = "r3d_18 mc3_18 r2plus1d_18 s3d"
TIMM = """resnet50d seresnext26d_32x4d resnest26d res2net50_26w_4s dla34 cspdarknet53 darknet53 repvgg_a2 ghostnet_100
legacy_xception inception_v4 inception_resnet_v2 dpn68 ese_vovnet39b rexnet_100 mixnet_m convmixer_768_32
poolformer_s12 convnextv2_nano convnext_base mobilevit_s pvt_v2_b1 mixer_b16_224 deit_tiny_patch16_224 hrnet_w18_small
selecsls42b gernet_m hgnetv2_b0 mobilenetv4_conv_small mobilenetv1_100 fastvit_t8 edgenext_small efficientformer_l1
inception_next_tiny focalnet_tiny_srf coatnet_0_rw_224 tinynet_a regnetz_b16 resnetv2_50 pit_s_224 lcnet_100"""

Case = tuple[str, Callable[[], nn.Module], tuple[int, ...]]


def unet(rank: int, width: int, channels: int) -> nn.Module:
    """Has the convolutions of a U-Net; a 1x1 one that doubles the channels stands in for each skip connection."""
    conv, up = getattr(nn, f"Conv{rank}d"), getattr(nn, f"ConvTranspose{rank}d")
    layers = [conv(channels, width, 3, 1, 1), conv(width, width, 3, 1, 1)]
    for c in (width << level for level in range(4)):
        layers += [conv(c, c, 3, 2, 1), conv(c, 2 * c, 3, 1, 1), conv(2 * c, 2 * c, 3, 1, 1)]
    for c in (width << level for level in reversed(range(4))):
        layers += [up(2 * c, c, 2, 2), conv(c, 2 * c, 1), conv(2 * c, c, 3, 1, 1)]
    return nn.Sequential(*layers, conv(width, 2, 1))


def gan(width: int) -> nn.Module:
    widths = [3, width, 2 * width, 4 * width, 8 * width]
    down = [nn.Conv2d(a, b, 4, 2, 1) for a, b in zip(widths, widths[1:])]
    up = [nn.ConvTranspose2d(b, a, 4, 2, 1) for a, b in zip(widths, widths[1:])]
    return nn.Sequential(*down, nn.Conv2d(8 * width, 100, 4), nn.ConvTranspose2d(100, 8 * width, 4), *up[::-1])


def chain(rank: int, *layers: tuple[int, ...]) -> nn.Module:
    """A layer is (in, out, kernel, stride, padding, dilation, groups); a negative stride means transposed."""
    conv, up = getattr(nn, f"Conv{rank}d"), getattr(nn, f"ConvTranspose{rank}d")
    return nn.Sequential(*(conv(*a) if a[3] > 0 else up(*a[:3], -a[3], *a[4:]) for a in layers))


def chains() -> Iterator[Case]:
    wav2vec = [(1, 512, 10, 5), *[(512, 512, 3, 2)] * 4, *[(512, 512, 2, 2)] * 2, (512, 768, 1, 1)]
    yield "wav2vec2", partial(chain, 1, *wav2vec, (768, 768, 128, 1, 64, 1, 16)), (1, 64000)
    for c in (384, 512, 768):
        yield f"whisper{c}", partial(chain, 1, (80, c, 3, 1, 1), (c, c, 3, 2, 1)), (80, 3000)
    wav2letter = [(1, 250, 250, 160, 45), (250, 250, 48, 2, 23), (250, 250, 7, 1, 3), (250, 2000, 32, 1, 16)]
    yield "wav2letter", partial(chain, 1, *wav2letter, (2000, 2000, 1, 1), (2000, 40, 1, 1)), (1, 32000)
    m5 = [(1, 32, 80, 16), (32, 32, 3, 1), (32, 64, 3, 4), (64, 64, 3, 1), (64, 128, 3, 1), (128, 128, 3, 1)]
    yield "m5", partial(chain, 1, *m5), (1, 16000)
    for c in (64, 128, 256):
        yield f"tcn{c}", partial(chain, 1, (16, c, 3, 1), *[(c, c, 3, 1, d, d) for d in (1, 2, 4, 16, 64)]), (16, 2048)
    tasnet = [(1, 512, 16, 8, 8), (512, 128, 1, 1), (128, 512, 1, 1), (512, 512, 3, 1, 4, 4, 512), (512, 1, 16, -8, 8)]
    yield "tasnet", partial(chain, 1, *tasnet), (1, 32000)
    conformer = [(256, 512, 1, 1), (512, 256, 1, 1), (256, 256, 31, 1, 15, 1, 256), (256, 256, 1, 1)]
    yield "conformer", partial(chain, 1, *conformer), (256, 400)
    vocoder = [(80, 512, 7, 1, 3)]
    for c, rate in ((256, 8), (128, 8), (64, 2), (32, 2)):
        vocoder += [(2 * c, c, 2 * rate, -rate, rate // 2), (c, c, 3, 1, 1), (c, c, 7, 1, 9, 3), (c, c, 11, 1, 5)]
    yield "vocoder", partial(chain, 1, *vocoder, (32, 1, 7, 1, 3)), (80, 64)
    style = [(3, 32, 9, 1), (32, 64, 3, 2), (64, 128, 3, 2), (128, 128, 3, 1), (128, 64, 3, -2), (64, 32, 3, -2)]
    yield "style", partial(chain, 2, *style, (32, 3, 9, 1)), (3, 264, 264)
    upscaler = [(3, 64, 3, 1, 1), (64, 64, 3, 1, 1), (64, 256, 3, 1, 1), (256, 64, 1, 1), (64, 3, 3, 1, 1)]
    yield "upscaler", partial(chain, 2, *upscaler), (3, 96, 96)


def cases() -> Iterator[Case]:
    yield from chains()
    for rank, width, size in ((2, 64, 256), (2, 32, 256), (2, 80, 64), (3, 32, 64), (3, 16, 96), (1, 32, 8192)):
        yield f"unet{rank}d{width}", partial(unet, rank, width, 5 - rank), (5 - rank, *[size] * rank)
    yield "gan", partial(gan, 64), (3, 64, 64)
    build = torchvision.models.get_model
    for name in VIDEO.split():
        yield name, partial(build, name), (3, 16, *[224 if name == "s3d" else 112] * 2)
    for name in SEGMENTATION.split():
        yield name, partial(build, name, weights_backbone=None), (3, 512, 512)
    for name in TORCHVISION.split():
        options = {"init_weights": False} if name in ("googlenet", "inception_v3") else {}
        yield name, partial(build, name, **options), (3, *[299 if name == "inception_v3" else 224] * 2)
    for name in TIMM.split():
        yield name, partial(timm.create_model, name), timm.get_pretrained_cfg(name).input_size
    for name, entry in other_fields.ZOO.items():
        if not is_held_out(name):
            yield name, entry.build, entry.inputs["input"]


def layers_of(factory: Callable[[], nn.Module], shape: tuple[int, ...]) -> list[tuple]:
    """Each distinct convolution; a transposed one as the plain one whose data gradient it is."""
    found = {}

    def note(conv: nn.Module, inputs: tuple[torch.Tensor], output: torch.Tensor) -> None:
        x, y = (output, inputs[0]) if conv.transposed else (inputs[0], output)
        padding = conv.padding if isinstance(conv.padding, tuple) else tuple(k // 2 for k in conv.kernel_size)
        geometry = tuple(x.shape[2:]), conv.kernel_size, conv.stride, padding, conv.dilation
        found[x.shape[1], y.shape[1], *geometry, conv.groups] = None

    model = factory()
    for module in model.modules():
        if isinstance(module, nn.modules.conv._ConvNd):
            module.register_forward_hook(note)
    with torch.no_grad():
        model.eval()(torch.zeros(1, *shape))
    return list(found)


if __name__ == "__main__":
    with open(sys.argv[1], "w", buffering=1) as out:
        for name, factory, shape in cases():
            try:
                print(json.dumps({"model": name, "layers": layers_of(factory, shape)}), file=out)
            except Exception as error:
                print(f"{name} left out: {error!r}", file=sys.stderr)
