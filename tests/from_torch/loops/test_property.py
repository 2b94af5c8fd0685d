"""The oracle is the same script, run whole on the pretend GPU."""

import pytest

from memest.units import MIB
from tests.from_torch.loops.random_loops import random_script


@pytest.mark.parametrize("seed", range(24))
def test_a_cut_run_has_the_peak_and_the_variables_of_the_whole_one(estimate, seed):
    script = random_script(seed)
    cut, whole = estimate(script), estimate(script, steps=10**6)
    assert whole.coverage.steps >= 480 and "the count is 480" in whole.coverage.error
    assert cut.coverage.steps < 240 and "the count is 480" in cut.coverage.error
    assert cut.peak.allocated == pytest.approx(whole.peak.allocated, rel=0.01, abs=4 * MIB)
    assert cut.doubts == whole.doubts
