"""The held-out jobs of each kind: what memest is given, and how the same work runs on a GPU without memest."""

from __future__ import annotations

import copy
import runpy
import sys
from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import Any

import memest
from benchmarks.accuracy.export import as_if_trained, example_inputs, export
from benchmarks.accuracy.record import run_steps
from benchmarks.held_out import by_name
from benchmarks.held_out.architectures import ZOO
from benchmarks.language_accuracy import record as plain_recipes
from benchmarks.recipes import record as other_recipes

SCRIPTS = Path(__file__).with_name("scripts")
BATCHES = """
    adversarial:48 averaged_weights:64 detector:4 flow:32 fourier_operator:16 gan:64 graph_attention:48
    masked_autoencoder:96 muon_decoder:6 physics:30 point_clouds:16 policy_gradient:48 private_training:96 pruning:96
    recommender:60 retrieval:96 sampled_rewards:24 speech:24 style_transfer:3 summarizer:16 video:8 volumes:6
"""
PRECISIONS = {"train": ("fp32", "amp-bf16"), "infer": ("fp32", "fp16")}
EXPORTS = {"default export": "dynamo", "TorchScript export": "script"}

Given = tuple[Any, Any, dict[str, Any]]  # a model, its inputs and memest's keywords


@dataclass(frozen=True)
class Job:
    name: str
    batch: int

    @property
    def memory(self) -> int:
        """What `fit` may use. Sixteen such jobs fit on an 80 GB card."""
        return Random(self.name).randint(2048, 4096) << 20


@dataclass(frozen=True)
class Script(Job):
    def ways_in(self, folder: Path) -> dict[str, Given]:
        return {"script": (memest.Script(SCRIPTS / self.name, "--batch-size {batch}"), None, {"batch": self.batch})}

    def run(self, batch: int) -> None:
        sys.argv, sys.path[0] = [self.name, f"--batch-size={batch}"], str(SCRIPTS)
        runpy.run_path(str(SCRIPTS / self.name), run_name="__main__")


@dataclass(frozen=True)
class ByName(Job):
    model: str
    sample: list[int]
    settings: dict[str, Any]

    def ways_in(self, folder: Path) -> dict[str, Given]:
        by_name.config_of(self.model).save_pretrained(folder / self.name)
        return {"by name": (folder / self.name, (self.batch, *self.sample), self.settings)}

    def run(self, batch: int) -> None:
        config, shape, parallel = by_name.config_of(self.model), [batch, *self.sample], self.settings.get("parallel")
        is_sharded_from_the_host = parallel == "fsdp" and self.settings.keys() & {"offload", "quantize"}
        if "liger" in self.settings or "zero" in str(parallel) or is_sharded_from_the_host:
            other_recipes.train(config, shape, self.settings)
            return
        case, _ = plain_recipes.parse(f"{self.model} --input {'x'.join(map(str, shape))}")
        vars(case).update(self.settings)
        if case.devices:
            plain_recipes.join_a_fake_group(case.devices)
        plain_recipes.run_config(case, config)


@dataclass(frozen=True)
class Architecture(Job):
    model: str
    mode: str

    @property
    def step(self) -> dict[str, Any]:
        precision = Random(f"{self.name} precision").choice(PRECISIONS[self.mode])
        learning = {"optimizer": "adamw", "loss": ZOO[self.model].loss} if self.mode == "train" else {}
        return {"mode": self.mode, "precision": precision, **learning}

    def ways_in(self, folder: Path) -> dict[str, Given]:
        """An export that fails is left out, since memest never sees it."""
        entry = ZOO[self.model]
        model, shapes = as_if_trained(entry), {name: (self.batch, *shape) for name, shape in entry.inputs.items()}
        found = {f"module, {self.mode}": (model, example_inputs(entry, self.batch), self.step)}
        for way, flavour in EXPORTS.items():
            path = folder / f"{self.model}.{flavour}.onnx"
            if not (tried := path.with_suffix(".tried")).exists():
                try:
                    export(copy.deepcopy(model), entry, flavour, path)
                except Exception as error:
                    print(f"{path.name} was not exported: {str(error)[:200]!r}", file=sys.stderr)
                tried.touch()
            if path.exists():
                found[f"{way}, {self.mode}"] = path, shapes, self.step
        return found

    def run(self, batch: int) -> None:
        entry = ZOO[self.model]
        run_steps(entry.build(), {"inputs": entry.inputs, "batch": batch, "optimizer": "none", **self.step})


def named(model: str, shape: str, settings: dict[str, Any]) -> ByName:
    batch, *sample = map(int, shape.split("x"))
    words = (f"{key}={value}" for key, value in settings.items())
    return ByName(" ".join((model, shape, *words)), batch, model, sample, settings)


JOBS: list[Script | ByName | Architecture] = [
    *(Script(f"{name}.py", int(batch)) for name, batch in (word.split(":") for word in BATCHES.split())),
    *(named(*job) for job in by_name.JOBS),
    *(Architecture(f"{model} {mode}", ZOO[model].batch, model, mode) for model in ZOO for mode in PRECISIONS),
]
