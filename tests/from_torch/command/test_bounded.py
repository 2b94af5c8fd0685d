"""Mask R-CNN, whose sizes depend on its weights, against what bounded/masks.py printed on an H200."""

import json
from pathlib import Path

import pytest

import memest

FOLDER = Path(__file__).parent / "bounded"
RECORDED = json.loads((FOLDER / "peaks.jsonl").read_text().splitlines()[0])


def test_the_bound_is_above_the_real_peak_and_close_to_it(warm):
    pytest.importorskip("torchvision")
    script = memest.Script(FOLDER / "masks.py", [str(RECORDED["batch"]), str(RECORDED["objects"])])
    result = memest.estimate(script, gpu="h100", torch_version="2.11")
    assert 1 <= result.peak.allocated / RECORDED["allocated"] < 1.15
    assert result.bound and result.batch == RECORDED["batch"] and not result.incomplete
