"""Trace the recorded cases with no GPU, and show where each parts from the GPU's recording.

python -m calibration.compare_traces operator|model [--only NAME ...] [--variant TEXT] [--least BYTES] [--show N]
"""

from __future__ import annotations

import argparse
import json
import lzma
import statistics
import warnings
from pathlib import Path

from calibration.cases import run_model, run_operator
from calibration.differences import Request, described, differences, most_requested, normalised, requests_of
from calibration.records import RECORDED
from memest.from_torch.session import tracing
from memest.hardware.select import select_gpu
from memest.options import Options
from memest.timeline.events import Event, Timeline
from memest.timeline.replay import replay
from memest.timeline.torch_allocator import torch_allocator

OPTIONS = Options(torch_version=(2, 11))


def read_traces(probe: str, folder: Path = RECORDED) -> list[dict]:
    with lzma.open(folder / f"{probe}.jsonl.xz", "rt") as lines:
        return [record for record in map(json.loads, lines) if "error" not in record]


def trace(record: dict) -> tuple[list[Event], list | None]:
    """The events of the record's case, and the strides that it reports."""
    run = run_model if record["probe"] == "model" else run_operator
    with warnings.catch_warnings(action="ignore"), tracing(select_gpu("h100"), OPTIONS) as recorder:
        strides = run(record["name"], record["variant"])
        return list(recorder.events), strides


def report(label: str, events: list[Event], recorded: list[Request], least: int, show: int) -> None:
    """Prints the largest differences of each kind, other than the sizes of convolution workspaces."""
    found = differences(normalised(requests_of(events), least), normalised(recorded, least))
    by_cause = {}
    for each in sorted((each for each in found if not each.is_workspace), key=lambda each: each.size):
        by_cause[each.after and each.after.cause, *(request.cause for request in each.traced[:3])] = each
    for each in sorted(by_cause.values(), key=lambda each: -each.size)[:show]:
        print(f"{label}: after {described([each.after] if each.after else [])}")
        print(f"    traced: {described(each.traced)}\n    GPU:    {described(each.recorded)}")


def print_spread(errors: dict[str, list[float]]) -> None:
    for name, values in errors.items():
        if len(sizes := sorted(map(abs, values))) > 1:
            spread = statistics.median(sizes), statistics.quantiles(sizes, n=10, method="inclusive")[-1], sizes[-1]
            print(
                f"{name}, {len(sizes)} cases: median {{:.2%}}, 90th percentile {{:.2%}}, worst {{:.2%}}".format(*spread)
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("probe", choices=("operator", "model"))
    parser.add_argument("--folder", type=Path, default=RECORDED)
    parser.add_argument("--only", nargs="*", help="the names of the cases")
    parser.add_argument("--variant", default="")
    parser.add_argument("--least", type=int, default=0, help="ignore requests of up to this many bytes")
    parser.add_argument("--show", type=int, default=2, help="differences for each case")
    arguments = parser.parse_args()
    errors: dict[str, list[float]] = {"requested": [], "allocated": [], "reserved": []}
    for record in read_traces(arguments.probe, arguments.folder):
        label = f"{record['name']} ({record['variant']})"
        if record["name"] not in (arguments.only or [record["name"]]) or arguments.variant not in record["variant"]:
            continue
        try:
            events, strides = trace(record)
        except Exception as error:
            print(f"{label} fails: {error!r:.300}")
            continue
        recorded = [Request(size) for size in record["events"]]
        if strides != record["strides"]:
            print(f"{label}: strides {strides}, on the GPU {record['strides']}")
        report(label, events, recorded, arguments.least, arguments.show)
        errors["requested"].append(most_requested(requests_of(events)) / most_requested(recorded) - 1)
        if "allocated" in record:
            usage = replay(Timeline([], [events]), torch_allocator(OPTIONS, None))
            for name in ("allocated", "reserved"):
                errors[name].append(getattr(usage, name) / record[name] - 1)
            print(
                f"{label}: allocated {errors['allocated'][-1]:+.2%}, reserved {errors['reserved'][-1]:+.2%}", flush=True
            )
    print_spread(errors)


if __name__ == "__main__":
    main()
