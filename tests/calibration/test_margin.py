"""The safety margins are the ones that the recorded limits give."""

from calibration.margin import calibrated_models, fitted, read_cases, samples, used_shares
from calibration.picks import PICKS
from memest.planning.margin import CALIBRATED


def test_the_script_reproduces_the_margins():
    assert {kind: fitted(kind, of_kind) for kind, of_kind in samples().items()} == CALIBRATED


def test_traced_jobs_leave_less_memory_unused():
    used = {kind: used_shares(CALIBRATED[kind], of_kind).mean() for kind, of_kind in samples().items()}
    assert used["code", "train"] > used["file", "train"]
    assert used["code", "infer"] > used["file", "infer"] > used["file without modules", "infer"]


def test_the_picks_were_checked_on_other_models():
    assert not calibrated_models() & {case["model"] for case in read_cases(PICKS)}
