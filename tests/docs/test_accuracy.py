"""The page's rows for benchmarks/held_out are those of its recordings."""

import re

import pytest

from benchmarks.held_out.score import HERE, Case, cases_by_way, errors_row, limits_row, lines_of
from tests.docs.pages import ROOT

CASES = cases_by_way(lines_of(HERE / "estimates.jsonl"), lines_of(HERE / "runs.jsonl"))
PEAKS, LIMITS = (ROOT / "docs" / "accuracy.md").read_text(encoding="utf-8").split("\n## ")[1:]
TITLES = {
    "script": "A script",
    "by name": "A model's name",
    "module, train": "A module, training",
    "module, infer": "A module, inference",
    "default export, train": "Default ONNX export, training",
    "default export, infer": "Default ONNX export, inference",
    "TorchScript export, train": "TorchScript export, training",
    "TorchScript export, infer": "TorchScript export, inference",
}


def cells(table, way):
    (row,) = (line for line in table.splitlines() if line.startswith(f"| {TITLES[way]}"))
    return row.replace("*", "").strip("| ").split(" | ")[1:]


def figures(text):
    return [float(each) for each in text.replace("%", "").split("/")]


@pytest.mark.parametrize("way", CASES)
def test_the_errors_are_the_recorded_ones(way):
    shown, scored = cells(PEAKS, way), errors_row(CASES[way])
    assert [*map(int, shown[:3])] == [*scored[:3]]
    for rounded, exact in zip(map(figures, shown[3:]), map(figures, scored[3:]), strict=True):
        assert rounded[0] == pytest.approx(exact[0], abs=0.051)
        assert rounded[1:] == pytest.approx(exact[1:], abs=0.5)


@pytest.mark.parametrize("way", CASES)
def test_every_run_out_of_memory_is_shown(way):
    shown, scored = cells(LIMITS, way), limits_row(CASES[way])
    assert shown[:2] == [*scored[:2]]
    assert figures(shown[2]) == figures(scored[2])


def test_a_need_or_a_pick_that_was_never_run_counts_neither_way():
    run = {"caps": {"ran": [110], "failed": [100]}, "batches": {"ran": [8, 10], "failed": [11]}}
    cases = [Case({"need": need, "pick": pick, "doubts": []}, run) for need, pick in ((110, 8), (100, 11), (105, 9))]
    assert limits_row(cases) == ("1 of 2", "1 of 2", "80% / 80%")


def test_the_readme_repeats_rows_of_the_page():
    def rows(text):
        lines = re.sub(r"\[(.*?)\]\(.*?\)", r"\1", text).splitlines()
        return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines if re.match(r"\|.*\| \d+ \|", line)]

    headline = rows((ROOT / "README.md").read_text(encoding="utf-8"))
    without_too_low = [[*row[:3], *row[4:]] for row in rows(PEAKS)]
    assert headline and [row for row in headline if row not in without_too_low] == []
