"""The verdict is monotone, agrees with `fit`, and says how much memory is missing."""

from dataclasses import replace
from random import Random

import pytest

import memest
from memest.hardware.select import select_gpu
from memest.options import Options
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
        (Leak(37 * MIB, "a.py:3", 5), False, "a longer one would run out of memory."),
        (Leak(512, "a.py:3", 5), True, ""),
    ],
)
def test_a_leak_does_not_fit(leak, fits, reason):
    job = made_up(0, "script")
    job.front_end.edit = lambda run, _: replace(run, leak=leak)
    verdict = verdict_of(job)
    assert verdict.fits is fits and reason in verdict.reason and not verdict.tight
