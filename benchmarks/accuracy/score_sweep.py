"""Scores memest on the sweep's recorded peaks: from ONNX files, or by tracing the modules.

python -m benchmarks.accuracy.score_sweep GRAPHS [--onnxruntime] [--held-out] [--workers N]
python -m benchmarks.accuracy.score_sweep --traced [--held-out] [--workers N]
"""

from __future__ import annotations

import argparse
import json
import math
import multiprocessing
import statistics
from collections import defaultdict
from collections.abc import Iterator
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from tabulate import tabulate

import memest
from benchmarks.accuracy.split import CORRECTED_ON, is_held_out

Case = dict[str, Any]
RECORDINGS = Path(__file__).with_name("sweep_peaks.jsonl")
OF_ONNXRUNTIME = Path(__file__).with_name("onnxruntime_peaks.jsonl")
EXPORTS = {"train": "training export", "dynamo": "default export, with source", "script": "TorchScript export"}
ARENAS = {"kNextPowerOfTwo": "next-power-of-two", "kSameAsRequested": "same-as-requested"}


class Error(NamedTuple):
    """Signed, in percent. Infinite where memest gave no estimate."""

    row: str
    case: str
    allocated: float
    process: float


def recorded_cases(held_out: bool, recordings: Path = RECORDINGS) -> dict[str, list[Case]]:
    cases = defaultdict(list)
    for case in map(json.loads, recordings.read_text().splitlines()):
        case["model"] = case.get("model") or case["graph"].partition(".")[0]
        if is_held_out(case["model"]) == held_out and case["model"] not in CORRECTED_ON:
            cases[case["model"]].append(case)
    return cases


def settings_of(case: Case) -> dict[str, Any]:
    if "arena" in case:
        return {"gpu": "h100", "runtime": "onnxruntime", "arena": ARENAS[case["arena"]]}
    names = ("mode", "precision", "optimizer", "loss") if case["mode"] == "train" else ("mode", "precision")
    return {"gpu": "h100", "torch_version": "2.11", **{name: case[name] for name in names}}


def shapes_of(case: Case) -> dict[str, tuple[int, ...]]:
    return {name: (case["batch"], *shape) for name, shape in case["inputs"].items()}


def error_of(model: Any, inputs: Any, case: Case, source: str, row: str) -> Error:
    row, label = f"{case.get('mode', 'onnxruntime')}, {row}", f"{case['model']}.{source} {case.get('precision', '')}"
    try:
        peak = memest.estimate(model, inputs, **settings_of(case)).peak
    except memest.MemestError as error:
        return Error(row, f"{label}: {str(error)[:100]}", math.inf, math.inf)
    return Error(row, label, 100 * (peak.allocated / case["allocated"] - 1), 100 * (peak.process / case["process"] - 1))


def onnx_errors(graphs: Path, cases: list[Case]) -> list[Error]:
    return [
        error_of(path, shapes_of(case), case, flavour, row)
        for flavour, row in EXPORTS.items()
        for case in cases
        if (path := graphs / f"{case['model']}.{flavour}.onnx").exists()
        and (flavour, case["mode"]) != ("train", "infer")
    ]


def onnxruntime_errors(graphs: Path, cases: list[Case]) -> list[Error]:
    return [
        error_of(graphs / case["graph"], case["shapes"], case, case["graph"].split(".")[1], ARENAS[case["arena"]])
        for case in cases
        if (graphs / case["graph"]).exists()
    ]


def traced_errors(cases: list[Case]) -> list[Error]:
    from benchmarks.accuracy.architectures import ZOO
    from benchmarks.accuracy.export import example_inputs

    entry = ZOO[cases[0]["model"]]
    model = entry.build()
    return [error_of(model, example_inputs(entry, case["batch"]), case, "module", "traced") for case in cases]


def spread(errors: list[float]) -> str:
    sizes = sorted(map(abs, errors))
    return f"{statistics.median(sizes):.2f} / {sizes[math.ceil(0.9 * len(sizes)) - 1]:.1f} / {sizes[-1]:.0f}"


def report(errors: list[Error], worst: int) -> Iterator[str]:
    rows = {row: [error for error in errors if error.row == row] for row in sorted({error.row for error in errors})}
    table = [
        (row, len(found), spread([e.allocated for e in found]), spread([e.process for e in found]))
        for row, found in rows.items()
    ]
    yield "Median / 90th percentile / largest error, in %"
    yield tabulate(table, ("", "Cases", "allocated", "process"), "github")
    for row, found in rows.items():
        yield f"\nThe largest errors of `allocated` for {row}:"
        yield from (f"{e.allocated:+7.1f}%  {e.case}" for e in sorted(found, key=lambda e: -abs(e.allocated))[:worst])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("graphs", nargs="?", type=Path, help="the folder that benchmarks.accuracy.export wrote")
    source.add_argument("--traced", action="store_true")
    parser.add_argument("--onnxruntime", action="store_true", help="score that runtime, not PyTorch")
    parser.add_argument("--held-out", action="store_true", help="score the fifth that no rule is developed on")
    parser.add_argument("--only", nargs="+", metavar="MODEL", default=["*"], help="names, or patterns with *")
    parser.add_argument("--worst", type=int, default=10)
    parser.add_argument("--workers", type=int, default=1)
    arguments = parser.parse_args()
    cases = recorded_cases(arguments.held_out, OF_ONNXRUNTIME if arguments.onnxruntime else RECORDINGS)
    from_files = partial(onnxruntime_errors if arguments.onnxruntime else onnx_errors, arguments.graphs)
    score = traced_errors if arguments.traced else from_files
    chosen = [name for name in cases if any(fnmatchcase(name, pattern) for pattern in arguments.only)]
    with multiprocessing.get_context("fork").Pool(arguments.workers) as pool:
        errors = pool.map(score, [cases[name] for name in chosen], chunksize=1)
    print(*report([error for own in errors for error in own], arguments.worst), sep="\n")


if __name__ == "__main__":
    main()
