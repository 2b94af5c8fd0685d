"""The oracle is the same script, run whole on the pretend GPU."""

import pytest

from tests.from_torch.loops.random_loops import random_script

# In these, a queue or a rare large step comes together with tensors that are kept.
HARD_SEEDS = (2107, 3047, 3149, 4063, 4128, 5133, 7010, 9005, 9044, 9061, 9105, 13039, 15000, 22012, 22026)


@pytest.mark.parametrize("seed", [*range(24), *HARD_SEEDS])
def test_a_cut_run_has_the_peak_and_the_variables_of_the_whole_one(estimate, seed):
    script = random_script(seed)
    cut = estimate(script, memory="900GiB")
    whole = estimate(script, steps=10**6, memory=cut.verdict.needed)
    assert whole.coverage.steps >= 480 and "the count is 480" in whole.coverage.error
    assert cut.coverage.steps < 240 and "the count is 480" in cut.coverage.error
    assert cut.peak.allocated == pytest.approx(whole.peak.allocated, rel=0.01)
    assert cut.doubts == whole.doubts
    assert whole.verdict.headroom >= 0 or whole.verdict.replay_runs, "the whole run is out of memory within the need"


@pytest.mark.parametrize("seed", [*range(8), 131, 140, 191, 6006, 16141])
def test_a_cut_run_is_not_too_low_where_the_kept_tensors_differ_in_size(estimate, seed):
    script = random_script(seed, items_differ=True)
    cut = estimate(script, memory="900GiB")
    whole = estimate(script, steps=10**6, memory=cut.verdict.needed)
    assert 0.99 < cut.peak.allocated / whole.peak.allocated < 2
    assert whole.verdict.headroom >= 0 or whole.verdict.replay_runs, "the whole run is out of memory within the need"
