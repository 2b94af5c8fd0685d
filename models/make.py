"""Makes the example graphs: `python -m models.make [NAME ...]`, with torch and torchvision installed.

Each function returns the network behind the file of its name, as `memest verify --module models.make:NAME` wants.
"""

from __future__ import annotations

import argparse
import tempfile
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import onnx
import torch
import torchvision
from torch import nn

from models.networks import StyleGenerator, Transformer, UNet
from models.weightless import save_weightless

RELU4_3 = 22  # its index in VGG-16's `features`


def vgg16() -> nn.Module:
    network: nn.Module = torchvision.models.vgg16()
    return network


def vgg16_trunk() -> nn.Sequential:
    return torchvision.models.vgg.make_layers(torchvision.models.vgg.cfgs["D"])  # type: ignore[no-any-return]


def resnet50() -> nn.Module:
    network: nn.Module = torchvision.models.resnet50()
    return network


def unet() -> nn.Module:
    return UNet()


def unet_eval() -> nn.Module:
    return UNet().eval()


def transformer() -> nn.Module:
    return Transformer()


def style_step() -> nn.Module:
    """A style-transfer generator, and the part of VGG-16 that scores its image. Train it with `--freeze vgg`."""
    return nn.Sequential(OrderedDict(generator=StyleGenerator(), vgg=vgg16_trunk()[: RELU4_3 + 1]))


@dataclass(frozen=True)
class Example:
    build: Callable[[], nn.Module]
    shape: tuple[int, ...]  # without the batch; the file accepts any batch
    tokens: bool = False
    for_inference: bool = False


EXAMPLES = {
    "vgg16": Example(vgg16, (3, 224, 224)),
    "vgg16_trunk": Example(vgg16_trunk, (3, 512, 512)),
    "resnet50": Example(resnet50, (3, 224, 224)),
    "unet": Example(unet, (3, 256, 256)),
    "unet_eval": Example(unet_eval, (3, 256, 256), for_inference=True),
    "transformer": Example(transformer, (512,), tokens=True),
    "style_step": Example(style_step, (3, 512, 512)),
}


def export_for_inference(example: Example, path: Path) -> None:
    """The default exporter records the lines of source, which show how long each variable keeps its tensor."""
    torch.manual_seed(0)
    inputs, free_axes = (torch.zeros(2, *example.shape),), ({0: "batch"},)
    program = torch.onnx.export(
        example.build(), inputs, input_names=["input"], output_names=["output"], dynamic_shapes=free_axes, verbose=False
    )
    assert program is not None
    save_weightless(program.model_proto, path)


def export(example: Example, path: Path) -> None:
    """Exports in training mode without constant folding, which keeps BatchNorm, Dropout and parameter names."""
    torch.manual_seed(0)
    name, dtype = ("input_ids", torch.int64) if example.tokens else ("input", torch.float32)
    free_axes = {0: "batch", 1: "sequence"} if example.tokens else {0: "batch"}
    with tempfile.TemporaryDirectory() as folder:
        full = Path(folder, path.name)
        torch.onnx.export(
            example.build(),
            (torch.zeros(2, *example.shape, dtype=dtype),),
            full,
            input_names=[name],
            output_names=["output"],
            dynamic_axes={name: free_axes, "output": free_axes},
            dynamo=False,
            opset_version=17,
            training=torch.onnx.TrainingMode.TRAINING,
            do_constant_folding=False,
        )
        save_weightless(onnx.load(full), path)


def main() -> None:
    parser = argparse.ArgumentParser(description="Make the example graphs.")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(EXAMPLES)}; by default all")
    names = parser.parse_args().names or EXAMPLES
    if unknown := [name for name in names if name not in EXAMPLES]:
        parser.error(f"no example named {unknown[0]}; choose from {', '.join(EXAMPLES)}")
    for name in names:
        write = export_for_inference if EXAMPLES[name].for_inference else export
        write(EXAMPLES[name], Path(__file__).with_name(f"{name}.onnx"))


if __name__ == "__main__":
    main()
