"""What a front end answers can be read by a process that has no torch."""

import pickle
import subprocess
import sys

import pytest
from torch import nn

from memest.from_torch.config.front_end import open_config
from memest.from_torch.module.front_end import open_module
from memest.measure.export import export_model
from tests.from_torch.cards import H100
from tests.from_torch.configs import save_config  # noqa: F401


def without_torch(value, expression):
    code = f"import pickle, sys; sys.modules['torch'] = None; x = pickle.load(sys.stdin.buffer); print({expression})"
    done = subprocess.run([sys.executable, "-c", code], input=pickle.dumps(value), capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode().strip()


@pytest.mark.parametrize("kind", ["module", "config"])
def test_a_simulation_is_read_without_torch(kind, save_config):  # noqa: F811
    if kind == "module":
        front_end, options = open_module(nn.Conv2d(3, 8, 3), "2x3x8x8", {})
    else:
        front_end, options = open_config(save_config(), "2x16", {})
    settled = front_end.settle(options)
    simulation, workload = front_end.simulate(settled.options, H100), front_end.workload(settled.options, H100)
    answers = simulation, workload, settled, front_end.capabilities
    assert without_torch(answers, "x[0].layers, x[1]") == f"{simulation.layers} {workload}"


def test_an_export_is_opened_without_torch():
    exported = export_model("torch.nn:Tanh", "3x5", {"runtime": "onnxruntime"})
    assert without_torch(exported, "x.opened()[0].workload(x.options, None).outputs[0].shape") == "(3, 5)"
