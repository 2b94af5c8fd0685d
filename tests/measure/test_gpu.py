"""Real passes. The oracle is the GPU."""

import runpy
from pathlib import Path

import pytest
import torch
from torch import nn

import memest
from memest.units import GIB
from tests.from_torch.configs import save_config  # noqa: F401
from tests.measure.running import export

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")]
UNET = Path(__file__).parents[2] / "models" / "unet.onnx"
AUTOENCODER = """
from torch import nn

def make():
    return nn.Sequential(nn.Conv2d(4, 64, 3, padding=1), nn.Tanh(), nn.Conv2d(64, 4, 3, padding=1))
"""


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


@pytest.mark.parametrize(
    "settings",
    [{"precision": "amp-fp16", "accumulate": True}, {"ema": True, "memory_format": "channels-last"}],
    ids=str,
)
def test_the_graph_follows_the_options_of_the_step(settings):
    assert memest.verify(UNET, batch=4, tolerance="10%", **settings).passed


def test_a_factory_in_a_file_is_measured_alone_and_for_its_export(tmp_path):
    (file := tmp_path / "my nets" / "auto-encoder.py").parent.mkdir()
    file.write_text(AUTOENCODER)
    x = torch.zeros(64, 4, 128, 128)
    onnx_file = export(runpy.run_path(str(file))["make"](), (x[:1],), "train")
    alone = memest.verify(f"{file}:make", tuple(x.shape), tolerance="10%")
    for_export = memest.verify(onnx_file, batch=len(x), module=f"{file}:make", tolerance="10%")
    assert alone.passed and for_export.passed and alone.step.loss == for_export.step.loss == "mse"
    assert alone.measured.allocated == pytest.approx(for_export.measured.allocated, rel=0.01)
    assert ("2", "backward") in {(check.name, check.phase) for check in for_export.layer_checks}


def test_a_config_with_adapters_and_checkpoints_is_measured(save_config):  # noqa: F811
    pytest.importorskip("peft")
    result = memest.verify(save_config(), "16x2048", lora=8, checkpoint="auto", precision="bf16", tolerance="10%")
    assert result.passed and any("lora_A" in check.name for check in result.layer_checks)


@pytest.mark.parametrize("uses", ["rows[at].cuda()", "(bank := torch.cat([bank, rows[0].cuda()]))"])
def test_a_script_runs_as_far_as_the_step_that_sets_its_peak(tmp_path, uses):
    (script := tmp_path / "train.py").write_text(f"""
import torch
model, bank = torch.nn.Linear(16, 8192).cuda(), torch.zeros(0, 16, device="cuda")
class Rows:
    def __getitem__(self, at): return torch.zeros(8000 if at == 700 else 8, 16)
rows = Rows()
for at in range(1000):
    model({uses}).sum().backward()
""")
    result = memest.verify(memest.Script(script))
    assert result.passed and result.measured.allocated > 8000 * 8192 * 4
