"""Estimates the jobs of cases.txt, and then runs each on a GPU: with memory to spare, and capped at its need.

    python -m benchmarks.pipelines.record estimate FOLDER     needs no GPU; writes the configs and estimates.jsonl there
    python -m benchmarks.pipelines.record run FOLDER          prints the lines of peaks.jsonl
    python -m benchmarks.pipelines.record score               compares today's estimates with peaks.jsonl

A capped run has a long prompt and eight steps, and loads with from_pretrained where the folder has weights.
"""

from __future__ import annotations

import json
import statistics
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

HERE = Path(__file__).parent
WITH_WEIGHTS = {"flux-shallow": "bf16", "pixart-shallow": "fp16"}
AT_ONCE, SHARE_OF_GPU = 14, 0.85


def estimated(parent: Path, case: str) -> dict[str, Any]:
    import memest
    from benchmarks.pipelines.folders import write_named

    name, *words = case.replace("--vae-tiling", "--vae-tiling yes").split()
    given = {flag[2:].replace("-", "_"): value == "yes" or value for flag, value in zip(words[::2], words[1::2])}
    folder = parent / name if (parent / name).exists() else write_named(parent, name)
    found = memest.estimate(folder, given.pop("input"), gpu="h200", torch_version="2.11", **given)
    cap = found.verdict.needed - found.verdict.context
    return {"allocated": found.peak.allocated, "process": found.peak.process, "cap": cap}


def job(parent: Path, case: str, *more: str) -> dict[str, Any]:
    name, *words = case.split()
    done = subprocess.run(
        [sys.executable, HERE / "job.py", parent / name, *words, *more], capture_output=True, text=True
    )
    if done.returncode:
        return {"failed": done.stderr.strip()[-700:]}
    return json.loads(done.stdout.splitlines()[-1]) if "--save" not in more else {}


def run(parent: Path) -> None:
    """Jobs share the GPU for as long as their estimates leave room."""
    total = subprocess.check_output(["nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits"])
    free, room = int(total) * 2**20 * SHARE_OF_GPU, threading.Condition()

    def measure(case: str, estimate: dict[str, int], is_capped: bool) -> None:
        nonlocal free
        name, size = case.split()[0], (estimate["cap"] if is_capped else estimate["process"]) + 2**30
        loads = name in saving and (is_capped or "--quantize" in case)
        if loads and (failure := saving[name].result()):
            print(json.dumps({"case": case, **failure}), flush=True)
        with room:
            room.wait_for(lambda: free >= size)
            free -= size
        found = job(parent, case, *[f"--cap={estimate['cap']}"] * is_capped, *["--from-pretrained"] * loads)
        with room:
            free += size
            room.notify_all()
            print(json.dumps({"case": case, "is_capped": is_capped, **found, "first_estimate": estimate}), flush=True)

    estimates = [json.loads(line) for line in (parent / "estimates.jsonl").read_text().splitlines()]
    with ThreadPoolExecutor(AT_ONCE) as pool:
        used = {name: dtype for name, dtype in WITH_WEIGHTS.items() if any(name in x["case"] for x in estimates)}
        saving = {name: pool.submit(job, parent, name, f"--precision={x}", "--save") for name, x in used.items()}
        runs = [(each["case"], each["estimate"], is_capped) for is_capped in (False, True) for each in estimates]
        list(pool.map(lambda each: measure(*each), sorted(runs, key=lambda each: each[2] or "--quantize" in each[0])))


def score() -> None:
    lines = [json.loads(line) for line in (HERE / "peaks.jsonl").read_text().splitlines()]
    errors: dict[str, list[float]] = {"allocated": [], "process": []}
    with tempfile.TemporaryDirectory() as folder:
        for line in (each for each in lines if not each["is_capped"]):
            estimate = estimated(Path(folder), line["case"])
            for name, found in errors.items():
                found.append(100 * (estimate[name] / line[name] - 1))
            print(f"{errors['allocated'][-1]:+6.2f}% {errors['process'][-1]:+6.2f}%  {line['case']}", flush=True)
    for name, found in errors.items():
        deciles = statistics.quantiles(map(abs, found), n=10, method="inclusive")
        print(f"{name}: median {deciles[4]:.2f}%, 90th percentile {deciles[8]:.2f}%")
    capped = ["failed" not in each for each in lines if each["is_capped"]]
    print(f"{sum(capped)} of {len(capped)} ran within the need of their first estimate")


def estimate(parent: Path) -> None:
    cases = (HERE / "cases.txt").read_text().splitlines()
    lines = [json.dumps({"case": case, "estimate": estimated(parent, case)}) + "\n" for case in cases]
    (parent / "estimates.jsonl").write_text("".join(lines))


if __name__ == "__main__":
    {"estimate": estimate, "run": run, "score": score}[sys.argv[1]](*map(Path, sys.argv[2:]))
