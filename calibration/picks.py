"""Checks `fit` on a GPU, with architectures that the margin was not calibrated on.

python -m calibration.picks choose [--graphs FOLDER] [--traced] [--caps MIB MIB] [--only MODEL ...] > CASES.jsonl
python -m calibration.limits CASES.jsonl RAN.jsonl --workers 14
python -m calibration.picks score [RAN.jsonl]
python -m calibration.picks replay RAN.jsonl [--graphs FOLDER] [--traced] > TODAY.jsonl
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
from typing import Any

from tabulate import tabulate

from calibration.margin import GIVEN, Case, calibrated_models, read_cases
from calibration.margin_predictions import job_for, sources
from calibration.records import RECORDED
from memest.errors import MemestError
from memest.planning.margin import CALIBRATED
from memest.planning.need import at_power_of_two
from memest.planning.search import largest_batch

PICKS = RECORDED / "picks.jsonl"
PRECISIONS = {"train": ("fp32", "fp32", "amp-bf16"), "infer": ("fp32", "fp32", "fp16")}


def new_models() -> list[str]:
    from benchmarks.accuracy.architectures import ZOO

    calibrated_on = calibrated_models()
    return [name for name, entry in ZOO.items() if name not in calibrated_on and entry.family != "diffusion"]


def picks_for(name: str, graphs: Path | None, traced: bool, caps: tuple[int, int]) -> Iterator[Case]:
    """A case for each mode, with a random cap in this range of MiB, and the batch that each form of the model picks."""
    from calibration.limits import MODELS

    entry, random = MODELS[name], Random(name)
    for mode, precisions in PRECISIONS.items():
        case = {"model": name, "inputs": entry.inputs, "mode": mode, "precision": random.choice(precisions)}
        case |= {"optimizer": "adamw" if mode == "train" else "none", "loss": entry.loss}
        case |= {"cap": random.randint(*caps) << 20, "picks": {}, "replayed": {}}
        for source, pick, replayed in pick_from(case, graphs, traced, 2 * entry.batch):
            case["picks"][source], case["replayed"][source] = pick, replayed
        if case["picks"]:
            yield case


def pick_from(case: Case, graphs: Path | None, traced: bool, start: int) -> Iterator[tuple[str, int, dict[int, Any]]]:
    """Each form of the model, its pick, and what the replays find at the two powers of two around that."""
    for _, source, model in sources([case], graphs, traced):
        try:
            job = job_for(model, case, start, memory=case["cap"], context=0)
            if pick := largest_batch(job).pick:
                low = 1 << pick.bit_length() - 1
                yield source, pick, {n: at_power_of_two(job, n) for n in (low, 2 * low)}
        except MemestError as error:
            print(f"{case['model']}, {case['mode']}, {source}: {error}", file=sys.stderr)


def replayed_again(case: Case, graphs: Path | None, traced: bool) -> Case:
    """The same recording with today's replays, for after a change to the rules."""
    today = {source: found for source, _, found in pick_from(case, graphs, traced, max(case["picks"].values()))}
    return case | {"replayed": {source: today.get(source, found) for source, found in case["replayed"].items()}}


def with_todays_margin(case: Case, source: str) -> int:
    """The pick, worked out again from what the replays found at the two powers of two around it."""
    if None in case["replayed"][source].values():  # the model takes no larger batch
        return int(case["picks"][source])
    margin = CALIBRATED[GIVEN.get(source, "file"), case["mode"]]
    (low, below), (high, above) = (
        (int(n), margin.added_to(*found[:3])) for n, found in case["replayed"][source].items()
    )
    return int(low + (case["cap"] - below) * (high - low) // (above - below))


def score(cases: list[Case]) -> str:
    """The share is of the largest batch that ran. A pick above that, and below any that failed, is unconfirmed."""
    by_kind, doubts = defaultdict(list), []
    for case in cases:
        largest, failing = max(case["ran"], default=0), min(case["failed"])
        for source, as_run in case["picks"].items():
            today = with_todays_margin(case, source)
            counts = (as_run in case["failed"], today >= failing, largest < today < failing)
            shares = (as_run / max(largest, 1), today / max(largest, 1))
            by_kind[source, case["mode"]].append((*counts, *shares))
            if any(counts):
                doubts.append(
                    f"{case['model']}, {case['mode']}, {source}: picked {as_run}, today {today}, ran {largest}"
                )
    rows = []
    for kind, picks in sorted(by_kind.items()):
        failed, too_large, unconfirmed, as_run, today = zip(*picks)
        figures = sum(failed), f"{median(as_run):.0%}", sum(too_large), sum(unconfirmed), f"{median(today):.0%}"
        rows.append((*kind, len(picks), *figures))
    headers = ("source", "mode", "picks", "failed as run", "share", "too large today", "unconfirmed", "share today")
    return "\n".join((tabulate(rows, headers), *doubts))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=("choose", "replay", "score"))
    parser.add_argument("ran", nargs="?", type=Path, default=PICKS)
    parser.add_argument("--graphs", type=Path)
    parser.add_argument("--traced", action="store_true")
    parser.add_argument("--caps", type=int, nargs=2, default=(2048, 4608))
    parser.add_argument("--only", nargs="*")
    arguments = parser.parse_args()
    if arguments.what == "score":
        print(score(read_cases(arguments.ran)))
        return
    if arguments.what == "replay":
        for case in read_cases(arguments.ran):
            print(json.dumps(replayed_again(case, arguments.graphs, arguments.traced), separators=(",", ":")))
        return
    for name in arguments.only or new_models():
        for case in picks_for(name, arguments.graphs, arguments.traced, arguments.caps):
            print(json.dumps(case), flush=True)


if __name__ == "__main__":
    main()
