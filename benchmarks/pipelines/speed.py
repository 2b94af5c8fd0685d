"""Times estimates of diffusion pipelines, and checks the target, which is a ratio within this run.

python -m benchmarks.pipelines.speed [--runs N]

Each figure is the CPU time of a whole process, the least of N runs.
"""

from __future__ import annotations

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks.language_models import BASELINE, measure

# memest's arguments, and the most that they may take, in times the baseline.
WORK = {
    "sdxl --gpu rtx4090": 2,
    "flux --gpu rtx3060": None,
    "wan --gpu rtx4090 --precision bf16 --offload models --vae-tiling": None,
    "sdxl --gpu rtx4090 --lora 16 --checkpoint auto": None,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    runs, missed = parser.parse_args().runs, []
    with tempfile.TemporaryDirectory() as name:
        names = {arguments.split()[0] for arguments in WORK}
        measure([sys.executable, "-m", "benchmarks.pipelines.folders", name, *names], Path(__file__).parents[2], 1)
        baseline, _ = measure([sys.executable, "-c", BASELINE], Path(name), runs)
        print(f"{baseline:5.1f} s  {BASELINE}")
        for arguments, most in WORK.items():
            seconds, mib = measure([sys.executable, "-m", "memest", *arguments.split()], Path(name), runs)
            print(f"{seconds:5.1f} s  {seconds / baseline:.1f} times  {mib:5} MiB  memest {arguments}", flush=True)
            missed += [arguments] * bool(most and seconds > most * baseline)
    sys.exit(f"Missed: {'; '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main()
