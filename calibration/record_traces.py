"""Record every request to the allocator that the operator cases and the model cases make on this machine's GPU.

python -m calibration.record_traces OUT_FOLDER --seconds 80
"""

from __future__ import annotations

import argparse
import gc
import json
import lzma
import multiprocessing
import os
import time
from pathlib import Path

import pynvml
import torch

from calibration.cases import OPERATORS, VARIANTS, run_model, run_operator
from calibration.model_cases import MODELS, variants_of

_OPERATOR_PROCESSES = 15
_SIGNS = {"alloc": 1, "free_requested": -1}


def requests_of(run, name: str, variant: str) -> dict:
    """An event is a size in bytes: positive to allocate and negative to free."""
    torch.cuda.memory._record_memory_history(context=None, clear_history=True)
    record = {"name": name, "variant": variant}
    try:
        record["strides"] = run(name, variant)
        torch.cuda.synchronize()
    except Exception as error:
        return record | {"error": repr(error)[:200]}
    history = torch.cuda.memory._snapshot()["device_traces"][0]
    return record | {"events": [_SIGNS[each["action"]] * each["size"] for each in history if each["action"] in _SIGNS]}


def record_operators(names: list[str]) -> list[dict]:
    records = []
    torch.cuda.init()
    gc.freeze()
    for name in names:
        for variant in VARIANTS:
            gc.collect()
            torch._C._cuda_clearCublasWorkspaces()
            records.append({"probe": "operator"} | requests_of(run_operator, name, variant))
    return records


def record_model(name: str, variant: str) -> list[dict]:
    for method in ("uniform_", "normal_", "erfinv_"):  # initial values change no size, and take most of the time
        original = getattr(torch.Tensor, method)
        setattr(torch.Tensor, method, lambda x, *a, fill=original, **k: fill(x, *a, **k) if x.is_cuda else x.zero_())
    record = {"probe": "model"} | requests_of(run_model, name, variant)
    record |= {"allocated": torch.cuda.max_memory_allocated(), "reserved": torch.cuda.max_memory_reserved()}
    pynvml.nvmlInit()
    running = pynvml.nvmlDeviceGetComputeRunningProcesses(pynvml.nvmlDeviceGetHandleByIndex(0))
    record["process"] = next((each.usedGpuMemory for each in running if each.pid == os.getpid()), None)
    return [record | {"ran_short": torch.cuda.memory_stats()["num_alloc_retries"] > 0}]


def work(job: tuple) -> list[dict]:
    torch.set_num_threads(1)
    return job[0](*job[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--seconds", type=float, default=120)
    parser.add_argument("--only", nargs="*", default=[*OPERATORS, *MODELS], help="the names of the cases")
    arguments = parser.parse_args()
    deadline, records = time.time() + arguments.seconds, []
    import timm  # noqa: F401 (imported once, before the forks)
    import transformers.modeling_utils  # noqa: F401

    names = [name for name in OPERATORS if name in arguments.only]
    parts = _OPERATOR_PROCESSES
    jobs: list[tuple] = [(record_operators, names[start::parts]) for start in range(min(parts, len(names)))]
    jobs += [
        (record_model, name, variants_of(name)[at]) for at in range(4) for name in MODELS if name in arguments.only
    ]
    with multiprocessing.get_context("fork").Pool(16, maxtasksperchild=1) as pool:
        results = pool.imap_unordered(work, jobs)
        try:
            for _ in jobs:
                records += results.next(max(0.0, deadline - time.time()))
        except multiprocessing.TimeoutError:
            print("The time ran out.")
    for probe in ("operator", "model"):
        kept = sorted((each for each in records if each["probe"] == probe), key=lambda each: each["name"])
        print(probe, len(kept), "records,", sum("error" in each for each in kept), "failed")
        with lzma.open(arguments.out / f"{probe}.jsonl.xz", "wt", preset=2) as out:
            out.writelines(json.dumps(each, separators=(",", ":")) + "\n" for each in kept)


if __name__ == "__main__":
    main()
