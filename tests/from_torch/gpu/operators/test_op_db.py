"""PyTorch's own operator samples: all of them run, and enlarged ones take what they took on an H200 with torch 2.11."""

import json
import subprocess
import sys
from collections import Counter
from functools import cache
from operator import attrgetter
from pathlib import Path

import pytest
import torch

from calibration.op_db.compare import TOLERANCE, calls_in, compared, read_cases, trace_call, trace_case
from calibration.op_db.programs import FUNCTIONS
from calibration.op_db.write_checked import is_large, is_low
from memest.from_torch.gpu.operators.checked import is_checked
from memest.from_torch.gpu.operators.rules.registry import RULES

ROOT = Path(__file__).parents[4]
CALLS_PER_RULE = 6
# Their workspaces are predicted, and have tests of their own; or a value decides the size.
JUDGED_ELSEWHERE = ("convolution", "convolution_backward", "isin")
cases = cache(read_cases)


def test_every_operator_runs_without_a_doubt():
    pytest.importorskip("expecttest")
    command = [sys.executable, "-m", "tests.from_torch.gpu.operators.op_db_samples"]
    outcome = json.loads(subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout)
    outcome["problems"].pop("sparse.mm.reduce", None)  # it has no CUDA kernel
    assert outcome["problems"] == {}
    assert outcome["ran"] > 650


def spread(calls, most):
    """Up to so many calls of each operator and variant, from all over the recording."""
    total, seen = Counter((each["name"], each["variant"]) for each in calls), Counter()
    for call in calls:
        kind = call["name"], call["variant"]
        seen[kind] += 1
        if seen[kind] % -(-total[kind] // most) == 0:
            yield call


def test_no_rule_is_too_low_and_nine_calls_in_ten_are_right():
    names = {name.partition(".")[0] for name in RULES} - {*JUDGED_ELSEWHERE, "_trilinear"}  # that one is slow
    calls = [call for call in calls_in(cases()) if call["name"] in names and is_large(call)]
    found = [each for each in compared(list(spread(calls, CALLS_PER_RULE)), trace_call) if not each.failure]
    assert len(found) > 500
    assert {each.record["name"] for each in found if any(is_low(*pair) for pair in each.peaks)} == set()
    assert sum(abs(each.error) <= TOLERANCE for each in found) > 0.9 * len(found)
    assert all(is_checked(each.record["name"]) for each in found)


def replayed(name, recorded, monkeypatch):
    """The function is looked up in torch, since importing op_db would lock cuDNN's switches for the other tests."""
    if name not in FUNCTIONS:
        monkeypatch.setitem(FUNCTIONS, name, attrgetter(name.removesuffix(".mean"))(torch))
    chosen = [case for case in recorded if case["name"] == name and case["variant"] != "in place"]
    return list(compared(chosen, trace_case))


@pytest.mark.parametrize(
    "name",
    [
        "_chunk_cat",
        "combinations",
        "fft.fft",
        "fft.ifft",
        "fft.rfft",
        "linalg.det",
        "masked.prod",
        "masked_fill",
        "nanquantile",
        "nested_norm",
        "nested_padded",
        "nn.functional.group_norm",
        "nn.functional.max_unpool1d",
        "nn.functional.max_unpool3d",
        "nn.functional.rms_norm",
        "quantile",
        "scatter_reduce.mean",
        "unique",
    ],
)
def test_no_sample_is_too_low_where_a_trace_would_take_another_way(name, monkeypatch):
    found = replayed(name, cases(), monkeypatch)
    assert len(found) > 5
    assert [(each.failure, each.has_doubts) for each in found] == [("", False)] * len(found)
    assert min(each.error for each in found) >= -TOLERANCE


@pytest.mark.parametrize("name", ["aminmax", "histc", "fft.ifft"])
def test_the_rules_that_were_corrected_on_held_out_cases_are_not_low(name, monkeypatch):
    found = replayed(name, cases("held-out"), monkeypatch)
    assert found and not any(each.failure or each.error < -TOLERANCE for each in found)


def test_convolutions_without_cudnn_take_their_columns():
    calls = [call for call in calls_in(cases()) if call["name"].startswith("conv") and call["variant"] == "no cudnn"]
    found = [each for each in compared(calls, trace_call) if not each.failure]
    assert len(found) == len(calls) > 200
    assert not any(is_low(*pair) for each in found for pair in each.peaks)
    # The others differ in the staging buffer of a bias's gradient.
    assert sum(abs(each.error) <= TOLERANCE for each in found) > 0.95 * len(found)


@pytest.mark.parametrize(
    "name",
    [
        "sparse_steps",
        "sparse_mm",
        "sparse_to_dense",
        "sparse_softmax",
        "sparse_sum",
        "nested_linear",
        "nested_attention",
        "lower_right",
        "attention",
        "layer",
        "product_into",
        "scaled_step",
    ],
)
def test_a_program_takes_what_it_took_on_the_gpu(name):
    recorded = [case for case in cases() if case["name"] == name]
    found = list(compared(recorded[: len(recorded) // 2], trace_case))  # the smaller of the two sizes
    assert found
    assert [(each.failure, each.has_doubts) for each in found] == [("", False)] * len(found)
    assert [each.error for each in found] == pytest.approx([0] * len(found), abs=TOLERANCE)
