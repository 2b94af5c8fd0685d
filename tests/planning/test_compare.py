"""One job on several cards."""

from torch import nn

import memest
from memest.from_torch.module.front_end import ModuleFrontEnd
from tests.models import example


def test_each_row_is_what_estimate_and_fit_say_for_that_card():
    comparison = memest.compare(example("unet"), batch=24, gpus=["a100", "rtx4060", "t4", "T4"])
    assert [card.gpu for card in comparison.cards] == ["RTX 4060 8GB", "T4 16GB", "A100 40GB"]
    assert [card.fits for card in comparison.cards] == [False, True, True] and comparison.step.gpu == "T4 16GB"
    for card in comparison.cards:
        alone = memest.estimate(example("unet"), batch=24, gpu=card.gpu)
        assert (card.fits, card.allocated, card.process) == (
            alone.verdict.fits,
            alone.peak.allocated,
            alone.peak.process,
        )
        assert card.needed == card.memory - alone.verdict.headroom
        assert card.largest_batch == memest.fit(example("unet"), gpu=card.gpu).batch


def test_when_no_card_is_enough_the_largest_is_shown():
    comparison = memest.compare(example("unet"), batch=2496, gpus="t4,l4")
    assert not any(card.fits for card in comparison.cards) and comparison.step.gpu == "L4 24GB"


def test_cards_of_one_generation_share_the_runs_of_traced_code(monkeypatch):
    runs, run = [], ModuleFrontEnd._run
    monkeypatch.setattr(ModuleFrontEnd, "_run", lambda *given: runs.append(given[2].name) or run(*given))
    model = nn.Sequential(nn.Conv2d(3, 64, 3), nn.ReLU(), nn.Conv2d(64, 8, 3))
    small, large = memest.compare(model, "8x3x512x512", gpus=["rtx3090", "rtx4090"]).cards
    assert len(set(runs)) == 1 and len(runs) <= 4
    alone = memest.estimate(model, "8x3x512x512", gpu=large.gpu)
    assert (large.allocated, large.process) == (alone.peak.allocated, alone.peak.process)
    assert small.process != large.process and small.largest_batch > 8
