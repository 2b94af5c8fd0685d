"""Compares memest with the recordings of jobs.py. Run it with the releases that they were made with.

    python -m benchmarks.sharded.score [--only JOB ...]           estimate, and compare
    python -m benchmarks.sharded.score --write ESTIMATES.jsonl    only estimate, for `record.py --caps`
    python -m benchmarks.sharded.score --read ESTIMATES.jsonl     only compare

Rules were corrected on deepspeed-pipeline and sequence-parallel. The other jobs are held out.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
from tabulate import tabulate

from benchmarks.sharded.jobs import JOBS

HERE = Path(__file__).parent
TARGETS = 0.001, 0.02  # for allocated: the median and the 90th percentile


def estimate(job: str) -> dict:
    card = "--gpu=h100", "--torch-version=2.11", "--format=json", f"--devices={JOBS[job][1]}"
    done = subprocess.run([sys.executable, "-m", "memest", HERE / "jobs.py", *card, "--", job], capture_output=True)
    answer = json.loads(done.stdout)
    peak, verdict = answer["peak"], answer["verdict"]
    return {
        "job": job,
        "allocated": [each["allocated"] for each in answer["stages"] or [peak]],  # by rank
        "cap": verdict["memory"] - verdict["headroom"] - verdict["context"],
        "host": answer["host"],
        "doubts": answer["doubts"],
    }


def lines_of(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", default=JOBS)
    parser.add_argument("--write", type=Path)
    parser.add_argument("--read", type=Path)
    arguments = parser.parse_args()
    estimates = lines_of(arguments.read) if arguments.read else [*map(estimate, arguments.only)]
    if arguments.write:
        arguments.write.write_text("".join(json.dumps(each) + "\n" for each in estimates))
        return 0
    by_job, rows = {each["job"]: each for each in estimates}, []
    for case in (each for each in lines_of(HERE / "peaks.jsonl") if each["job"] in by_job):
        found = by_job[case["job"]]
        error = np.inf if found["doubts"] else found["allocated"][case["rank"]] / case["allocated"] - 1
        host = found["host"] and (found["host"]["pinned"] / case["pinned"] - 1 if case["pinned"] else None)
        rows.append((case["job"], case["rank"], error, host))
    print(tabulate(rows, ("job", "rank", "allocated", "pinned on the host"), floatfmt="+.3%"))
    errors = np.quantile([abs(row[2]) for row in rows], (0.5, 0.9, 1), method="higher")
    print("allocated: median {:.3%}, 90th percentile {:.3%}, worst {:.3%}".format(*errors))
    return int(any(error > target for error, target in zip(errors, TARGETS)))


if __name__ == "__main__":
    sys.exit(main())
