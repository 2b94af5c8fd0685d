"""Runs native PyTorch models on a CUDA GPU with the allocator capped, to find where they run out of memory.

    python -m calibration.limits CASES.jsonl OUT.jsonl [--workers N] [--seconds S]

A case is a line as in data/h100/limits.jsonl, and its figures are replaced. The cases of one model share a process.

- Without a "cap", the cap comes down in small steps, from "highest_cap" or 4.6 GiB, until the three steps fail.
  "fails_in" is that cap, and "runs_in" the one before it.
- With a "cap" and "picks", each picked batch is run within that cap, and then larger ones until one fails. "ran" and
  "failed" list the batches.
"""

from __future__ import annotations

import argparse
import copy
import gc
import json
import time
from collections.abc import Callable, Iterable
from functools import partial
from itertools import groupby
from pathlib import Path

import torch
import torch._dynamo  # optimizers import it, which is slow, so that happens once, before the forks
from torch import nn

from benchmarks.accuracy import architectures, zoo
from benchmarks.accuracy.forks import run_in_forks
from benchmarks.accuracy.other_fields import import_libraries_for
from benchmarks.accuracy.record import Case, run_steps
from benchmarks.accuracy.record_sweep import start_afresh

MODELS = zoo.ZOO | architectures.ZOO
HIGHEST_CAP = 4700 << 20  # fourteen workers with this cap fit on an 80 GB card


def on_the_gpu(model: nn.Module, dtype: torch.dtype | None) -> nn.Module:
    """A copy that is allocated as `cuda()` would. It is filled there, since copying is slow on a shared card."""

    def moved(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_cuda or (tensor.dim() and not tensor.is_floating_point()):
            return tensor.cuda()
        return torch.full_like(tensor, 0.01, device="cuda", dtype=dtype if tensor.is_floating_point() else None)

    shared = {id(weight): nn.Parameter(weight.data, weight.requires_grad) for weight in model.parameters()}
    return copy.deepcopy(model, shared)._apply(moved)


def attempt(model: nn.Module, case: Case, cap: int) -> tuple[int, int] | None:
    """The peaks of allocated and reserved, or None if it ran out of memory."""
    start_afresh()
    torch.cuda.set_per_process_memory_fraction(cap / torch.cuda.mem_get_info()[1])
    try:
        run_steps(on_the_gpu(model, torch.float16 if case["precision"] == "fp16" else torch.float32), case)
        torch.cuda.synchronize()
    except RuntimeError as error:  # cuDNN reports a lack of memory as a lack of engines
        if not isinstance(error, torch.OutOfMemoryError) and "unable to find an engine" not in str(error):
            raise
        return None
    return torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()


def highest_failing_cap(model: nn.Module, case: Case) -> Case:
    """It only ever lowers the cap, because cuDNN keeps the plans that a lack of memory made it choose."""
    cap, runs_in = case.get("highest_cap", HIGHEST_CAP), None
    while peaks := attempt(model, case, cap):
        allocated, runs_in = peaks  # any cap from what was reserved up to this one gives the same run
        spare = runs_in - allocated
        cap = runs_in - max(runs_in // 70, spare // 4 if case["mode"] == "train" else min(spare // 4, runs_in // 30))
    return {"fails_in": cap, "runs_in": runs_in}


def try_batches(picks: Iterable[int], attempt_batch: Callable[[int], object]) -> Case:
    """Runs each pick, and then larger batches until one fails."""
    found: Case = {"ran": [], "failed": []}

    def runs(batch: int) -> bool:
        ran = attempt_batch(batch) is not None
        found["ran" if ran else "failed"].append(batch)
        return ran

    for batch in sorted(set(picks)):
        runs(batch)
    # Each new batch costs cuDNN a search for plans, so the steps are coarse: the limit is found to about 3%.
    low, high = max(found["ran"], default=0), max(found["failed"], default=0)
    step = max(low // 16, 1)
    while low and high < low:
        low, high, step = (low + step, high, 2 * step) if runs(low + step) else (low, low + step, step)
    while low and high - low > max(low // 28, 1):
        middle = (low + high) // 2
        low, high = (middle, high) if runs(middle) else (low, middle)
    return found


def within_the_cap(model: nn.Module, case: Case) -> Case:
    return try_batches(case["picks"].values(), lambda batch: attempt(model, {**case, "batch": batch}, case["cap"]))


def record(cases: list[Case], out: Path, deadline: float) -> None:
    if time.monotonic() > deadline:
        return
    model = MODELS[cases[0]["model"]].build()
    for case in cases:
        found = within_the_cap(model, case) if "cap" in case else highest_failing_cap(model, case)
        with out.open("a") as lines:
            lines.write(json.dumps({**case, **found}, separators=(",", ":")) + "\n")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--workers", type=int, default=1, help="together their caps must leave room on the card")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="start no model after this time")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    deadline = time.monotonic() + arguments.seconds
    by_model = groupby(map(json.loads, arguments.cases.read_text().splitlines()), lambda case: case["model"])
    jobs = {name: partial(record, list(cases), arguments.out, deadline) for name, cases in by_model}
    import_libraries_for(jobs)
    gc.freeze()  # collections then skip the imported modules
    return bool(run_in_forks(jobs, arguments.workers, seconds_each=120))


if __name__ == "__main__":
    raise SystemExit(main())
