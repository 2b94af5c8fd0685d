"""Compares memest with the recording in h100.jsonl. It needs no GPU.

python -m benchmarks.language_accuracy.score [TEXT ...]

Given TEXT, it scores only the commands that contain one. NCCL is absent from the recording, so it is left out here.
"""

import json
import math
import os
import statistics
import sys
import tempfile
from pathlib import Path

import memest
from benchmarks.language_accuracy.cases import PRETRAINED, config_of
from benchmarks.language_accuracy.record import parse
from memest.from_torch.gpu.device.streams import STREAM_POOL
from memest.from_torch.libraries.distributed.nccl import nccl_bytes
from memest.hardware.select import choose_gpu

HERE = Path(__file__).resolve().parent
QUANTITIES = ("allocated", "reserved", "process")


def estimated(command, folder):
    case, arguments = parse(command)
    settings = {name: value for name, value in vars(case).items() if value and name not in ("model", "input")}
    is_script = case.model.endswith(".py")
    config_of(PRETRAINED if is_script else case.model, dtype="bfloat16").save_pretrained(folder)
    model = memest.Script(HERE / case.model, arguments) if is_script else folder
    peak = memest.estimate(model, case.input, gpu="h100", torch_version="2.11", **settings).peak
    nccl = nccl_bytes(choose_gpu("h100").gpu, 1) if case.devices else 0
    nccl += STREAM_POOL if case.devices and "fsdp" not in command else 0  # DDP makes a stream only for NCCL
    return {"allocated": peak.allocated, "reserved": peak.reserved, "process": peak.process - nccl}


def main():
    errors = {quantity: [] for quantity in QUANTITIES}
    with tempfile.TemporaryDirectory() as folder:
        os.environ["MODEL"] = folder
        for row in map(json.loads, (HERE / "h100.jsonl").read_text().splitlines()):
            if not any(text in row["command"] for text in sys.argv[1:] or [""]):
                continue
            try:
                answer, failure = estimated(row["command"], folder), ""
            except memest.MemestError as error:
                answer, failure = dict.fromkeys(QUANTITIES, math.inf), str(error)[-300:]
            for quantity in QUANTITIES:
                errors[quantity].append(100 * (answer[quantity] / row[quantity] - 1))
            print(*(f"{found[-1]:+7.2f}%" for found in errors.values()), row["command"], failure, flush=True)
    for quantity, found in errors.items():
        sizes = sorted(map(abs, found))
        median, p90 = statistics.median(sizes), sizes[math.ceil(0.9 * len(sizes)) - 1]
        print(f"{quantity}: {len(sizes)} cases, median {median:.2f}%, p90 {p90:.2f}%, worst {sizes[-1]:.2f}%")


if __name__ == "__main__":
    main()
