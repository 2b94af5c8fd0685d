"""Tensors that come from data carry their true values. The CPU is the oracle."""

import math
import sys

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from memest.from_torch.session import tracing
from tests.from_torch.cards import H100, OPTIONS


def written_through_views(x):
    y = torch.zeros(2, 6, device=x.device)
    before = y + 1
    y[1, ::2] = x[:3]
    y.t()[0].add_(5)
    return torch.stack([before, y])


def counter(x):
    total = x.new_zeros(())
    for _ in range(1500):
        total += 1
    return total


FROM_DATA = {
    "mask": lambda x: x[x > 1],
    "nonzero": lambda x: (x.view(2, 3) % 2).nonzero(),
    "where": lambda x: torch.where(x == 1)[0],
    "masked_select": lambda x: x.view(2, 3).masked_select(x[:3] > 0),
    "unique": lambda x: torch.cat(x.unique(return_counts=True)),
    "bincount": torch.bincount,
    "repeat_interleave": lambda x: x.repeat_interleave(x),
    "one_hot": F.one_hot,
    "cumsum": lambda x: x.float().cumsum(0).flip(0)[1:],
    "topk": lambda x: x.float().topk(2).indices,
    "list of tensors": lambda x: torch.tensor([x[0], x.sum()], device=x.device) * torch.Tensor([x[3] / 2]).to(x.device),
    "views": written_through_views,
    "counter": counter,
}


@pytest.mark.parametrize("compute", FROM_DATA.values(), ids=FROM_DATA)
def test_values_from_data_are_true(compute):
    x = torch.tensor([3, 0, 1, 4, 1, 2])
    expected = compute(x).tolist()
    with tracing(H100, OPTIONS) as recorder:
        result = compute(x.cuda())
        assert result.is_cuda and result.tolist() == expected
    assert not recorder.finish().assumptions


def scores(rows, columns):
    return nn.Linear(4, columns).cuda()(torch.ones(rows, 4, device="cuda"))


def here():
    return f"test_values.py:{sys._getframe(1).f_lineno}"


def test_a_loss_is_a_finite_number_and_its_place_is_listed(recorder):
    loss = scores(3, 5).square().mean()
    value, place = loss.item(), here()
    assert math.isfinite(value) and value > 0 and torch.isfinite(loss) and not scores(3, 5).isnan().any()
    assert any("stand-ins" in each and place in each for each in recorder.finish().assumptions)


def test_a_size_that_depends_on_the_weights_takes_its_upper_bound(recorder):
    y = scores(3, 5)
    kept, place = y[y > 0.9], here()
    assert kept.shape == (15,) and y.argmax(1).float().mul(y[:, 0]).unique().shape == (3,)
    assert any("upper bound" in each and place in each for each in recorder.finish().assumptions)


def test_a_python_list_as_a_mask_keeps_at_most_everything(recorder):
    assert scores(3, 5)[[True, False, True]].shape == (3, 5)


def test_a_sample_of_a_mask_is_bounded_by_its_size(recorder):
    candidates = torch.where(scores(1000, 1)[:, 0] > 0)[0]
    first, second = (torch.zeros(1000, dtype=torch.bool, device="cuda") for _ in range(2))
    first[(scores(16, 1)[:, 0] * 9).long()] = True
    second[candidates[:48]] = True
    assert len(torch.where(first | second)[0]) == 64


def test_experts_get_equal_shares(recorder):
    chosen = scores(64, 8).softmax(-1).topk(2).indices
    assert [len(torch.where(chosen == expert)[0]) for expert in range(8)] == [16] * 8
    assert torch.bincount(scores(64, 8).argmax(-1)).tolist() == [8] * 8
    assert any("equal share" in each for each in recorder.finish().assumptions)


def test_a_distribution_accepts_its_stand_ins(recorder):
    action = torch.distributions.Categorical(probs=scores(3, 5).softmax(-1)).sample()
    assert all(0 <= each < 5 for each in action.tolist())


def test_nms_is_exact_on_data_and_keeps_every_box_otherwise():
    nms = pytest.importorskip("torchvision").ops.nms
    boxes, confidence = torch.tensor([[0, 0, 9, 9], [0, 0, 9, 8], [20, 20, 30, 30.0]]), torch.tensor([0.5, 0.9, 0.1])
    expected = nms(boxes, confidence, 0.5).tolist()
    with tracing(H100, OPTIONS):
        assert nms(boxes.cuda(), confidence.cuda(), 0.5).tolist() == expected
        assert nms(boxes.cuda(), scores(3, 1)[:, 0], 0.5).shape == (3,)


def test_grad_scaler_steps_the_optimizer(recorder):
    layer = nn.Linear(4, 4).cuda()
    optimizer, scaler = torch.optim.Adam(layer.parameters()), torch.amp.GradScaler()
    for _ in range(2):
        with torch.autocast("cuda"):
            loss = layer(torch.ones(2, 4, device="cuda")).float().sum()
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(layer.parameters(), 1.0, error_if_nonfinite=True)
        scaler.step(optimizer)
        scaler.update()
    assert optimizer.state[layer.bias]["step"] == 2 and scaler.get_scale() > 0
