"""Times whole processes side by side and checks the targets, which are ratios within this run.

    python -m benchmarks.speed [--python PLAIN_INSTALL] [--peers PYTHON] [--llama FILE] [--runs N] [--cpu-time]

--python is the interpreter of a plain `pip install .`; --peers is one that has onnx-tool, torch and torchvision.
--llama is a TorchScript export of a 30-layer Llama with 7,000 nodes; benchmarks/README.md says how to make it.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from tabulate import tabulate

ROOT = Path(__file__).parents[1]
RESNET = ROOT / "models" / "resnet50.onnx"
NUMPY = "import numpy"
TOO_LARGE = ("--batch=4096", "--gpu=t4")


class Work(NamedTuple):
    command: list[str | Path]
    most: float | None = None  # times the baseline
    baseline: str = NUMPY
    most_mib: int | None = 200
    status: int = 0  # 1 where the job doesn't fit


def work_for(arguments: argparse.Namespace, folder: Path) -> dict[str, Work]:
    memest = [arguments.python, "-m", "memest"]
    work = {
        NUMPY: Work([arguments.python, "-c", NUMPY], most_mib=None),
        "estimate, ResNet-50": Work([*memest, RESNET, "--batch=32"], 2.5),
        "fit, ResNet-50, 80 GB": Work([*memest, "fit", RESNET, "--gpu=h100"], 5),
        "batch of a million": Work([*memest, RESNET, "--batch=1000000"], 1.15, "estimate, ResNet-50"),
        "2,000 nodes": Work([*memest, folder / "small.onnx"]),
        "20,000 nodes": Work([*memest, folder / "large.onnx"], 12, "2,000 nodes"),
        "50,000 nodes": Work([*memest, folder / "huge.onnx"], 150, most_mib=500),
        "50,000 nodes that don't fit": Work([*memest, folder / "deep.onnx", *TOO_LARGE], 150, most_mib=500, status=1),
        "320 MiB embedded": Work([*memest, folder / "embedded.onnx"]),
        "10 GiB external": Work([*memest, folder / "external.onnx"]),
    }
    if arguments.llama:
        work["estimate, Llama"] = Work([*memest, arguments.llama.resolve(), "--input=4x512"], 15)
        fit = [*memest, "fit", arguments.llama.resolve(), "--gpu=t4"]
        work["fit, Llama, T4"] = Work(fit, 15)
        work["fit with advice, Llama, T4"] = Work([*fit, "--advise"], 50)
    if arguments.peers:
        onnx_tool = ["-m", "onnx_tool", "-i", folder / "resnet50.onnx", "-d", "input:f32:32x3x224x224"]
        work["onnx-tool, ResNet-50"] = Work([arguments.peers, *onnx_tool], most_mib=None)
        work["MemTracker, ResNet-50"] = Work([arguments.peers, ROOT / "benchmarks" / "memtracker.py"], most_mib=None)
    return work


def run(work: Work, folder: Path, cpu_time: bool) -> tuple[float, float]:
    """Seconds, and the peak resident memory in MiB."""
    start = time.perf_counter()
    process = subprocess.Popen(work.command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if os.waitstatus_to_exitcode(status) != work.status:
        raise SystemExit(f"This failed: {' '.join(map(str, work.command))}")
    return usage.ru_utime + usage.ru_stime if cpu_time else time.perf_counter() - start, usage.ru_maxrss / 1024


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--python", type=os.path.abspath, default=sys.executable)
    parser.add_argument("--peers", type=os.path.abspath)
    parser.add_argument("--llama", type=Path)
    parser.add_argument("--runs", type=int, default=9)
    parser.add_argument("--cpu-time", action="store_true", help="count processor time, for a machine that is busy")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        # In a process of its own, because a child's peak memory starts from its parent's.
        subprocess.run([sys.executable, "-m", "benchmarks.synthetic", folder := Path(name)], cwd=ROOT, check=True)
        work = work_for(arguments, folder)
        rounds = [
            {name: run(each, folder, arguments.cpu_time) for name, each in work.items()} for _ in range(arguments.runs)
        ]
    seconds = {name: min(timings[name][0] for timings in rounds) for name in work}  # noise only ever adds
    rows, missed = [], False
    for name, each in work.items():
        ratio, memory = seconds[name] / seconds[each.baseline], max(timings[name][1] for timings in rounds)
        misses = ratio > (each.most or ratio) or memory > (each.most_mib or memory)
        missed |= misses
        rows.append((name, seconds[name], ratio, each.baseline, each.most, round(memory), "MISSED" if misses else ""))
    print(tabulate(rows, ("work", "seconds", "times", "of", "target", "MiB", ""), floatfmt=".2f"))
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
