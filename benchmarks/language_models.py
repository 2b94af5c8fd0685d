"""Times estimates of large language models, and checks the targets, which are ratios within this run.

python -m benchmarks.language_models [--runs N]

Each figure is the CPU time of a whole process, the least of N runs.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from tabulate import tabulate

BASELINE = "import peft"
MOST_MIB = 2048
# Llama 3.1's hidden size, intermediate size, layers and heads.
SIZES = {"8b": (4096, 14336, 32, 32), "70b": (8192, 28672, 80, 64), "405b": (16384, 53248, 126, 128)}
WRITE_CONFIGS = f"""
import sys, transformers
for name, (hidden, intermediate, layers, heads) in {SIZES}.items():
    transformers.LlamaConfig(
        vocab_size=128256, hidden_size=hidden, intermediate_size=intermediate, num_hidden_layers=layers,
        num_attention_heads=heads, num_key_value_heads=8, max_position_embeddings=131072, dtype="bfloat16",
        architectures=["LlamaForCausalLM"],
    ).save_pretrained(name)
"""


class Work(NamedTuple):
    arguments: str
    most: float | None = None  # times the baseline


WORK = {
    "8B, LoRA and checkpointing": Work("8b --input 2x2048 --lora 16 --checkpoint auto", 3),
    "its fit": Work("fit 8b --input 2x2048 --lora 16 --checkpoint auto --gpu h100", 8),
    "8B, 16 new tokens": Work("8b --input 8x1024 --generate 16"),
    "8B, 8,000 new tokens": Work("8b --input 8x1024 --generate 8000"),
    "70B, FSDP on 128 GPUs": Work("70b --input 1x2048 --precision amp-bf16 --devices 128 --parallel fsdp"),
    "405B, 4 bits and LoRA": Work("405b --input 1x2048 --lora 16 --quantize nf4 --checkpoint auto"),
    # These don't fit, so each gets a recommendation.
    "advice for 8B with LoRA": Work("8b --input 2x2048 --lora 16 --checkpoint auto --gpu rtx4090", 3),
    "advice for 70B": Work("70b --input 1x2048 --gpu h100", 3),
    "advice for 70B on an RTX 4090": Work("70b --input 2x2048 --gpu rtx4090", 3),
    "advice for 405B": Work("405b --input 1x2048 --gpu h100", 3),
}


def measure(command: list[str], folder: Path, runs: int) -> tuple[float, int]:
    """CPU seconds, and the peak of host memory in MiB."""
    found = []
    for _ in range(runs):
        process = subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        if os.waitstatus_to_exitcode(status) not in (0, 1):
            raise SystemExit(f"This failed: {' '.join(command)}")
        found.append((usage.ru_utime + usage.ru_stime, usage.ru_maxrss >> 10))
    return min(found)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    runs = parser.parse_args().runs
    with tempfile.TemporaryDirectory() as name:
        measure([sys.executable, "-c", WRITE_CONFIGS], folder := Path(name), 1)
        baseline, mib = measure([sys.executable, "-c", BASELINE], folder, runs)
        rows, missed = [(BASELINE, baseline, 1.0, None, mib)], []
        for title, work in WORK.items():
            seconds, mib = measure([sys.executable, "-m", "memest", *work.arguments.split()], folder, runs)
            print(f"{title}: {seconds:.1f} s, {seconds / baseline:.1f} times, {mib} MiB", file=sys.stderr)
            rows.append((title, seconds, seconds / baseline, work.most, mib))
            if mib >= MOST_MIB or (work.most and seconds > work.most * baseline):
                missed.append(title)
    print(tabulate(rows, ("", "CPU seconds", "ratio", "target", "host MiB"), floatfmt=".1f"))
    sys.exit(f"Missed: {'; '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main()
