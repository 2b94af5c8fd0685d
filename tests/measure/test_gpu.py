"""Real passes. The oracle is the GPU."""

from pathlib import Path

import pytest
import torch
from torch import nn

import memest
from memest.units import GIB

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")]
UNET = Path(__file__).parents[2] / "models" / "unet.onnx"


def test_the_graph_measures_as_estimated():
    result = memest.verify(UNET, batch=4, tolerance="10%")
    assert result.passed and result.measured.allocated <= result.measured.reserved
    assert {"forward", "backward"} <= {check.phase for check in result.layer_checks}


def test_a_module_from_this_process_is_measured_and_stays_where_it_is():
    class Net(nn.Sequential):
        def __init__(self):
            super().__init__(nn.Linear(1024, 4096), nn.ReLU(inplace=True), nn.Dropout(), nn.Linear(4096, 10))

    module = Net().cuda()
    result = memest.verify(module, torch.zeros(16384, 1024, device="cuda"), tolerance="10%")
    assert result.passed and result.source == "module" and module[0].weight.is_cuda and module[0].weight.grad is None


def test_out_of_memory_names_the_layer():
    failure = memest.verify(UNET, batch=64, memory="3GiB").out_of_memory
    # The first convolution's output: 64 images of 64 channels, 256 x 256, in fp32.
    assert failure.phase == "forward" and "stem" in failure.layer and failure.requested == GIB


def test_a_pick_is_confirmed():
    assert memest.fit(UNET, memory="4GiB", verify=True).confirmed
