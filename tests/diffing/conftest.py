from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from memest.cli import main

SCRIPT = """\
import sys

import torch
from torch import nn

batch = int(sys.argv[1])
model = nn.Sequential(nn.Linear(1024, 4096), nn.ReLU(), nn.Linear(4096, 16)).cuda()
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for _ in range(3):
    x = torch.randn(batch, 1024, device="cuda")
    loss = model(x).sum()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
"""


@pytest.fixture(autouse=True)
def models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["n", 32]) for name in "xy")
    nodes = [helper.make_node("MatMul", ["x", "w"], ["a"], "project"), helper.make_node("Tanh", ["a"], ["y"], "squash")]
    weight = numpy_helper.from_array(np.zeros((32, 32), np.float32), "w")
    onnx.save(helper.make_model(helper.make_graph(nodes, "net", [x], [y], [weight])), "net.onnx")
    Path("train.py").write_text(SCRIPT)


@pytest.fixture
def run(capsys):
    """Gives the exit status of a command line, and its two outputs."""

    def run(line):
        capsys.readouterr()
        return main(line.split()), *capsys.readouterr()

    return run
