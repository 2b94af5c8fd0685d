"""Compares memest with the recording in h200.jsonl. It needs no GPU.

python benchmarks/checkpoints_and_images/score.py [--caps OUT.json] [NUMBER ...]

--caps writes what memest says that PyTorch needs for each job, for record.py to run it in.
"""

import argparse
import json
import math
import statistics
import tempfile
from pathlib import Path
from unittest import mock

import peft
from cases import JOBS, config_of

import memest

HERE = Path(__file__).resolve().parent
QUANTITIES = ("allocated", "reserved", "process")


def estimated(number):
    job, card = JOBS[number], {"gpu": "h200", "torch_version": "2.11"}
    has_kernels = mock.patch(
        "transformers.quantizers.quantizer_mxfp4.is_kernels_available", return_value=job.get("kernels", False)
    )
    with tempfile.TemporaryDirectory() as folder, has_kernels:
        config_of(job).save_pretrained(folder)
        if rank := job.get("adapter"):
            peft.LoraConfig(r=rank, target_modules="all-linear").save_pretrained(f"{folder}/adapter")
            return memest.estimate(memest.Script(HERE / "job.py", [str(number), folder]), **card)
        settings = {name: job[name] for name in ("mode", "generate", "lora", "checkpoint") if name in job}
        return memest.estimate(folder, job["inputs"], **card, **settings)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("numbers", type=int, nargs="*")
    parser.add_argument("--caps", type=Path)
    options = parser.parse_args()
    rows = [json.loads(line) for line in (HERE / "h200.jsonl").read_text().splitlines()]
    errors, caps = {quantity: [] for quantity in QUANTITIES}, {}
    for number in options.numbers or range(len(JOBS)):
        result, job = estimated(number), JOBS[number]
        caps[number] = result.verdict.needed - result.verdict.context
        print(number, job, *(getattr(result.peak, quantity) for quantity in QUANTITIES), *result.doubts, flush=True)
        for row in (row for row in rows if row["job"] == job):
            if row["cap"] or "error" in row:
                print(f"    cap {row['cap']} (now {caps[number]}): {row.get('error', 'it ran')}")
                continue
            for quantity in QUANTITIES:
                errors[quantity].append(100 * (getattr(result.peak, quantity) / row[quantity] - 1))
            print("   ", *(f"{found[-1]:+7.2f}%" for found in errors.values()))
    if options.caps:
        options.caps.write_text(json.dumps(caps))
    for quantity, found in errors.items():
        if sizes := sorted(map(abs, found)):
            median, p90 = statistics.median(sizes), sizes[math.ceil(0.9 * len(sizes)) - 1]
            print(f"{quantity}: {len(sizes)} jobs, median {median:.2f}%, p90 {p90:.2f}%, worst {sizes[-1]:.2f}%")


if __name__ == "__main__":
    main()
