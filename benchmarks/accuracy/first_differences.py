"""Finds where each ONNX timeline first parts from the GPU's allocation trace, and counts the kinds of difference.

python -m benchmarks.accuracy.first_differences GRAPHS TRACES [--flavour dynamo] [--mode train] [--precision fp32]
"""

from __future__ import annotations

import argparse
import csv
from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby, zip_longest
from pathlib import Path
from typing import NamedTuple

from benchmarks.accuracy.score_sweep import Case, recorded_cases, settings_of, shapes_of
from memest.errors import MemestError
from memest.front_ends import open_model
from memest.planning.job import Job
from memest.timeline.events import Buffer

SMALLEST_SHARE = 0.005  # of the peak; smaller tensors are passed over
SIZE_TOLERANCE = 0.02  # workspaces are modelled to about this


class Request(NamedTuple):
    size: int  # negative for a free
    cause: str


END = Request(0, "the end of the step")


def recorded_step(trace: Path) -> Iterator[Request]:
    with trace.open() as lines:
        for row in csv.DictReader(lines):
            if row["cause"].startswith("step2"):
                size, operators = int(row["requested"]), [name for name in row["cause"].split(">") if name.islower()]
                yield Request(size, "".join(operators[1:2])) if row["event"] == "alloc" else Request(-size, "a free")


def estimated_step(graph: Path, case: Case) -> Iterator[Request]:
    simulation = Job.of(*open_model(graph, shapes_of(case), settings_of(case))).simulation  # type: ignore[arg-type]
    live: set[Buffer] = set()
    for step, events in enumerate(simulation.timeline.parts[:3]):
        for allocates, buffer, layer, phase in events:
            if allocates != (buffer in live):
                live ^= {buffer}
                cause = simulation.layers[layer].type if layer >= 0 else phase
                if step == 2:
                    yield Request(buffer.size, cause) if allocates else Request(-buffer.size, "a free")


def first_difference(graph: Path, trace: Path, case: Case) -> str:
    def large(requests: Iterator[Request]) -> Iterator[Request]:
        """The order within a run of frees changes nothing, so each run is sorted."""
        kept = (request for request in requests if abs(request.size) > SMALLEST_SHARE * case["allocated"])
        for _, run in groupby(kept, lambda request: request.size < 0):
            yield from sorted(run, key=lambda request: min(request.size, 0))

    try:
        for real, ours in zip_longest(large(recorded_step(trace)), large(estimated_step(graph, case)), fillvalue=END):
            if abs(real.size - ours.size) > SIZE_TOLERANCE * abs(real.size):
                return f"the GPU has {real.cause}, memest has {ours.cause}"
    except MemestError:
        return "no estimate"
    return "no difference"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("graphs", type=Path, help="the folder that benchmarks.accuracy.export wrote")
    parser.add_argument("traces", type=Path, help="the folder that benchmarks.accuracy.record_sweep wrote")
    parser.add_argument("--flavour", default="dynamo")
    parser.add_argument("--mode", default="train")
    parser.add_argument("--precision", default="fp32")
    arguments = parser.parse_args()
    kinds = defaultdict(list)
    for name, cases in recorded_cases(held_out=False).items():
        graph = arguments.graphs / f"{name}.{arguments.flavour}.onnx"
        trace = arguments.traces / f"{name}.{arguments.mode}.{arguments.precision}.csv"
        for case in cases if graph.exists() else ():
            if (case["mode"], case["precision"]) == (arguments.mode, arguments.precision):
                kinds[first_difference(graph, trace, case)].append(name)
    for kind, names in sorted(kinds.items(), key=lambda item: -len(item[1])):
        print(f"{len(names):4}  {kind}: {' '.join(names[:6])}")


if __name__ == "__main__":
    main()
