"""The range that is given where an export hides something."""

import memest
from memest.units import format_size
from tests.from_onnx.accuracy.test_recordings import graph

SETTINGS = {"inputs": {"input_ids": (16, 256), "attention_mask": (16, 256)}, "gpu": "h100", "mode": "train"}


def ranges(**settings):
    result = memest.estimate(graph("hf_big_bird"), **SETTINGS, **settings)
    return [line for line in result.assumptions if "peak is between" in line]


def test_the_range_runs_from_no_dropout_to_dropout_everywhere():
    low, high = (
        memest.estimate(graph("hf_big_bird"), **SETTINGS, dropout=flag).peak.allocated for flag in (False, True)
    )
    (line,) = ranges()
    assert f"between {format_size(low)} and {format_size(high)}" in line
    assert "package.module:factory" in line


def test_a_settled_guess_gives_no_range():
    assert not ranges(dropout=True)
