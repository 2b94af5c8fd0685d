"""Exports the zoo's models as weightless graphs, in the four ways that people do.

python -m benchmarks.accuracy.export FOLDER [--only MODEL ...] [--flavours FLAVOUR ...]
"""

from __future__ import annotations

import argparse
import contextlib
import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import onnx
import torch
from torch import Tensor

from benchmarks.accuracy.zoo import ZOO, Entry
from models.weightless import save_weightless

FLAVOURS = ("train", "script", "dynamo", "static")
TORCHSCRIPT_FLAVOURS = ("train", "script")


def example_inputs(entry: Entry, batch: int) -> tuple[Tensor, ...]:
    def example(name: str, shape: tuple[int, ...]) -> Tensor:
        if name == "input":
            return torch.randn(batch, *shape)
        ids = torch.ones(batch, *shape, dtype=torch.int64)
        if name == "attention_mask":
            ids[:, -7:] = 0  # transformers drops a mask that hides nothing
        return ids

    return tuple(example(name, shape) for name, shape in entry.inputs.items())


def exporter_options(flavour: str, inputs: list[str]) -> dict[str, Any]:
    if flavour == "static":
        return {}
    if flavour == "dynamo":
        return {"dynamic_shapes": tuple({0: "batch"} for _ in inputs)}
    axes = {name: {0: "batch"} for name in [*inputs, "output"]}
    options: dict[str, Any] = {"dynamo": False, "opset_version": 17, "dynamic_axes": axes}
    if flavour == "train":
        options.update(training=torch.onnx.TrainingMode.TRAINING, do_constant_folding=False)
    return options


def diff_by_slicing(values: Tensor, prepend: Tensor, dim: int) -> Tensor:
    """`torch.diff` as transformers' decoders call it; the TorchScript exporter has no rule for the real one."""
    return values - torch.cat([prepend, values], dim)[..., :-1]


def make_cumsum_valid(graph: onnx.GraphProto) -> None:
    """Casts the masks that the TorchScript exporter hands to CumSum, which takes no booleans."""
    masks = {node.output[0] for node in graph.node if node.op_type in ("Equal", "Not")}
    sums = [index for index, node in enumerate(graph.node) if node.op_type == "CumSum" and node.input[0] in masks]
    for index in reversed(sums):
        node = graph.node[index]
        mask, counts = node.input[0], f"{node.output[0]}_counts"
        node.input[0] = counts
        cast = onnx.helper.make_node("Cast", [mask], [counts], name=f"{node.name}_Cast", to=onnx.TensorProto.INT64)
        graph.node.insert(index, cast)


def export(entry: Entry, flavour: str, path: Path) -> None:
    torch.manual_seed(0)
    model = entry.build().train(flavour == "train")
    for values in model.state_dict().values():  # exporters merge equal weights, which only untrained models have
        if values.is_floating_point():
            values += torch.empty_like(values).uniform_(0, 0.01)
    names = list(entry.inputs)
    patch = mock.patch("torch.diff", diff_by_slicing) if flavour in TORCHSCRIPT_FLAVOURS else contextlib.nullcontext()
    with tempfile.TemporaryDirectory() as folder, patch:
        full = Path(folder, path.name)
        inputs = example_inputs(entry, 1 if flavour == "static" else 2)
        options = exporter_options(flavour, names)
        torch.onnx.export(model, inputs, full, input_names=names, output_names=["output"], verbose=False, **options)
        exported = onnx.load(full)
    make_cumsum_valid(exported.graph)
    save_weightless(exported, path)


def main() -> int:
    parser = argparse.ArgumentParser(description="Export the zoo's models as FOLDER/MODEL.FLAVOUR.onnx.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", choices=ZOO, default=list(ZOO), metavar="MODEL")
    parser.add_argument("--flavours", nargs="+", choices=FLAVOURS, default=FLAVOURS)
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    status = 0
    for name in arguments.only:
        for flavour in arguments.flavours:
            try:
                export(ZOO[name], flavour, arguments.folder / f"{name}.{flavour}.onnx")
            except RuntimeError as error:  # no exporter handles every model; the others are still wanted
                print(f"{name}.{flavour} was not exported: {error}", file=sys.stderr)
                status = 1
    return status


if __name__ == "__main__":
    sys.exit(main())
