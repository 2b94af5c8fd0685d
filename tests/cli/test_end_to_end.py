"""The command line over the real estimator."""

import json
from pathlib import Path

import pytest

from memest.cli import main
from memest.report import FORMATS

VGG = str(Path(__file__).parents[2] / "models" / "vgg16.onnx")


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("command", ["estimate", "fit"])
def test_every_format_reports_the_real_model(capsys, command, format):
    assert main([command, VGG, "--input", "2x3x64x64", "--gpu", "t4", "--top", "3", "--format", format]) == 0
    assert ("T4 16GB" if (command, format) != ("estimate", "csv") else "Linear") in capsys.readouterr().out


def test_folding_keeps_every_byte(capsys):
    main([VGG, "--input", "4x3x512x512", "--gpu", "h100", "--depth", "1", "--format", "json"])
    report = json.loads(capsys.readouterr().out)
    weights = {row["name"]: row["weights"] for row in report["layers"]}
    assert weights["features"] + weights["classifier"] == 138_357_544 * 4  # VGG-16's parameters
    assert sum(row["saved"] for row in report["layers"]) == report["totals"]["saved"]


def test_when_nothing_fits_the_status_is_1_and_there_is_advice(capsys):
    assert main(["fit", VGG, "--gpu", "gt750m"]) == 1
    text = capsys.readouterr().out
    assert "Nothing fits" in text and "--optimizer" in text
