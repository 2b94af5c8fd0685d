import os
import textwrap

import pytest

import memest
from memest.from_torch.command import runs
from memest.from_torch.command.messages import Imports
from memest.running.process import ProtectedProcess

PRELUDE = """\
import torch
from torch import nn
model = nn.Linear(256, 256).cuda()
optimizer = torch.optim.SGD(model.parameters(), 0.1)
def step(rows=8):
    model(torch.zeros(rows, 256, device="cuda")).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
def spike(mebibytes):
    torch.empty(mebibytes << 20, dtype=torch.uint8, device="cuda")
"""


class SharedProcess:
    """Every run is forked from one child for each GPU, so that the tests import torch once."""

    is_alive = True

    def __init__(self):
        self.processes, self.secrets = {}, set()

    def __getattr__(self, name):
        return getattr(self.latest, name)

    def call(self, function, order=None, _=None):
        if order is None:  # it sets up a new process
            self.setting_up = function
            return
        device = order.gpu, order.options.torch_version
        if device not in self.processes or not self.processes[device].is_alive:
            self.processes[device] = ProtectedProcess(
                "train.py", order.options, {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
            )
            self.processes[device].call(self.setting_up)
        self.latest = self.processes[device]
        self.latest.secrets = self.secrets
        self.latest.call(function, order, Imports(("torch._dynamo",)))

    def close(self):
        pass


@pytest.fixture(scope="session")
def shared_process():
    yield (shared := SharedProcess())
    for process in shared.processes.values():
        process.close()


@pytest.fixture
def warm(shared_process, monkeypatch, tmp_path):
    monkeypatch.setattr(runs, "ProtectedProcess", lambda *_: shared_process)
    monkeypatch.chdir(tmp_path)
    shared_process.secrets = set()
    return shared_process


@pytest.fixture
def estimate(warm, tmp_path):
    """Estimates a script for the H100. With the prelude, which defines `step` and `spike`, it starts at line 11."""

    def estimate(text, *args, prelude=PRELUDE, function=memest.estimate, **settings):
        (tmp_path / "train.py").write_text(prelude + textwrap.dedent(text).lstrip("\n"))
        return function(memest.Script("train.py", args), gpu="h100", torch_version="2.11", **settings)

    return estimate
