"""Tensors on the pretend GPU behave as CUDA tensors do, and take the bytes that their shapes say."""

import copy
import io
import pickle
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from memest.from_torch.session import tracing
from tests.from_torch.cards import H100, OPTIONS

SIX_FLOATS = {
    "factory": lambda: torch.zeros(2, 3, device="cuda"),
    "index": lambda: torch.ones(6, device=0),
    "unwrapped factory": lambda: torch.hann_window(6, periodic=False, device=torch.device("cuda")),
    "tensor": lambda: torch.tensor([1.0] * 6, device="cuda:0"),
    "as_tensor": lambda: torch.as_tensor(np.ones(6, "float32"), device="cuda"),
    "like": lambda: torch.rand_like(torch.ones(6), device="cuda"),
    "cuda": lambda: torch.ones(6).cuda(non_blocking=True),
    "to": lambda: torch.ones(6).double().to("cuda", torch.float32, True),
    "to index": lambda: torch.ones(6).to(0),
    "to keywords": lambda: torch.ones(6).to(device="cuda", non_blocking=True),
    "to other": lambda: torch.ones(6).long().to(torch.ones(1, device="cuda")),
    "type_as": lambda: torch.ones(6).type_as(torch.ones(1, device="cuda")),
    "type": lambda: torch.ones(6).type(torch.cuda.FloatTensor),
    "typed constructor": lambda: torch.cuda.FloatTensor(2, 3),
    "new": lambda: torch.ones(1, device="cuda").new([1.0] * 6),
    "new_tensor": lambda: torch.ones(1, device="cuda").new_tensor([1] * 6),
    "new_zeros": lambda: torch.ones(1).new_zeros(6, device="cuda"),
    "pinned": lambda: torch.ones(6, pin_memory=True).pin_memory().cuda(),
    "generator": lambda: torch.randn(6, device="cuda", generator=torch.Generator("cuda").manual_seed(1)),
    "deepcopy": lambda: copy.deepcopy(torch.ones(6, device="cuda")),
    "pickle": lambda: pickle.loads(pickle.dumps(torch.ones(6, device="cuda"))),
    "thread": lambda: ThreadPoolExecutor(1).submit(torch.ones(6).cuda).result(),
}


@pytest.mark.parametrize("make", SIX_FLOATS.values(), ids=SIX_FLOATS)
def test_each_way_onto_the_gpu(recorder, make):
    x = make()
    assert (x.device, x.is_cuda, x.is_meta, x.is_cpu) == (torch.device("cuda:0"), True, False, False)
    assert (x.type(), x.get_device(), recorder.live_bytes) == ("torch.cuda.FloatTensor", 0, 24)
    assert x.cuda() is x and x.to("cuda") is x and torch.as_tensor(x, device="cuda") is x
    del x
    assert recorder.live_bytes == 0


def test_the_default_device(recorder):
    with torch.device("cuda"):
        layer = nn.Linear(4, 2)
    torch.set_default_device("cuda")
    x = torch.tensor([1, 2, 3])
    assert layer.weight.is_cuda and x.is_cuda and recorder.live_bytes == 4 * 10 + 8 * 3


def test_the_real_meta_device_takes_no_memory_until_it_is_filled(recorder):
    with torch.device("meta"):
        layer = nn.Linear(4, 2)
    others = [torch.empty(9, device="meta") + 1, torch.ones(9).to("meta"), torch.ones(9).cuda().to("meta")]
    others.append(torch.empty_like(layer.weight))
    assert all(x.is_meta and not x.is_cuda for x in (layer.weight, *others)) and recorder.live_bytes == 0
    assert layer.to_empty(device="cuda").weight.is_cuda and recorder.live_bytes == 40


def test_a_move_keeps_ties_gradients_and_an_earlier_optimizer(recorder):
    model = nn.Sequential(nn.Embedding(10, 4), nn.Linear(4, 10, bias=False))
    model[1].weight = weight = model[0].weight
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.tensor([1])).sum().backward()
    model.cuda()
    assert model[0].weight is weight is model[1].weight and weight.is_cuda and weight.grad.is_cuda
    optimizer.step()
    assert recorder.live_bytes == 4 * 160  # the weight, its gradient and two moments
    del optimizer
    assert model.cpu()[0].weight is weight and weight.is_cpu and weight.grad.is_cpu


def test_data_can_be_set_across_devices(recorder):
    parameter = nn.Parameter(torch.ones(3))
    parameter.data = torch.ones(5, device="cuda")
    (2 * parameter).sum().backward()
    assert parameter.is_cuda and parameter.grad.shape == (5,) and recorder.live_bytes == 40


def test_a_resized_storage_is_freed_and_allocated_again(recorder):
    x = torch.ones(100, device="cuda")
    x.untyped_storage().resize_(0)
    assert recorder.live_bytes == 0
    x.untyped_storage().resize_(400)
    y = torch.add(x, x, out=torch.empty(0, device="cuda"))
    assert y.shape == (100,) and recorder.live_bytes == 800


def test_addresses_tell_shared_memory_from_separate(recorder):
    x, y = torch.ones(8, device="cuda"), torch.ones(8, device="cuda")
    assert x[2:].data_ptr() == x.data_ptr() + 8 == x.untyped_storage().data_ptr() + 8 != y.data_ptr() + 8


def test_a_checkpoint_is_read_back_in_the_trace_and_refused_outside():
    saved, real = io.BytesIO(), io.BytesIO()
    torch.save({"w": torch.ones(7)}, real)
    with tracing(H100, OPTIONS) as recorder:
        layer = nn.Linear(500, 500).cuda()
        torch.save({"model": layer.state_dict(), "step": torch.tensor(12, device="cuda")}, saved)
        assert saved.tell() < 5000
        before = recorder.live_bytes
        on_cpu = torch.load(io.BytesIO(saved.getvalue()), map_location="cpu")
        layer.load_state_dict(on_cpu["model"])
        assert on_cpu["step"] == 12 and recorder.live_bytes == before
        on_gpu = torch.load(io.BytesIO(saved.getvalue())), torch.load(io.BytesIO(real.getvalue()), map_location="cuda")
        assert on_gpu[1]["w"].is_cuda and recorder.live_bytes == 2 * before + 8 + 28
    with pytest.raises(RuntimeError, match="no data"):
        torch.load(io.BytesIO(saved.getvalue()), weights_only=False)


def test_printing(recorder):
    y = nn.Linear(3, 2).cuda()(torch.ones(3, device="cuda"))
    assert repr(torch.arange(3, device="cuda")) == "tensor([0, 1, 2], device='cuda:0')"
    assert "size=(2,)" in repr(y) and float(f"{y.sum():.2f}") > 0
    with pytest.raises(TypeError, match="cpu"):
        y.detach().numpy()


class Wrapper(torch.Tensor):
    """A subclass that holds another tensor, as DTensor does."""

    def __new__(cls, inner):
        wrapper = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype, device=inner.device)
        wrapper.inner = inner
        return wrapper

    def __tensor_flatten__(self):
        return ["inner"], None

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return tree_map_only(torch.Tensor, cls, func(*tree_map_only(cls, lambda x: x.inner, args), **kwargs or {}))


def test_a_wrapper_subclass_counts_only_what_it_holds(recorder):
    x = Wrapper(torch.ones(10, device="cuda"))
    y = x * 2
    assert isinstance(y, Wrapper) and y.is_cuda and recorder.live_bytes == 80


def test_large_weights_on_the_cpu_are_never_written(recorder):
    psutil = pytest.importorskip("psutil")
    before = psutil.Process().memory_info().rss
    model = nn.Sequential(nn.Embedding(1 << 15, 4096), nn.Linear(4096, 1 << 15))
    nn.init.trunc_normal_(model[1].weight)
    twin = copy.deepcopy(model.half())
    assert psutil.Process().memory_info().rss - before < 100 << 20
    assert twin.cuda() and recorder.live_bytes == 2 * (2 * 4096 + 1) << 15


def test_torchscript_still_knows_the_factories(recorder):
    scripted = torch.jit.CompilationUnit("def f(x):\n    return x + torch.zeros(3, device=x.device)\n").f
    assert torch.jit.script(plus_ones)(scripted(torch.ones(3, device="cuda"))).is_cuda


def plus_ones(x):
    return x + torch.ones(3, device=x.device)


def test_views_of_an_ordinary_tensor_in_inference_mode(recorder):
    x = torch.ones(4, 6, device="cuda")
    with torch.inference_mode():
        views = [*x.chunk(2, -1), x.narrow(0, 0, 1), x.flatten(), x.T]
        copy = x.T.reshape(-1)
    assert all(each.is_cuda for each in (*views, copy)) and recorder.live_bytes == 2 * 96


def test_the_card_has_every_property_that_torch_declares():
    stub = (Path(torch.__file__).parent / "_C/__init__.pyi").read_text(encoding="utf-8")
    declared = re.findall(r"(\w+):", stub.partition("class _CudaDeviceProperties:")[2].partition("\n\n")[0])
    with tracing(H100, OPTIONS):
        properties = torch.cuda.get_device_properties(0)
    assert declared and [name for name in declared if not hasattr(properties, name)] == []
