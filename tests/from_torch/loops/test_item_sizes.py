"""Loops that keep a tensor from each step, where the steps differ in length. The peak is the sum over the lengths."""

import itertools
import random

import pytest

from memest.units import KIB, MIB

WIDTH = 32 * KIB  # the bytes of one token's features
ROUNDING = 0.07  # the allocator may give up to 1 MiB more to each tensor, and these take about 20
HEAD = """\
import collections, queue
LENGTHS = {lengths}
embed = nn.Embedding(10, 8192).cuda()
def tokens(length): return torch.zeros(length, dtype=torch.long)
class Data(torch.utils.data.Dataset):
    def __len__(self): return len(LENGTHS)
    def __getitem__(self, at): return tokens(LENGTHS[at])
held, recent, hidden, total, data = [], collections.deque(maxlen=100), queue.Queue(), 0, Data()
"""
SOURCES = {
    "a schedule": "for at in range(500):\n    x = tokens(LENGTHS[at])",
    "a list": "for x in [*map(tokens, LENGTHS)]:",
    "a generator": "for x in (tokens(each) for each in LENGTHS):",
    "an index": "for at in range(500):\n    x = data[at]",
    "a loader": "for batch in torch.utils.data.DataLoader(data, 1):\n    x = batch[0]",
}
ORDERS = {
    "rising": [64 * (1 + at // 25) for at in range(500)],
    "falling": [64 * (20 - at // 25) for at in range(500)],
    "shuffled": random.Random(0).choices(range(64, 1281, 64), k=500),
    "short at first": [64] * 4 + [1280] * 496,
}
KEEPS = "held.append(embed(x.cuda()).detach())"


@pytest.fixture
def peak_of(estimate):
    def run(lengths, source, keeps, end=""):
        result = estimate(f"{HEAD.format(lengths=lengths)}{SOURCES[source]}\n    step()\n    {keeps}\n{end}")
        assert not result.doubts and result.coverage.steps < 400
        return result.peak.allocated - estimate("step()").peak.allocated

    return run


# In these, the real iterations before a skip have too few sizes between them.
UNTOLD = {("a generator", "shuffled"), ("a generator", "rising"), ("a loader", "falling")}


@pytest.mark.parametrize(("source", "order"), sorted({*itertools.product(SOURCES, ORDERS)} - UNTOLD))
def test_each_skipped_item_has_the_size_of_its_own_step(peak_of, source, order):
    assert peak_of(ORDERS[order], source, KEEPS) == pytest.approx(sum(ORDERS[order]) * WIDTH, rel=ROUNDING)


@pytest.mark.parametrize(("source", "order"), sorted(UNTOLD))
def test_items_of_an_unknown_size_are_a_doubt_or_count_as_the_largest(estimate, source, order):
    result = estimate(f"{HEAD.format(lengths=ORDERS[order])}{SOURCES[source]}\n    step()\n    {KEEPS}")
    assert result.verdict.unsure or sum(ORDERS[order]) <= result.peak.allocated / WIDTH < 1.06 * 500 * 1280


@pytest.mark.parametrize("order", ["rising", "shuffled"])
@pytest.mark.parametrize(
    ("keeps", "end", "times"),
    [
        (KEEPS, "torch.cat(held)", 2),
        ("held.append(embed(x.cuda()).detach()[0])", "", 1),
        ("hidden.put(embed(x.cuda()).detach())", "", 1),
        ("total = total + embed(x.cuda()).square().mean()", "", 1),
    ],
    ids=["joined", "as views of one row", "out of sight", "in a graph"],
)
def test_it_makes_no_difference_how_the_tensors_are_kept(peak_of, keeps, end, times, order):
    expected = times * sum(ORDERS[order]) * WIDTH
    assert peak_of(ORDERS[order], "a loader", keeps, end) == pytest.approx(expected, rel=ROUNDING)


@pytest.mark.parametrize("order", ["rising", "falling", "shuffled"])
def test_an_attention_map_follows_the_square_of_the_length(peak_of, order):
    keeps = "held.append(torch.empty(8, len(x), len(x), device='cuda'))"
    expected = sum(8 * 4 * each**2 for each in ORDERS[order])
    assert peak_of(ORDERS[order], "a schedule", keeps) == pytest.approx(expected, rel=ROUNDING)


@pytest.mark.parametrize("lengths", [*ORDERS.values(), [64] * 200 + [1280] * 90 + [64] * 210])
def test_a_queue_counts_between_its_fullest_and_its_largest_items(peak_of, lengths):
    fullest, largest = max(sum(lengths[at : at + 100]) for at in range(500)), sum(sorted(lengths)[-100:])
    peak = peak_of(lengths, "a schedule", KEEPS.replace("held", "recent"))
    assert 0.99 * fullest * WIDTH <= peak <= (1 + ROUNDING) * largest * WIDTH + 40 * MIB


def test_a_schedule_is_no_doubt_when_a_step_frees_the_output_of_the_one_before(estimate):
    result = estimate("""
        import math
        held = []
        for n in range(2000):
            y = model(torch.zeros(100_000 + int(60_000 * math.sin(n / 70)), 256, device="cuda"))
            y.mean().backward()
            held.append(y[:5000].detach().clone())
            if len(held) == 230:
                held.clear()
    """)
    assert result.verdict.fits and result.coverage.steps < 40


def test_items_that_are_rows_of_one_tensor_count_it_once(estimate):
    result = estimate("""
        held = []
        for _ in range(3):
            rows = torch.empty(2000, 1 << 16, device="cuda")
            for at in range(2000):
                step()
                held.append(rows[at])
    """)
    assert not result.doubts
    assert result.peak.allocated - estimate("step()").peak.allocated == pytest.approx(3 * 500 * MIB, rel=0.02)


def test_items_that_are_rows_of_a_tensor_which_is_made_now_and_then_are_not_too_few(estimate):
    result = estimate("""
        held = []
        for at in range(2000):
            if at % 8 == 0:
                rows = torch.empty(8, 1 << 19, device="cuda")
            step()
            held.append(rows[at % 8])
    """)
    assert result.verdict.unsure or result.peak.allocated >= 2000 * 2 * MIB


def test_a_rare_item_does_not_make_each_step_of_a_schedule_real(estimate):
    result = estimate("""
        held = []
        for at in range(50_000):
            step(8 + at)
            if at % 5000 == 10:
                held.append(torch.empty(100 << 20, dtype=torch.uint8, device="cuda"))
    """)
    assert not result.doubts and result.coverage.steps < 60
    assert result.peak.allocated // (100 * MIB) in (10, 11, 12)
