import csv
from pathlib import Path

import pytest

import memest
from memest.hardware.context import context_bytes
from memest.hardware.select import select_gpu
from memest.units import MIB
from tests.models import example

TRAINING = ("cudnn", "cudnn", "cublas", "cublas")


def test_the_context_is_on_the_safe_side_of_the_reports_and_near_them():
    with (Path(__file__).parents[2] / "calibration/reported_contexts.csv").open() as file:
        reports = [(row["card"], int(row["context_mib"])) for row in csv.DictReader(file)]
    excess = {(card, size): context_bytes(select_gpu(card), TRAINING) // MIB - size for card, size in reports}
    assert [report for report, mib in excess.items() if mib < 0] == [("T4", 243)]
    assert max(excess.values()) < 250


def test_the_context_of_an_h100_is_the_measured_one():
    assert context_bytes(select_gpu("h100"), TRAINING) == (614 + 2 * 8 + 2 * 64) * MIB


@pytest.mark.parametrize(
    ("settings", "warning"),
    [
        ({"gpu": "k80"}, "no build of torch 2.14"),
        ({"gpu": "v100"}, "Install the build for CUDA 12.6"),
        ({"gpu": "t4", "memory": "24GiB"}, "more than the T4 16GB has"),
    ],
)
def test_a_card_that_cannot_do_what_is_asked_gets_a_warning(settings, warning):
    assert warning in " ".join(memest.estimate(example("unet"), **settings).warnings)


def test_a_reported_context_is_called_so():
    result = memest.estimate(example("unet"), gpu="t4")
    assert result.warnings == () and "users reported" in " ".join(result.assumptions)


def test_compare_warns_of_each_card():
    (warning,) = memest.compare(example("vgg16_trunk"), gpus="t4,k80").warnings
    assert "no build of torch 2.14 for the K80" in warning
