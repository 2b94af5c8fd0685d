"""Estimates the held-out jobs, and runs each on a GPU: with memory to spare, within each need, and at each pick.

    export OMP_NUM_THREADS=1 PYTORCH_NVML_BASED_CUDA_CHECK=1
    python -m benchmarks.held_out.record FOLDER [--only PATTERN ...] [--workers N] [--estimate-only]

It adds to estimates.jsonl and runs.jsonl in FOLDER, skips what those already have, and leaves the exports there.
With --estimate-only it needs no GPU.
"""

from __future__ import annotations

import argparse
import contextlib
import gc
import json
import multiprocessing
import os
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from fnmatch import fnmatchcase
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

import memest
from benchmarks.accuracy.forks import run_in_forks
from benchmarks.accuracy.record import peaks
from benchmarks.held_out.jobs import JOBS, Architecture, ByName, Given, Script
from benchmarks.held_out.score import Line, lines_of
from calibration.limits import try_batches
from memest.from_torch.gpu.device.streams import STREAM_POOL
from memest.from_torch.libraries.distributed.nccl import nccl_bytes
from memest.hardware.select import choose_gpu

SLOW_IMPORTS = "onnxscript.optimizer", "torch.onnx._internal.exporter._core"  # none may start CUDA before the forks
AnyJob = Script | ByName | Architecture
CARD = {"gpu": "h100", "torch_version": "2.11"}


def apart(function: Callable[..., Any], *arguments: Any) -> Any:
    """In a fork, so that neither CUDA nor the pretend GPU ever starts in this process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


def append(path: Path, line: Line) -> None:
    with path.open("a") as lines:
        lines.write(json.dumps(line, separators=(",", ":")) + "\n")


def answer(given: Given, memory: int) -> Line:
    """The fake process group has no NCCL, so its memory is left out. DDP makes a stream only for NCCL."""
    model, inputs, settings = given
    found = memest.estimate(model, inputs, **CARD, **settings)
    nccl = nccl_bytes(choose_gpu("h100").gpu, 1) if "devices" in settings else 0
    nccl += STREAM_POOL if settings.get("parallel") == "ddp" else 0
    line = {"allocated": found.peak.allocated, "process": found.peak.process - nccl}
    line |= {"need": found.verdict.needed - found.verdict.context, "doubts": [x[:200] for x in found.doubts]}
    without_batch = {name: value for name, value in settings.items() if name != "batch"}
    try:
        picked = memest.fit(model, inputs, memory=memory, context=0, preallocate=False, **CARD, **without_batch)
    except memest.MemestError as error:
        return line | {"pick": None, "no_pick": str(error)[-300:]}
    return line | {"pick": None if picked.incomplete else picked.batch}


def estimate(job: AnyJob, folder: Path) -> None:
    if isinstance(job, Architecture):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # the exporter would start CUDA
    answers = {}
    for way, given in job.ways_in(folder).items():
        try:
            answers[way] = answer(given, job.memory)
        except memest.MemestError as error:
            answers[way] = {"error": str(error)[-300:]}
    append(folder / "estimates.jsonl", {"job": job.name, "memory": job.memory, "answers": answers})


def run(job: AnyJob, batch: int, cap: int | None) -> Line | None:
    """None if it runs out of memory. cuDNN reports that as a lack of engines."""
    if cap:
        torch.cuda.set_per_process_memory_fraction(cap / torch.cuda.mem_get_info()[1])
    try:
        with contextlib.redirect_stdout(None):
            job.run(batch)
    except RuntimeError as error:
        if not cap or not (isinstance(error, torch.OutOfMemoryError) or "unable to find an engine" in str(error)):
            raise
        print(f"{job.name} at batch {batch} in {cap} bytes: {str(error)[:60]}", file=sys.stderr)
        return None
    found = peaks()
    found["process"] += found["reserved"] - torch.cuda.memory_reserved()
    return found | {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__}


def measure(job: AnyJob, answers: list[Line], folder: Path) -> None:
    """Each run has a fresh process, because cuDNN keeps the plans that a lack of memory made it choose."""
    line = apart(run, job, job.batch, None) | {"caps": {"ran": [], "failed": []}}
    for need in sorted({each["need"] for each in answers if "need" in each}):
        line["caps"]["ran" if apart(run, job, job.batch, need) else "failed"].append(need)
    picks = [each["pick"] for each in answers if each.get("pick")]
    line["batches"] = try_batches(picks, lambda batch: apart(run, job, batch, job.memory))
    append(folder / "runs.jsonl", {"job": job.name, **line})


def record(jobs: list[AnyJob], arguments: argparse.Namespace, deadline: float) -> None:
    folder = arguments.folder
    for job in jobs:
        if job.name not in lines_of(folder / "estimates.jsonl") and time.monotonic() < deadline:
            apart(estimate, job, folder)
        if not (arguments.estimate_only or job.name in lines_of(folder / "runs.jsonl") or time.monotonic() > deadline):
            apart(measure, job, [*lines_of(folder / "estimates.jsonl")[job.name]["answers"].values()], folder)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", metavar="PATTERN", default=["*"])
    parser.add_argument("--workers", type=int, default=1, help="together they must leave room on the card")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="start nothing after this time")
    parser.add_argument("--estimate-only", action="store_true")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    deadline, groups = time.monotonic() + arguments.seconds, defaultdict(list)
    for job in (job for job in JOBS if any(fnmatchcase(job.name, pattern) for pattern in arguments.only)):
        groups[job.model if isinstance(job, Architecture) else job.name].append(job)  # both modes share the exports
    for library in SLOW_IMPORTS:
        import_module(library)
    gc.freeze()  # collections then skip the imported modules
    work = {name: partial(record, jobs, arguments, deadline) for name, jobs in groups.items()}
    return bool(run_in_forks(work, arguments.workers, seconds_each=1200))


if __name__ == "__main__":
    sys.exit(main())
