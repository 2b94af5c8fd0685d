"""Idioms of ordinary scripts run on the pretend GPU as they do on a real one, and raise no doubt."""

import io
import subprocess

import numpy as np
import pytest
import torch
from torch import nn
from torch.func import functional_call, grad, vmap
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from memest.from_torch.libraries.install import libraries_for_scripts

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def model(recorder):
    """A model that has its gradients."""
    model = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 4)).cuda()
    model(batch()).sum().backward()
    yield model
    assert not recorder.finish().doubts


def batch():
    return torch.randn(8, 16, device="cuda")


@pytest.mark.parametrize("foreach", [None, True, False])
def test_clipping(model, foreach):
    nn.utils.clip_grad_value_(model.parameters(), 1.0, foreach=foreach)
    norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0, error_if_nonfinite=True, foreach=foreach)
    assert norm.is_cuda and norm.item() > 0


def test_a_moving_average(model):
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.99))
    for _ in range(3):
        average.update_parameters(model)
    assert average.n_averaged.item() == 3 and average(batch()).is_cuda


def test_a_fused_optimizer_under_the_scaler(model):
    optimizer, scaler = torch.optim.AdamW(model.parameters(), fused=True), torch.amp.GradScaler()
    scaler.scale(model(batch()).sum()).backward()
    scaler.step(optimizer)
    scaler.update()
    assert optimizer.state[model[0].bias]["exp_avg"].is_cuda


def test_gradients_of_each_sample(model):
    weights = {name: each.detach() for name, each in model.named_parameters()}
    found = vmap(grad(lambda weights, x: functional_call(model, weights, x).sum()), (None, 0))(weights, batch())
    assert found["0.weight"].shape == (8, 32, 16) and found["0.weight"].is_cuda


def test_an_action_drawn_by_numpy(model):
    assert np.random.default_rng(0).choice(4, p=model(batch())[0].softmax(0).detach().cpu().numpy()) in range(4)


def saved(what, save=torch.save):
    save(what, file := io.BytesIO())
    file.seek(0)
    return file


@pytest.mark.parametrize(
    ("location", "device"),
    [
        (None, "cuda"),
        ({"cuda:0": "cpu"}, "cpu"),
        (lambda storage, _: storage, "cpu"),
        (lambda storage, _: storage.cuda(0), "cuda"),
        (lambda storage, _: None, "cuda"),
    ],
)
def test_where_a_checkpoint_is_loaded(model, location, device):
    assert torch.load(saved(model.state_dict()), map_location=location)["0.weight"].device.type == device


def test_tensors_that_share_a_storage_share_one_when_they_are_loaded(recorder):
    tied = torch.zeros(1 << 20, device="cuda")
    file, before = saved({"embedding": tied, "head": tied.detach(), "part": tied[8:16]}), recorder.live_bytes
    loaded = torch.load(file)
    assert recorder.live_bytes - before == tied.nbytes and loaded["part"].shape == (8,)


def test_a_script_module_is_saved_and_loaded(model):
    script = torch.jit.script(model)
    loaded = torch.jit.load(saved(script, torch.jit.save), map_location="cuda")
    assert script(batch()).is_cuda and loaded(batch()).is_cuda


def test_exports(model, tmp_path):
    torch.onnx.export(model, (batch(),), tmp_path / "model.onnx")
    assert (tmp_path / "model.onnx").exists() and torch.export.export(model, (batch(),)).module()(batch()).is_cuda


def test_control_flow_operators(recorder):
    start = torch.tensor(0, device="cuda"), batch()
    count, x = torch.while_loop(lambda i, x: i < 3, lambda i, x: (i + 1, x.sin()), start)
    assert torch.cond(count == 3, lambda x: x[:2].clone(), lambda x: x[:1].clone(), (x,)).shape == (2, 16)


def test_a_model_is_moved_inside_the_profiler(recorder):
    with torch.profiler.profile(record_shapes=True):
        torch.cuda.profiler.start()
        assert nn.Linear(16, 4).cuda()(batch()).is_cuda


def test_the_copy_of_a_small_buffer_can_be_resized(recorder):
    assert nn.BatchNorm1d(4).cuda().cpu().running_mean.resize_(64).shape == (64,)


def test_nvidia_smi_describes_the_pretend_card(recorder):
    query = ["nvidia-smi", "--query-gpu=index,memory.total", "--format=csv,noheader,nounits"]
    with libraries_for_scripts(recorder):
        total = torch.cuda.get_device_properties(0).total_memory >> 20
        assert subprocess.check_output(query, text=True) == f"0, {total}\n"
        assert subprocess.getoutput("nvidia-smi --query-gpu=memory.total --format=csv | tail -1") == f"{total} MiB"


def test_a_lazy_module_is_moved_before_it_has_its_shapes(recorder):
    model = nn.Sequential(nn.LazyLinear(8), nn.LazyBatchNorm1d()).cuda().to(torch.float32)
    assert model(batch()).is_cuda and model[0].weight.shape == (8, 16)


def test_writing_at_a_list_of_indices(recorder):
    counts = torch.zeros(4, dtype=torch.int64, device="cuda")
    counts[[1, 3]] = torch.tensor([7, 9], device="cuda")
    assert counts.tolist() == [0, 7, 0, 9]
