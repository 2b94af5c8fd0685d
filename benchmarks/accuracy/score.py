"""Scores memest on recorded peaks and limits, by family and by export.

python -m benchmarks.accuracy.export GRAPHS
python -m benchmarks.accuracy.score GRAPHS
"""

from __future__ import annotations

import argparse
import json
import math
import statistics
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tabulate import tabulate

import memest
from benchmarks.accuracy.zoo import HOLD_OUT, ZOO

HERE = Path(__file__).parent
Case = dict[str, Any]


def with_graphs(recordings: str, graphs: Path) -> Iterator[tuple[Case, Path, dict[str, Any]]]:
    """Each case with each export of its model, and the keywords that describe it."""
    for case in map(json.loads, (HERE / recordings).read_text().splitlines()):
        settings = {name: case[name] for name in ("mode", "precision", "optimizer", "loss")}
        inputs = {name: (case.get("batch", 1), *shape) for name, shape in case["inputs"].items()}
        for graph in sorted(graphs.glob(f"{case['model']}.*.onnx")):
            if case["mode"] == "train" or ".train." not in graph.name:
                yield case, graph, {"inputs": inputs, "gpu": "h100", "torch_version": "2.11", **settings}


def spread(errors: list[float]) -> str:
    return f"{statistics.median(errors):.2f} / {sorted(errors)[math.ceil(0.9 * len(errors)) - 1]:.1f}"


def score_peaks(graphs: Path) -> None:
    errors: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for case, graph, keywords in with_graphs("zoo_peaks.jsonl", graphs):
        peak, name, mode = memest.estimate(graph, **keywords).peak, case["model"], case["mode"]
        export = graph.suffixes[0][1:] if mode == "train" else "infer"
        for row in (ZOO[name].family, "held out" if name in HOLD_OUT else "developed on"):
            errors[row][export].append(100 * abs(peak.allocated / case["allocated"] - 1))
            errors[row][f"{mode} process"].append(100 * abs(peak.process / case["process"] - 1))
    columns = ("train", "script", "dynamo", "static", "infer", "train process", "infer process")
    print("Median / 90th percentile of the error in %; `allocated` unless it says `process`.")
    rows = sorted(errors, key=lambda row: (row in ("developed on", "held out"), row))
    print(tabulate([(row, *(spread(errors[row][c]) for c in columns)) for row in rows], columns, "github"))


def score_picks(graphs: Path) -> None:
    shares, too_large = [], 0
    for case, graph, keywords in with_graphs("zoo_limits.jsonl", graphs):
        batch = memest.fit(graph, memory=case["cap"], context=0, **keywords).batch
        shares.append(batch / case["largest_batch"])
        too_large += batch >= case["fails_at"]
    print(f"fit: {too_large} of {len(shares)} too large; median {statistics.median(shares):.0%} of the largest batch")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("graphs", type=Path)
    score_peaks(folder := parser.parse_args().graphs)
    score_picks(folder)
