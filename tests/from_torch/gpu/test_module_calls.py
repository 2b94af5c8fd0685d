from contextlib import contextmanager

import pytest
import torch
from torch import nn

from memest.from_torch.gpu.module_calls import observe_module_calls
from memest.patching.patches import Patches


def test_calls_nest_and_show_their_outputs_until_the_patches_end():
    seen, model = [], nn.Sequential(nn.Flatten(), nn.Linear(6, 5))

    @contextmanager
    def observer(call):
        seen.append((type(call.module), call.args[0].shape))
        yield
        seen.append(call.output.shape)

    with Patches() as patches:
        observe_module_calls(patches, observer)
        model(torch.ones(4, 2, 3))
    model(torch.ones(4, 2, 3))
    assert seen == [(nn.Sequential, (4, 2, 3)), (nn.Flatten, (4, 2, 3)), (4, 6), (nn.Linear, (4, 6)), (4, 5), (4, 5)]


def test_an_exception_passes_through_the_observer():
    seen = []

    @contextmanager
    def observer(call):
        try:
            yield
        finally:
            seen.append(call.output)

    with Patches() as patches, pytest.raises(RuntimeError, match="shapes"):
        observe_module_calls(patches, observer)
        nn.Linear(6, 5)(torch.ones(4))
    assert seen == [None]
