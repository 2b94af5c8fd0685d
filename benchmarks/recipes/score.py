"""Compares memest with the recordings in peaks.jsonl. Run it with the releases that they were made with.

    python -m benchmarks.recipes.score                            estimate, and compare
    python -m benchmarks.recipes.score --write ESTIMATES.jsonl    only estimate, for record.py
    python -m benchmarks.recipes.score --read ESTIMATES.jsonl     only compare

The recordings lack NCCL, so it is left out here.
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
from tabulate import tabulate

import memest
from benchmarks.recipes.cases import CASES, config_of
from memest.from_torch.libraries.distributed.nccl import nccl_bytes
from memest.hardware.select import choose_gpu

HERE = Path(__file__).parent
QUANTITIES = ("allocated", "process", "pinned")


def estimate(case):
    model, shape, settings = CASES[case]
    with tempfile.TemporaryDirectory() as folder:
        config_of(model).save_pretrained(folder)
        found = memest.estimate(folder, shape, gpu="h100", torch_version="2.11", **settings)
    nccl = nccl_bytes(choose_gpu("h100").gpu, 1) if any("NCCL" in each for each in found.assumptions) else 0
    return {
        "case": case,
        "allocated": found.peak.allocated,
        "process": found.peak.process - nccl,
        "pinned": found.host and found.host.pinned,
        "cap": found.verdict.needed - found.verdict.context,
        "doubts": found.doubts,
    }


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--write", type=Path)
    parser.add_argument("--read", type=Path)
    arguments = parser.parse_args()
    estimates = lines_of(arguments.read) if arguments.read else [*map(estimate, CASES)]
    if arguments.write:
        arguments.write.write_text("".join(json.dumps(each) + "\n" for each in estimates))
        return
    runs, rows = {(each["case"], bool(each["cap"])): each for each in lines_of(HERE / "peaks.jsonl")}, []
    for found in estimates:
        free, capped = runs[found["case"], False], runs[found["case"], True]
        errors = [found[name] / free[name] - 1 if found[name] else None for name in QUANTITIES]
        rows.append((found["case"], *([np.inf] * 3 if found["doubts"] else errors), "error" not in capped))
    print(tabulate(rows, ("case", *QUANTITIES, "ran at its recorded cap"), floatfmt="+.2%"))
    for column, name in enumerate(QUANTITIES, 1):
        sizes = np.quantile([abs(row[column]) for row in rows if row[column] is not None], (0.5, 0.9, 1))
        print("{}: median {:.2%}, 90th percentile {:.2%}, worst {:.2%}".format(name, *sizes))


if __name__ == "__main__":
    main()
