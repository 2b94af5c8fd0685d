"""Compares estimates of the held-out jobs with their runs on a GPU, for docs/accuracy.md. It needs no GPU or torch.

    python -m benchmarks.held_out.score [ESTIMATES.jsonl]

The default is the estimates that the runs were capped at. `record --estimate-only` makes new ones.
"""

from __future__ import annotations

import argparse
import json
import statistics
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from tabulate import tabulate

from benchmarks.accuracy.score_sweep import spread

HERE = Path(__file__).parent
TOO_LOW = -5  # percent
Line = dict[str, Any]


class Case(NamedTuple):
    answer: Line
    run: Line

    @property
    def is_answered(self) -> bool:
        return "error" not in self.answer and not self.answer["doubts"]

    def error(self, figure: str) -> float:
        return float(100 * (self.answer[figure] / self.run[figure] - 1))

    def ran_within_its_need(self) -> bool | None:
        """None if the runs don't tell, since they were capped at another need."""
        need, caps = self.answer["need"], self.run["caps"]
        return False if need in caps["failed"] else need in caps["ran"] or None

    def ran_its_pick(self) -> bool | None:
        pick, batches = self.answer["pick"], self.run["batches"]
        return False if pick in batches["failed"] else pick in batches["ran"] or None


def lines_of(path: Path) -> dict[str, Line]:
    lines = map(json.loads, path.read_text().splitlines()) if path.exists() else ()
    return {line["job"]: line for line in lines}


def cases_by_way(estimates: dict[str, Line], runs: dict[str, Line]) -> dict[str, list[Case]]:
    found = defaultdict(list)
    for job, run in runs.items():
        for way, answer in estimates[job]["answers"].items() if job in estimates else ():
            found[way].append(Case(answer, run))
    return dict(sorted(found.items()))


def errors_row(cases: list[Case]) -> tuple[int, int, int, str, str]:
    answered = [case for case in cases if case.is_answered]
    allocated, process = ([case.error(figure) for case in answered] for figure in ("allocated", "process"))
    too_low = sum(error < TOO_LOW for error in allocated)
    return len(cases), len(cases) - len(answered), too_low, spread(allocated), spread(process)


def limits_row(cases: list[Case]) -> tuple[str, str, str]:
    """A pick's share is of the largest batch that ran. One that ran out of memory has no share."""
    picked = [case for case in cases if case.answer.get("pick")]
    needs = [case.ran_within_its_need() for case in cases if case.is_answered]
    picks = [case.ran_its_pick() for case in picked]
    shares = [case.answer["pick"] / max(case.run["batches"]["ran"]) for case in picked if case.ran_its_pick()]
    failed = (f"{each.count(False)} of {len(each) - each.count(None)}" for each in (needs, picks))
    return *failed, f"{statistics.median(shares):.0%} / {min(shares):.0%}" if shares else ""


def faults(case: Case) -> Iterator[str]:
    answer = case.answer
    if not case.is_answered:
        yield f"no answer: {answer.get('error') or answer['doubts'][0]}"
        return
    if abs(case.error("allocated")) > -TOO_LOW:
        yield f"allocated {case.error('allocated'):+.0f}%"
    if case.ran_within_its_need() is False:
        yield "OUT OF MEMORY within its need"
    if not answer["pick"]:
        yield f"no pick {answer.get('no_pick', '')}"
    elif case.ran_its_pick() is False:
        yield f"OUT OF MEMORY at its pick of {answer['pick']}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("estimates", nargs="?", type=Path, default=HERE / "estimates.jsonl")
    by_way = cases_by_way(lines_of(parser.parse_args().estimates), lines_of(HERE / "runs.jsonl"))
    headers = "Cases", "No answer", "Too low", "allocated", "process", "Failed at the need", "At the pick", "Share"
    print(tabulate([(way, *errors_row(cases), *limits_row(cases)) for way, cases in by_way.items()], headers))
    for way, cases in by_way.items():
        for case in cases:
            if found := [*faults(case)]:
                print(f"{way}: {case.run['job']}: {'; '.join(found)}")


if __name__ == "__main__":
    main()
