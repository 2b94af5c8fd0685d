"""Runs whole scripts on a CUDA GPU, each in a fresh process, and prints their peaks as JSON lines.

    cd tests/from_torch/command/recorded && python ../../../../benchmarks/record_scripts.py *.py > peaks.jsonl

With --events FOLDER it also writes each script's allocations and frees, to compare with a timeline.
"""

import argparse
import contextlib
import gzip
import json
import os
import runpy
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path


def record(script: Path, events: Path | None) -> dict[str, object]:
    import torch

    from memest.hardware.nvml import read_gpus

    if events:
        torch.cuda.memory._record_memory_history(context="alloc", stacks="python", max_entries=10**7)
    sys.argv = [script.name]
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), contextlib.redirect_stdout(sys.stderr):
        runpy.run_path(str(script), run_name="__main__")
    gpus, reserved = read_gpus().gpus, torch.cuda.max_memory_reserved()
    held = next((user.used for gpu in gpus for user in gpu.users if user.pid == os.getpid()), None)
    if events:
        with gzip.open(events / f"{script.stem}.csv.gz", "wt") as file:
            for event in torch.cuda.memory._snapshot()["device_traces"][0][:100_000]:
                if event["action"] in ("alloc", "free_completed"):
                    line = next((each["line"] for each in event["frames"] if each["filename"] == str(script)), 0)
                    print("+" if event["action"] == "alloc" else "-", event["size"], line, sep=",", file=file)
    return {
        "script": script.name,
        "allocated": torch.cuda.max_memory_allocated(),
        "reserved": reserved,
        "process": held and held - torch.cuda.memory_reserved() + reserved,
        "gpu": gpus[0].name,
        "torch": torch.__version__,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scripts", nargs="+", type=lambda text: Path(text).resolve())
    parser.add_argument("--events", type=lambda text: Path(text).resolve())
    arguments = parser.parse_args()
    if len(arguments.scripts) == 1:
        print(json.dumps(record(arguments.scripts[0], arguments.events)), flush=True)
        return
    more = ["--events", str(arguments.events)] if arguments.events else []
    with ThreadPoolExecutor(len(arguments.scripts)) as pool:
        list(pool.map(lambda script: subprocess.run([sys.executable, __file__, script, *more]), arguments.scripts))


if __name__ == "__main__":
    main()
