"""A trace whose patches are suspended, as torch.compile needs."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from memest.from_torch.libraries.install import libraries_for_scripts
from memest.from_torch.libraries.transformers.noting import note_generation
from memest.from_torch.loops.activity import Activity
from memest.from_torch.loops.loaders import Loaders
from memest.from_torch.session import tracing
from memest.patching.patches import TracePatches
from tests.from_torch.cards import H100, OPTIONS


def state(*owners):
    owners += (torch, torch.Tensor, torch.cuda, torch.autograd, nn.Module, torch.optim.Optimizer, DataLoader)
    functions = {
        (owner, name): x for owner in owners for name, x in vars(owner).items() if not isinstance(x, type(torch))
    }
    keys = torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()
    return {key: id(value) for key, value in functions.items()}, *map(repr, keys), torch._C._len_torch_dispatch_stack()


def test_pytorch_is_as_it_was_and_the_trace_goes_on_afterwards():
    with tracing(H100, OPTIONS):  # PyTorch imports some of its modules on first use
        torch.optim.SGD(nn.Linear(1, 1).parameters())
    before, has_gpu = state(), torch.cuda.is_available()
    with tracing(H100, OPTIONS) as recorder:
        x, patched = torch.ones(256, device="cuda"), state()
        with TracePatches.suspended():
            assert state() == before and torch.cuda.is_available() == has_gpu and x.is_meta
            model = nn.Linear(256, 256)  # large enough that a trace would leave its weights unwritten
            model(torch.ones(256)).sum().backward()
            torch.optim.SGD(model.parameters()).step()
            assert 0 < model.weight.abs().max() < 1 and (len(recorder.events), recorder.phase) == (1, "setup")
        assert state() == patched and x.is_cuda
        with torch.autocast("cuda"):
            y = x.view(16, 16) @ x.view(16, 16)
        assert y.is_cuda and y.dtype == torch.float16 and recorder.block_of(y).buffer.size == 512
    assert state() == before


def test_torch_compile_compiles(recorder):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    with TracePatches.suspended():
        assert torch.compile(lambda x: x * 2 + 1, backend=backend)(torch.ones(2)).tolist() == [3, 3]
    assert len(graphs) == 1 and not recorder.finish().warnings
    assert torch.ones(3, device="cuda").is_cuda and recorder.allocated_bytes == 12


def test_the_patches_of_libraries_and_loops_are_suspended_too():
    transformers = pytest.importorskip("transformers")
    owners = transformers.GenerationMixin, transformers.PreTrainedModel
    before = state(*owners)
    with tracing(H100, OPTIONS) as recorder, libraries_for_scripts(recorder), TracePatches() as patches:
        activity = Activity(meter=None)
        activity.install(patches)
        Loaders(progress=None, needs_values=False, known={}).install(patches)
        note_generation(patches, activity)
        patched = state(*owners)
        with patches.suspended():
            assert state(*owners) == before
        assert state(*owners) == patched
    assert {owner for (owner, name), value in before[0].items() if patched[0][owner, name] != value} >= {*owners}
