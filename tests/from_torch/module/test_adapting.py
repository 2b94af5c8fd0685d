"""A script's model is checkpointed, for advice, as the same model is when it is given as a module."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

from memest.from_torch.command.changes import apply_changes
from memest.from_torch.module.adapting import add_checkpoints
from memest.options import Options


class Block(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(2, 2), nn.Tanh())


class Stage(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(Block(), Block())


def as_a_module(model):
    add_checkpoints(model, ("auto",))


def in_a_script(model):
    apply_changes(Options(checkpoint=("auto",)), activity := SimpleNamespace(on_forward=[]))
    with torch.enable_grad():
        activity.on_forward[0](model, None)


def checkpointed(model):
    return [path for path, part in model.named_modules() if "forward" in vars(part)]


@pytest.mark.parametrize("adapt", [as_a_module, in_a_script])
def test_the_blocks_inside_stages_are_taken(adapt):
    model = nn.ModuleDict({"stages": nn.ModuleList([Stage(), Stage()])})
    adapt(model)
    assert checkpointed(model) == [f"stages.{stage}.blocks.{block}" for stage in (0, 1) for block in (0, 1)]


def test_a_script_may_also_call_a_module_without_blocks():
    in_a_script(loss := nn.MSELoss())
    assert not checkpointed(loss)
