"""Derives the safety margins in memest/planning/margin.py from the limits that were recorded on a GPU.

    python -m calibration.margin [FOLDER ...]

For each kind of job, it takes the margin that leaves the least memory unused among those that give every recorded
case enough. calibration.limits records the limits, and calibration.margin_predictions writes
what the replays find for them.
"""

from __future__ import annotations

import json
import sys
from collections import defaultdict
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tabulate import tabulate

from benchmarks.accuracy.split import is_held_out
from calibration.records import RECORDED, RECORDED_ON_H200
from memest.planning.margin import Margin

Case = dict[str, Any]
Kind = tuple[str, str]  # a key of CALIBRATED

GIVEN = {"traced": "code", "nameless": "file without modules"}  # any other source is an export

# Each folder has limits.jsonl and limit_predictions.jsonl. The H100's limits are under 4.6 GiB, the H200's 8 to 35.
FOLDERS = (RECORDED, RECORDED_ON_H200)
# No margin is taken to be smaller, since the next model can be a little worse than all of the recorded ones.
LEAST_SHARE = 0.02
ORT_PREDICTIONS = "onnxruntime_predictions.jsonl"  # calibration.ort_picks writes it
# In these cases the file lacks work that the model does, by more than a margin could allow for.
NOT_IN_THE_FILE = {
    ("span", "train"): "each convolution trains as four, which the model merges before it is exported",
}


class Sample(NamedTuple):
    cap: int
    tensors: int
    largest: int
    enough: int


def read_cases(path: Path) -> list[Case]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def enough_for(limit: Case, kind: Kind) -> int:
    """The true limit lies between a cap that failed and the one before it, which ran. The cap that ran is the safe one.

    In ONNX training, a few cases whose two caps lie far apart would then put the median pick under 90% of the true
    largest batch. There it counts as enough to be half a percent above the cap that failed.
    """
    runs_in: int = limit["runs_in"]
    return min(runs_in, int(1.005 * limit["fails_in"])) if kind == ("file", "train") else runs_in


def calibrated_models() -> set[str]:
    return {case["model"] for folder in FOLDERS for case in read_cases(folder / "limits.jsonl")}


def samples(*folders: Path) -> dict[Kind, list[Sample]]:
    found = defaultdict(list)
    for folder in folders or FOLDERS:
        limits = {(case["model"], case["mode"]): case for case in read_cases(folder / "limits.jsonl")}
        for line in read_cases(folder / "limit_predictions.jsonl"):
            kind = GIVEN.get(line["source"], "file"), line["mode"]
            if (line["model"], line["mode"]) in NOT_IN_THE_FILE and line["source"] not in ("traced", "train"):
                continue
            enough = enough_for(limits[line["model"], line["mode"]], kind)
            found[kind].append(Sample(line["cap"], line["tensors"], line["largest"], enough))
        for line in read_cases(path) if (path := folder / ORT_PREDICTIONS).exists() else ():
            if not is_held_out(line["model"]):
                found[line["kind"], "infer"].append(Sample(line["cap"], 0, 0, line["gpu_mem_limit"]))
    return dict(sorted(found.items()))


def used_shares(margin: Margin, of_kind: list[Sample]) -> np.ndarray:
    """What each case needed on the GPU, as a share of what memest would ask for. Over 1, a pick could be too large."""
    return np.array([each.enough / margin.added_to(*each[:3]) for each in of_kind])


def fitted(kind: Kind, of_kind: list[Sample]) -> Margin:
    """In training, the many saved tensors fill the gaps, so no room is taken to be lost unless the replays lose it."""
    candidates = []
    for of_largest, least_lost in product(range(11), range(11 if kind[1] == "infer" else 1)):
        without_share = Margin(0, of_largest / 10, least_lost / 4)
        share = np.ceil(200 * (1 - 1 / used_shares(without_share, of_kind).max())) / 200
        candidates.append(without_share._replace(share=max(float(share), LEAST_SHARE)))
    return max(candidates, key=lambda margin: used_shares(margin, of_kind).mean())


def main() -> None:
    rows = []
    for kind, of_kind in samples(*map(Path, sys.argv[1:])).items():
        shares = used_shares(margin := fitted(kind, of_kind), of_kind)
        figures = (f"{share:.1%}" for share in (np.median(shares), shares.max()))
        rows.append((*kind, len(of_kind), *margin[:3], *figures))
    print(tabulate(rows, ("job", "mode", "cases", *Margin._fields[:3], "median used", "most used")))


if __name__ == "__main__":
    main()
