"""Checks `fit` on a GPU, with architectures that the margin was not calibrated on.

python -m calibration.picks choose --graphs FOLDER > CASES.jsonl      needs no GPU
python -m calibration.limits CASES.jsonl RAN.jsonl --workers 14
python -m calibration.picks score [RAN.jsonl]
"""

from __future__ import annotations

import argparse
import json
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from random import Random
from statistics import median

from tabulate import tabulate

from calibration.margin import LIMITS, Case, read_cases
from calibration.margin_predictions import job_for, sources
from calibration.records import RECORDED
from memest.errors import MemestError
from memest.planning.need import at_power_of_two
from memest.planning.search import largest_batch

PICKS = RECORDED / "picks.jsonl"
PRECISIONS = {"train": ("fp32", "fp32", "amp-bf16"), "infer": ("fp32", "fp32", "fp16")}


def new_models() -> list[str]:
    from benchmarks.accuracy.architectures import ZOO

    calibrated_on = {case["model"] for case in read_cases(LIMITS)}
    return [name for name, entry in ZOO.items() if name not in calibrated_on and entry.family != "diffusion"]


def picks_for(name: str, graphs: Path | None) -> Iterator[Case]:
    """A case for each mode, with a random cap from 2 to 4.5 GiB, and the batch that each form of the model picks."""
    from calibration.limits import MODELS

    entry, random = MODELS[name], Random(name)
    for mode, precisions in PRECISIONS.items():
        case = {"model": name, "inputs": entry.inputs, "mode": mode, "precision": random.choice(precisions)}
        case |= {"optimizer": "adamw" if mode == "train" else "none", "loss": entry.loss}
        case |= {"cap": random.randrange(2048, 4609) << 20, "picks": {}, "replayed": {}}
        for _, source, model in sources([case], graphs, traced=True):
            try:
                job = job_for(model, case, 2 * entry.batch, memory=case["cap"], context=0)
                if pick := largest_batch(job).pick:
                    case["picks"][source], low = pick, 1 << pick.bit_length() - 1
                    case["replayed"][source] = {n: at_power_of_two(job, n) for n in (low, 2 * low)}
            except MemestError as error:
                print(f"{name}, {mode}, {source}: {error}", file=sys.stderr)
        if case["picks"]:
            yield case


def score(cases: list[Case]) -> str:
    shares, failures = defaultdict(list), []
    for case in cases:
        for source, pick in case["picks"].items():
            kind = ("traced" if source == "traced" else "ONNX", case["mode"])
            failed = pick in case["failed"]
            shares[kind].append((failed, pick / max(case["ran"], default=pick)))
            if failed:
                failures.append(f"Out of memory: {case['model']}, {case['mode']}, {source}, batch {pick}")
    rows = [
        (*kind, len(picks), sum(failed for failed, _ in picks), f"{median(share for _, share in picks):.0%}")
        for kind, picks in sorted(shares.items())
    ]
    return "\n".join((tabulate(rows, ("job", "mode", "picks", "too large", "median share")), *failures))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=("choose", "score"))
    parser.add_argument("ran", nargs="?", type=Path, default=PICKS)
    parser.add_argument("--graphs", type=Path)
    arguments = parser.parse_args()
    if arguments.what == "score":
        print(score(read_cases(arguments.ran)))
        return
    for name in new_models():
        for case in picks_for(name, arguments.graphs):
            print(json.dumps(case), flush=True)


if __name__ == "__main__":
    main()
