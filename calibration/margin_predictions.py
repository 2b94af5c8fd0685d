"""Writes what memest's replays find for each recorded limit, which is what calibration.margin fits the margin to.

    python -m calibration.margin_predictions LIMITS.jsonl [--graphs FOLDER] [--traced] > limit_predictions.jsonl

FOLDER holds the exports as MODEL.EXPORT.onnx; benchmarks.accuracy.export writes them. No GPU is needed.
"""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

import onnx

from calibration.margin import Case, read_cases
from memest.errors import MemestError
from memest.front_ends import open_model
from memest.planning.job import Job
from memest.planning.need import replayed_at

EXPORTS = {"train": ("train", "dynamo", "script"), "infer": ("dynamo", "script")}


def job_for(model: Any, case: Case, batch: int, **more: Any) -> Job:
    """`model` is an ONNX file, or the native module."""
    names = ("mode", "precision", *(("optimizer", "loss") if case["mode"] == "train" else ()))
    settings: Any = {"gpu": "h100", "torch_version": "2.11", **{name: case[name] for name in names}, **more}
    inputs: Any = {name: (batch, *shape) for name, shape in case["inputs"].items()}
    if not isinstance(model, Path | onnx.ModelProto):
        import torch

        inputs = [
            torch.ones(shape, dtype=torch.float32 if name == "input" else torch.int64) for name, shape in inputs.items()
        ]
        if "attention_mask" in case["inputs"]:
            inputs[-1][:, -7:] = 0  # as in the recordings
    return Job.of(*open_model(model, inputs, settings))


def sources(cases: list[Case], graphs: Path | None, traced: bool) -> Iterator[tuple[Case, str, Any]]:
    """Each case with each way to read its model: the name of an export or "traced", and the model in that form."""
    for name, of_model in groupby(sorted(cases, key=lambda case: case["model"]), lambda case: case["model"]):
        module = None
        if traced:
            from calibration.limits import MODELS

            module = MODELS[name].build()
        for case in of_model:
            if module is not None:
                yield case, "traced", module
            for export in EXPORTS[case["mode"]]:
                if graphs and (path := graphs / f"{name}.{export}.onnx").exists():
                    yield case, export, path
                    if (export, case["mode"]) == ("script", "infer"):
                        yield case, "nameless", without_names(path)


def without_names(path: Path) -> onnx.ModelProto:
    """As older exporters and other frameworks write their files."""
    model = onnx.load(path, load_external_data=False)
    for node in model.graph.node:
        node.ClearField("name")
    return model


def predictions(cases: list[Case], graphs: Path | None, traced: bool) -> Iterator[str]:
    for case, source, model in sources(cases, graphs, traced):
        try:
            found = replayed_at(job_for(model, case, 1 << case["batch"].bit_length() - 1), case["batch"])
        except MemestError as error:
            print(f"{case['model']}, {source}: {error}", file=sys.stderr)
            continue
        figures = {"cap": found.cap, "tensors": found.tensors, "largest": found.largest}
        line = {"model": case["model"], "mode": case["mode"], "source": source, **figures}
        yield json.dumps(line, separators=(",", ":"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("limits", type=Path)
    parser.add_argument("--graphs", type=Path)
    parser.add_argument("--traced", action="store_true")
    arguments = parser.parse_args()
    for line in predictions(read_cases(arguments.limits), arguments.graphs, arguments.traced):
        print(line, flush=True)


if __name__ == "__main__":
    main()
