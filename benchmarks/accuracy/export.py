"""Exports the zoo's models as weightless graphs, in the four ways that people do.

python -m benchmarks.accuracy.export FOLDER [--zoo MODULE] [--only MODEL ...] [--flavours FLAVOUR ...] [--workers N]
"""

from __future__ import annotations

import argparse
import contextlib
import copy
import gc
import sys
import tempfile
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest import mock

import onnx
import torch
from torch import Tensor, nn

from benchmarks.accuracy.forks import run_in_forks
from benchmarks.accuracy.other_fields import import_libraries_for
from benchmarks.accuracy.zoo import Entry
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


def as_if_trained(entry: Entry) -> nn.Module:
    """Exporters merge equal weights, which only untrained models have."""
    torch.manual_seed(0)
    model = entry.build()
    for values in model.state_dict().values():
        if values.is_floating_point():
            values += torch.empty_like(values).uniform_(0, 0.01)
    return model


def export(model: nn.Module, entry: Entry, flavour: str, path: Path) -> None:
    model.train(flavour == "train")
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


def export_each_flavour(name: str, entry: Entry, arguments: argparse.Namespace) -> None:
    gc.disable()  # the process is short-lived, and collections would take much of its time
    model = as_if_trained(entry)
    for flavour in arguments.flavours:
        path = arguments.folder / f"{name}.{flavour}.onnx"
        try:
            export(copy.deepcopy(model), entry, flavour, path)
        except Exception as error:  # no exporter handles every model, and the other flavours are still wanted
            print(f"{path.name} was not exported: {str(error.__cause__ or error)[:200]!r}", file=sys.stderr)


def load_the_exporter() -> None:
    """The first export takes seconds longer than the others, so it is made before the forks."""
    torch.onnx.export(nn.Linear(2, 2).eval(), (torch.ones(2, 2),), verbose=False)


def main() -> int:
    parser = argparse.ArgumentParser(description="Export a zoo's models as FOLDER/MODEL.FLAVOUR.onnx.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--zoo", default="benchmarks.accuracy.zoo", help="the module whose ZOO has the models")
    parser.add_argument("--only", nargs="+", metavar="MODEL")
    parser.add_argument("--flavours", nargs="+", choices=FLAVOURS, default=FLAVOURS)
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=600, help="the time limit for each model")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    zoo = import_module(arguments.zoo).ZOO
    load_the_exporter()
    jobs = {name: partial(export_each_flavour, name, zoo[name], arguments) for name in arguments.only or zoo}
    import_libraries_for(jobs)
    return bool(run_in_forks(jobs, arguments.workers, arguments.seconds))


if __name__ == "__main__":
    sys.exit(main())
