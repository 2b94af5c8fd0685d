"""Compares `fit` for ONNX Runtime with the largest batches that ran under a gpu_mem_limit. No GPU is needed.

    python -m calibration.ort_picks predict GRAPHS > data/h200/onnxruntime_predictions.jsonl
    python -m calibration.ort_picks score

calibration.ort_record records the limits, and calibration.margin fits the margin to those that aren't held out.
"""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from statistics import median

from tabulate import tabulate

from benchmarks.accuracy.score_sweep import settings_of
from benchmarks.accuracy.split import CORRECTED_ON, is_held_out
from calibration.margin import ORT_PREDICTIONS, Case, read_cases
from calibration.records import RECORDED_ON_H200
from memest.front_ends import open_model
from memest.planning.job import Job
from memest.planning.margin import kind_of
from memest.planning.need import replayed_at
from memest.planning.search import largest_batch

LIMITS = RECORDED_ON_H200 / "onnxruntime_limits.jsonl"


def predict(case: Case, graphs: Path) -> Case:
    """If memest's replays serve the batch that failed, `accepted` is the last that they serve, and `cap` is too low."""
    limit, failed = case["gpu_mem_limit"], min(case["failed"])
    settings = settings_of(case) | {"memory": limit, "context": 0, "batch": failed}
    job = Job.of(*open_model(graphs / case["graph"], case["shapes"], settings))
    accepted = failed - 1
    while job.at_batch(accepted + 1).runs_within(limit):
        accepted += 1 + accepted // 100
    cap = min(replayed_at(job, failed).cap, limit * failed // (accepted + 1)) if accepted >= failed else limit
    found = largest_batch(job)
    figures = {
        "kind": kind_of(job)[0],
        "ran": max(case["ran"]),
        "failed": failed,
        "accepted": accepted,
        "cap": cap,
        "pick": found.pick,
    }
    return {
        "model": case["graph"].partition(".")[0],
        "gpu_mem_limit": limit,
        **figures,
        "set_to": found.job.working_cap,
    }


def score(lines: list[Case]) -> str:
    """A larger batch, or a lower limit, can run where one failed. A pick that rests on that is unconfirmed."""
    rows, doubts, lines = [], [], [line for line in lines if line["model"] not in CORRECTED_ON]
    for held_out in (False, True):
        own = [line for line in lines if is_held_out(line["model"]) == held_out]
        past = [line for line in own if line["pick"] >= line["failed"]]
        too_large = sum(line["set_to"] == line["gpu_mem_limit"] and line["pick"] <= line["accepted"] for line in past)
        share = median(line["pick"] / line["ran"] for line in own)
        rows.append(
            ("held out" if held_out else "calibrated on", len(own), too_large, len(past) - too_large, f"{share:.0%}")
        )
        doubts += map(json.dumps, past)
    return "\n".join((tabulate(rows, ("models", "picks", "too large", "unconfirmed", "share")), *doubts))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=("predict", "score"))
    parser.add_argument("graphs", nargs="?", type=Path, help="the folder that benchmarks.accuracy.export wrote")
    arguments = parser.parse_args()
    if arguments.what == "score":
        print(score(read_cases(RECORDED_ON_H200 / ORT_PREDICTIONS)))
        return
    for case in read_cases(LIMITS):
        print(json.dumps(predict(case, arguments.graphs), separators=(",", ":")), flush=True)


if __name__ == "__main__":
    main()
