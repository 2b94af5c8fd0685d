"""Tensors that come from data carry their true values. The CPU is the oracle."""

import math
import os
import sys
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from memest.from_torch.gpu.values import sources
from memest.from_torch.gpu.values.data_dependent import STAND_INS
from memest.from_torch.gpu.values.values import Call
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
    "a literal list": lambda x: x.view(2, 3)[:, [2, 0]],
    "a part of a list": lambda x, order=[5, 3, 1, 0]: x[order[1:3]],
    "a list as a mask": lambda x: x[[True, False] * 3],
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


@pytest.mark.parametrize(("dtype", "patterns"), [(torch.bool, 2), (torch.uint8, 256), (torch.bfloat16, 1 << 16)])
def test_unknown_slices_and_runs_may_all_differ_in_a_narrow_dtype(recorder, dtype, patterns):
    y = scores(5000, 20).detach().to(dtype)
    assert (y.unique(dim=0).shape, y.unique(dim=0).dtype) == (y.shape, dtype)
    assert (len(y.unique_consecutive()), len(y.unique())) == (y.numel(), patterns)


def test_a_list_that_a_call_returns_keeps_at_most_everything_as_a_mask(recorder):
    assert scores(3, 5)[[True, False, True].copy()].shape == (3, 5)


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


PROBABILITIES = {
    "softmax": lambda z: z.softmax(-1),
    "log_softmax": lambda z: z.log_softmax(-1).exp(),
    "logsumexp": lambda z: (z - z.logsumexp(-1, keepdim=True)).exp(),
    "divided by the sum": lambda z: z.exp() / z.exp().sum(-1, keepdim=True),
    "normalize": lambda z: F.normalize(z.abs(), p=1),
    "squares of a unit vector": lambda z: F.normalize(z).square(),
    "mixed and cast": lambda z: (0.9 * z.softmax(-1) + 0.1 / 7).double(),
    "masked": lambda z: z.masked_fill(torch.arange(7, device="cuda") > 2, -math.inf).softmax(-1),
    "the best three": lambda z: (best := z.softmax(-1).topk(3).values) / best.sum(-1, keepdim=True),
}


@pytest.mark.parametrize("of", PROBABILITIES.values(), ids=PROBABILITIES)
def test_probabilities_add_up_to_one(recorder, of):
    rows = of(scores(3, 7)).detach().cpu()
    assert rows.min() >= 0 and rows.sum(-1).tolist() == pytest.approx([1] * 3)


def test_a_row_of_many_probabilities_adds_up_to_one(recorder):
    assert scores(100, 100_000).softmax(-1)[3].detach().cpu().sum().item() == pytest.approx(1, rel=1e-4)


def test_a_stand_in_lies_in_its_operators_range(recorder):
    y = scores(3, 5).detach()
    assert set(y.sigmoid().round().flatten().tolist()) <= {0, 1} and set(y.sigmoid().bernoulli()[0].tolist()) <= {0, 1}
    assert 2 <= y.clamp(2, 3)[0, 0].item() <= 3 and F.logsigmoid(y)[0, 0].item() < 0


def test_a_masked_action_is_never_chosen(recorder):
    y = scores(4, 5).masked_fill(torch.arange(5, device="cuda") != 3, -math.inf)
    assert y.argmax(1).tolist() == y.softmax(1).multinomial(1).flatten().tolist() == [3] * 4


def test_the_distance_between_two_results_is_not_zero(recorder):
    assert (scores(3, 5).clamp(0, 1) - scores(3, 5).clamp(0, 1)).square().mean().item() > 0


def test_features_on_the_cpu_differ_from_each_other(recorder):
    assert torch.linalg.matrix_rank(scores(64, 5).detach().cpu().T.cov()) == 5


def test_a_mask_that_was_made_on_the_cpu_takes_its_upper_bound_too(recorder):
    y = scores(9, 5).detach()
    assert len(y[y.softmax(1).cpu().amax(1) > 0.9]) == 9


@pytest.mark.parametrize(
    ("use", "is_doubted"),
    [
        (lambda images, keep: (images[keep] / 255).cuda(), True),
        (lambda images, keep: images.cuda()[keep.nonzero()[:, 0]], True),
        (lambda images, keep: images[keep].mean(), False),
        (lambda images, keep: torch.arange(64)[keep].cuda(), False),
    ],
    ids=["samples", "indices", "it stays on the CPU", "it is small"],
)
def test_what_a_mask_of_stand_ins_selects_on_the_cpu_is_a_doubt_on_the_gpu(recorder, use, is_doubted):
    use(torch.ones(64, 3, 64, 64), scores(64, 5).softmax(1).detach().cpu().amax(1) > 0.9)
    assert bool(recorder.finish().doubts) == is_doubted


def labels_of(count):
    return (scores(count, 1)[:, 0] * 9).long()


def some_of(mask, most):
    places = torch.where(mask)[0]
    return places[torch.randperm(len(places), device="cuda")[:most]]


def test_a_sample_has_no_more_positives_than_the_sampler_takes(recorder):
    labels, chosen = labels_of(1000), torch.zeros(2, 1000, dtype=torch.uint8, device="cuda")
    positive, negative = (torch.zeros_like(chosen[0]) for _ in range(2))
    positive[some_of(labels >= 1, 16)], negative[some_of(labels == 0, 48)] = 1, 1
    sample = labels[torch.where(positive | negative)[0]]
    tests = [sample > 0, sample == 0, sample >= 0, sample < 0, sample == 5]
    assert [len(torch.where(test)[0]) for test in tests] == [16, 48, 64, 0, 16]


def test_a_sample_that_is_joined_from_indices_is_bounded_in_the_same_way(recorder):
    labels, other = labels_of(1000), labels_of(1000)
    chosen = torch.cat([some_of((labels != -1) & (labels != 80), 16), some_of(labels == 80, 48)])
    both = torch.cat([labels[chosen], labels[chosen]])
    assert len(both[(both >= 0) & (both < 80)]) == 32
    assert len(torch.where(other[chosen] < 80)[0]) == 64  # the sampler never looked at these
    labels += 1
    assert len(torch.where(labels[chosen] != 80)[0]) == 64  # nor at these


def resident_mebibytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") >> 20


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_copies_on_the_cpu_take_no_host_memory(recorder):
    before = resident_mebibytes()
    pieces = [scores(1000, 3000).detach().cpu() for _ in range(50)]
    huge = scores(1 << 20, 1 << 16).detach()  # 256 GiB
    kept = [(torch.cat(pieces) * 0.5 + 0.5).clamp(0, 1), huge.cpu().numpy(), huge[:1000].argmax(0).cpu()]
    kept.append(torch.empty(50_000, 3000).copy_(scores(50_000, 3000)))
    assert resident_mebibytes() - before < 100 and kept[0].shape == kept[3].shape


def test_a_huge_mask_of_stand_ins_is_not_counted_on_the_cpu(recorder, monkeypatch):
    calls, run = [], Call.run
    monkeypatch.setattr(Call, "run", lambda call, *args: calls.append(call) or run(call, *args))
    hits = scores(1 << 14, 1 << 13) > 0  # as int64, it would be 1 GiB
    assert 0 <= hits.sum().item() <= hits.numel() and not calls
    assert torch.ones(1, 1, dtype=torch.bool, device="cuda").expand_as(hits).count_nonzero().item() == hits.numel()


def test_a_running_total_keeps_only_the_newest_batches_alive(recorder, monkeypatch):
    monkeypatch.setattr(sources, "MAX_HELD_BYTES", 8 << 20)
    resident = torch.ones(1 << 18, dtype=torch.int64)  # 2 MiB, like each batch
    first, total, batches = resident.cuda().sum(), 0, weakref.WeakSet()
    for _ in range(20):
        batch = torch.ones_like(resident)
        batches.add(batch.untyped_storage())
        total += (last := batch.cuda().sum())
    del batch
    assert len(batches) == 4
    assert first.item() == last.item() == len(resident) and not recorder.lines_that_guessed(STAND_INS)
    total.item()
    assert recorder.lines_that_guessed(STAND_INS)


def test_a_long_chain_of_writes_keeps_one_copy_at_a_time(recorder, monkeypatch):
    grid, copies, clone = torch.zeros(64, 100, device="cuda"), weakref.WeakSet(), torch.UntypedStorage.clone
    alive = []

    def counted(storage):
        alive.append(len(copies))
        copies.add(copy := clone(storage))
        return copy

    for row in range(64):
        grid[row] += row
    monkeypatch.setattr(torch.UntypedStorage, "clone", counted)
    assert grid[:, 0].tolist() == list(range(64)) and len(alive) >= 64 and max(alive) <= 3
    monkeypatch.undo()


def test_half_of_a_large_made_up_batch_is_positive(recorder):
    x = torch.randn(1 << 22) * 3
    assert len(x[x > 0].cuda()) == pytest.approx(1 << 21, rel=0.01)
