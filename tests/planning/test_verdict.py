"""The verdict is monotone, agrees with `fit`, and says how much memory is missing."""

from dataclasses import replace
from random import Random

import pytest

import memest
from memest.hardware.select import select_gpu
from memest.options import Options
from memest.planning.advice import advice_for
from memest.planning.compare import compare_cards
from memest.planning.estimate import estimate_of
from memest.planning.extras import with_extras
from memest.planning.fit import pick as pick_batch
from memest.planning.job import Job
from memest.planning.search import largest_batch, largest_size
from memest.planning.verdict import has_room, verdict_of
from memest.result import Coverage, Leak
from tests.models import GIB, MIB, example
from tests.planning.timelines import MadeUp, opened


def made_up(seed, kind="onnx", **settings):
    return Job(MadeUp(seed, kind), Options(mode="train", batch=1, **settings), select_gpu("h100"))


@pytest.mark.parametrize("kind", ["onnx", "module"])
@pytest.mark.parametrize("seed", range(6))
def test_every_batch_up_to_the_pick_fits_and_no_other(seed, kind):
    job = made_up(seed, kind, memory=Random(seed).randrange(4 * GIB, 16 * GIB))
    pick = largest_batch(job).pick
    assert pick > 4
    batches = range(1, pick + 12)
    assert [verdict_of(job.at_batch(batch)).fits for batch in batches] == [batch <= pick for batch in batches]


@pytest.mark.parametrize("seed", range(4))
def test_more_memory_never_gives_a_smaller_pick(seed):
    job = made_up(seed)
    picks = [largest_batch(job.changed(memory=memory * MIB)).pick for memory in range(300, 9000, 150)]
    assert picks == sorted(picks) and picks[0] == 0 and picks[-1] > 8


@pytest.mark.parametrize("seed", range(6))
def test_what_is_short_is_exactly_what_makes_it_fit(seed):
    job = made_up(seed, memory=GIB).at_batch(Random(seed).randrange(10, 200))
    enough = GIB - verdict_of(job).headroom
    assert verdict_of(job.changed(memory=enough)).fits and not verdict_of(job.changed(memory=enough - 1)).fits


def test_vgg16_on_a_t4_accepts_all_the_batches_below_its_pick():
    job = opened(example("vgg16"), None, {"gpu": "t4"})
    pick = largest_batch(job).pick
    assert all(has_room(job.at_batch(batch)) for batch in range(pick - 12, pick + 1))
    assert not has_room(job.at_batch(pick + 1))
    picks = [largest_batch(job.changed(memory=memory * MIB)).pick for memory in range(7808, 8449, 64)]
    assert picks == sorted(picks)


def test_the_shortfall_of_large_images_is_enough():
    arguments = (example("vgg16_trunk"), "32x3x512x512")
    result = memest.estimate(*arguments, gpu="rtx3070")
    enough = result.verdict.memory - result.verdict.headroom
    assert memest.estimate(*arguments, gpu="rtx3070", memory=enough).verdict.fits
    assert result.fitting_batch == memest.fit(*arguments, gpu="rtx3070").batch < 32


def test_traced_code_is_run_only_a_few_times():
    job = made_up(0, "script", memory=60 * GIB)
    assert largest_batch(job).pick > 64 and len(job.front_end.batches_run) <= 5


def test_a_script_without_a_batch_is_told_where_to_put_one():
    job = made_up(0, "script")
    job.front_end.capabilities = replace(job.capabilities, honours=frozenset(), if_batch_is_fixed="Write {batch}.")
    with pytest.raises(memest.OptionError, match=r"can't change the batch of made_up.py. Write \{batch\}"):
        largest_batch(job)


def test_a_script_whose_batch_stops_at_its_data_set_gets_no_huge_pick():
    job = made_up(0, "script", memory=80 * GIB)
    job.front_end.samples = 10
    assert largest_batch(job)[::2] == (16, "model")


def test_a_script_that_ignores_its_size_is_not_run_at_a_huge_one():
    job, tried = made_up(0, "script", memory=80 * GIB), []
    job.front_end.size = lambda options: 256
    job.front_end.with_size = lambda options, size: tried.append(size) or replace(options, script_size=size)
    assert largest_size(job)[::2] == (256, "model") and max(tried) <= 4096


def test_a_batch_at_which_the_script_fails_is_never_picked():
    job = made_up(0, "script", memory=80 * GIB)
    job.front_end.edit = lambda run, batch: replace(run, coverage=Coverage(1, "", "IndexError" * (batch > 21)))
    assert largest_batch(job)[::2] == (21, "model")


@pytest.mark.parametrize(
    ("leak", "fits", "reason"),
    [
        (Leak(37 * MIB, "a.py:3", 5, 600), False, "grows by 37.0 MiB a step; out of memory near step 600"),
        (Leak(37 * MIB, "a.py:3", 5, full_at_step=600), True, ""),
        (Leak(512, "a.py:3", 5, 10**8), False, "out of memory near step 100,000,000"),
        (Leak(512, "a.py:3", 5), True, ""),
    ],
)
def test_a_leak_fits_only_if_the_run_ends_before_the_memory_does(leak, fits, reason):
    job = made_up(0, "script")
    job.front_end.edit = lambda run, _: replace(run, leak=leak)
    verdict = verdict_of(job)
    assert verdict.fits is fits and reason in verdict.reason and not verdict.tight


def test_a_list_of_losses_is_not_blamed_for_a_job_that_is_too_large():
    job = made_up(0, "script", memory=200 * MIB)
    job.front_end.edit = lambda run, _: replace(run, leak=Leak(512, "a.py:3", 5, out_of_memory_step=1))
    verdict = verdict_of(job)
    assert not verdict.fits and not verdict.reason and verdict.headroom < 0


def with_a_doubt(job, at=lambda batch: True):
    job.front_end.edit = lambda run, batch: replace(run, doubts=["Not seen."] * at(batch))
    return job


@pytest.mark.parametrize("kind", ["onnx", "module", "script"])
@pytest.mark.parametrize(("memory", "unsure"), [(8 * GIB, True), (200 * MIB, False)])
def test_an_incomplete_estimate_never_fits(kind, memory, unsure):
    result = estimate_of(with_a_doubt(made_up(0, kind, memory=memory)), judged=True)
    assert (result.verdict.fits, result.verdict.unsure, result.incomplete) == (False, unsure, True)
    assert result.doubts == ("Not seen.",) and "Not seen." in result.warnings


def test_fit_compare_and_advice_promise_nothing_on_an_incomplete_run():
    job = with_a_doubt(made_up(0, "script", memory=4 * GIB))
    found, _ = pick_batch(job, "batch", None, None)
    assert found.batch == largest_batch(made_up(0, "script", memory=4 * GIB)).pick
    assert found.verdict.unsure and not found.verdict.fits
    assert [(card.fits, card.unsure) for card in compare_cards(job, ["t4", "h100"]).cards] == [(False, True)] * 2
    sure, unsure = (advice_for(each, found.batch + 1, True) for each in (made_up(0, "script", memory=4 * GIB), job))
    assert any(tip.reaches_goal for tip in sure) and not any(tip.reaches_goal for tip in unsure)


def test_a_smaller_batch_is_not_promised_if_its_own_run_has_doubts():
    job = with_a_doubt(made_up(0, "script", memory=4 * GIB), at=lambda batch: batch < 256).at_batch(256)
    result = with_extras(estimate_of(job, judged=True), job, False, None, False)
    assert not result.incomplete and result.fitting_batch and result.fitting_batch_unsure


def test_a_job_is_too_tight_only_if_it_lacks_no_more_than_the_margin():
    """Its own replay runs on this card, though the need is 3 GiB more."""
    job = opened(example("vgg16"), "24x3x512x512", {"gpu": "rtx3060"})
    verdict = verdict_of(job)
    assert verdict.replay_runs and -verdict.headroom > verdict.held_back and not verdict.tight
    assert verdict_of(job.changed(memory=verdict.needed - verdict.held_back // 2)).tight
