"""Runs the jobs of calibration.jobs on a CUDA GPU, with the allocator capped.

    python -m calibration.long_runs CASES.jsonl OUT.jsonl [--workers N] [--seconds S]

A case has a "job", a "batch", a number of "steps", a "seed" and a "cap". The result adds how many steps were "done"
under that cap, whether one "ran_out" of memory, and the peaks.

- With "record", it also has "requests", a list for each step and one before them for the set-up. A positive number
  asks for that many bytes, and -n frees the nth request. Only those over 1 MiB are kept.
- With "shares", it then runs again under each of these multiples of the peak of allocated, from the lowest to the
  highest. "attempts" has each cap, with the steps that were done and whether it ran out of memory.
- With "fills_the_card", those caps are made by taking the rest of the card, which needs one worker. That is for
  cudaMallocAsync, whose pool a memory fraction doesn't bound.
"""

from __future__ import annotations

import argparse
import ctypes
import gc
import json
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path

import torch
import torch._dynamo  # optimizers import it, which is slow, so that happens once, before the forks

from benchmarks.accuracy.forks import run_in_forks
from benchmarks.accuracy.record_sweep import start_afresh
from calibration.jobs import JOBS, Batches, steps_of
from calibration.limits import on_the_gpu
from calibration.margin import Case, read_cases
from memest.units import MIB


class RequestLog:
    def __init__(self) -> None:
        self.steps: list[list[int]] = []
        self._numbers: dict[int, int] = {}  # of the live requests, by address
        self._count = 0
        torch.cuda.memory._record_memory_history(context=None, clear_history=True)

    def end_step(self) -> None:
        self.steps.append([])
        for event in torch.cuda.memory._snapshot()["device_traces"][0]:
            if event["action"] == "alloc" and event["size"] > MIB:
                self._count = self._numbers[event["addr"]] = self._count + 1
                self.steps[-1].append(event["size"])
            elif event["action"] == "free_completed" and event["size"] > MIB:
                self.steps[-1].append(-self._numbers.pop(event["addr"]))
        torch.cuda.memory._record_memory_history(context=None, clear_history=True)


def attempt(model: torch.nn.Module | None, case: Case, cap: int, deadline: float, record: bool = False) -> Case:
    """Without a `model` to copy, the job makes its own."""
    start_afresh()
    torch.manual_seed(case["seed"])
    torch.cuda.set_per_process_memory_fraction(cap / torch.cuda.mem_get_info()[1])
    job, log = JOBS[case["job"]], RequestLog() if record else None
    elements, ran_out = [], False
    try:
        model = job.model().cuda() if model is None else on_the_gpu(model, None)
        if log:
            log.end_step()
        for count in steps_of(job, model, Batches(job, case["batch"], case["steps"], case["seed"])):
            elements.append(count)
            if log:
                log.end_step()
            if time.monotonic() > deadline:
                break
    except RuntimeError as error:  # cuDNN reports a lack of memory as a lack of engines
        if not isinstance(error, torch.OutOfMemoryError) and "unable to find an engine" not in str(error):
            raise
        ran_out = True
    if log:
        torch.cuda.memory._record_memory_history(None)
    peaks = {"allocated": torch.cuda.max_memory_allocated(), "reserved": torch.cuda.max_memory_reserved()}
    found = {"done": len(elements), "ran_out": ran_out, **peaks}
    return found | ({"requests": log.steps, "elements": elements} if log else {})


@contextmanager
def leaving_free(size: int) -> Iterator[None]:
    start_afresh()
    driver, address = ctypes.CDLL("libcuda.so.1"), ctypes.c_uint64()
    taken = torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - size
    assert not driver.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(taken))
    yield
    driver.cuMemFree_v2(address)


def record(case: Case, out: Path, deadline: float) -> None:
    shares, now = case.get("shares", ()), time.monotonic()
    found = attempt(
        None, case, case["cap"], deadline - 0.3 * (deadline - now) * bool(shares), case.get("record", False)
    )
    model = JOBS[case["job"]].model() if shares and case["job"] != "index" else None
    for share in shares:
        if time.monotonic() < deadline:
            cap = min(int(share * found["allocated"]), case["cap"])
            with leaving_free(cap) if case.get("fills_the_card") else nullcontext():
                again = attempt(model, case | {"steps": found["done"]}, cap, deadline)
            found.setdefault("attempts", []).append((cap, again["done"], again["ran_out"]))
            if again["done"] > 20 and not again["ran_out"]:
                break
    with out.open("ab", buffering=0) as lines:
        lines.write(json.dumps(case | found, separators=(",", ":")).encode() + b"\n")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--workers", type=int, default=1, help="together their caps must leave room on the card")
    parser.add_argument("--seconds", type=float, default=3600, help="every run ends at its first step after this time")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    gc.freeze()
    deadline = time.monotonic() + arguments.seconds
    cases = enumerate(read_cases(arguments.cases))
    jobs = {f"{at} {case['job']}": partial(record, case, arguments.out, deadline) for at, case in cases}
    return bool(run_in_forks(jobs, arguments.workers, seconds_each=arguments.seconds + 15))


if __name__ == "__main__":
    raise SystemExit(main())
