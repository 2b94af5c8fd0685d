"""Each way in, through the installed program and away from the source. CI also runs these on a wheel."""

import json
import os
import pickle
import subprocess
import sys

import pytest
from onnx import parser, save

FEATURES = 256
WEIGHTS = 4 * (FEATURES + 1) * FEATURES  # one Linear with a bias, in fp32

GRAPH = f"""
<ir_version: 10, opset_import: ["": 20]>
net (float[batch, {FEATURES}] x, float[{FEATURES}, {FEATURES}] "fc.weight", float[{FEATURES}] "fc.bias")
    => (float[batch, {FEATURES}] y)
{{ y = Gemm<transB = 1>(x, "fc.weight", "fc.bias") }}
"""
SCRIPT = f"""
import torch
def make():
    return torch.nn.Linear({FEATURES}, {FEATURES})
def train():
    model = make().cuda()
    for _ in range(100_000):
        model(torch.rand(8, {FEATURES}, device="cuda")).sum().backward()
if __name__ == "__main__":
    train()
"""
NOTEBOOK = {"nbformat": 4, "metadata": {}, "cells": [{"cell_type": "code", "source": SCRIPT}]}


@pytest.fixture
def run(tmp_path):
    save(parser.parse_model(GRAPH), tmp_path / "net.onnx")
    (tmp_path / "train.py").write_text(SCRIPT)
    (tmp_path / "train.ipynb").write_text(json.dumps(NOTEBOOK))
    (tmp_path / "go.sh").write_text("mkdir -p runs\npython train.py > runs/log\n")
    (tmp_path / "config.json").write_text('{"model_type": "gpt2", "n_layer": 1, "n_embd": 64, "n_head": 2}')
    path = os.pathsep.join((os.path.dirname(sys.executable), os.environ["PATH"]))

    def run(command):
        options = {"cwd": tmp_path, "env": {**os.environ, "PATH": path}, "capture_output": True, "text": True}
        done = subprocess.run(command, shell=True, **options)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


@pytest.mark.parametrize(
    "model",
    [
        "net.onnx",
        f"train.py:make --input 8x{FEATURES}",
        "train.py",
        "train.ipynb",
        "-- python -m train",
        "-- torchrun --nproc_per_node 2 train.py",
        "-- bash go.sh",
    ],
)
def test_the_command_line(run, tmp_path, model):
    report = json.loads(run(f"memest --gpu t4 --format json {model}"))
    assert (report["verdict"]["fits"], report["totals"]["weights"]) == (True, WEIGHTS)
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize("arguments", [f"train.make(), (8, {FEATURES})", "train.train", "memest.Command('bash go.sh')"])
def test_python(run, arguments):
    assert int(run(f'python -c "import memest, train; print(memest.estimate({arguments}).totals.weights)"')) == WEIGHTS


def test_a_page_a_snapshot_and_a_diff(run, tmp_path):
    for name in ("report.html", "step.pickle", "report.json"):
        run(f"memest net.onnx --output {name}")
    assert "<script>" in (tmp_path / "report.html").read_text(encoding="utf-8")
    assert pickle.loads((tmp_path / "step.pickle").read_bytes())["segments"]
    assert "Passed" in run("memest diff report.json report.json --max-growth 0")


def test_a_config(run):
    pytest.importorskip("transformers")
    report = json.loads(run("python -m memest config.json --input 2x16 --format json"))
    embeddings, block, last_norm = (50_257 + 1024) * 64, 12 * 64**2 + 13 * 64, 2 * 64
    assert report["totals"]["weights"] == 4 * (embeddings + block + last_norm)
