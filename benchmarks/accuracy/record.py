"""Measures the zoo's native PyTorch models on a CUDA GPU, each case in a process of its own.

    python -m benchmarks.accuracy.record CASES.jsonl [--workers N] > MEASURED.jsonl

A case is a line as in zoo_peaks.jsonl, whose figures are replaced. With a "cap", the allocator is limited to that
many bytes, and "ran" tells whether the steps did.
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import os
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import pynvml
import torch
from torch.nn import functional as F

Case = dict[str, Any]
OPTIMIZERS = {"adamw": torch.optim.AdamW, "sgd-momentum": partial(torch.optim.SGD, momentum=0.9)}


def batch_of(case: Case, dtype: torch.dtype) -> list[torch.Tensor]:
    tensors = {
        name: torch.ones(case["batch"], *shape, device="cuda", dtype=dtype if name == "input" else torch.int64)
        for name, shape in case["inputs"].items()
    }
    if "attention_mask" in tensors:
        tensors["attention_mask"][:, -7:] = 0  # transformers drops a mask that hides nothing
    return list(tensors.values())


def loss_of(output: torch.Tensor, kind: str) -> torch.Tensor:
    if kind == "mean":
        return output.mean()
    scores = output.flatten(0, 1) if output.dim() == 3 else output
    return F.cross_entropy(scores, scores.new_zeros(scores[:, 0].shape, dtype=torch.int64))


def prepare(model: torch.nn.Module, case: Case) -> Callable[[], None]:
    """Puts the model and one batch on the GPU, and returns the function that runs one step."""
    training, dtype = case["mode"] == "train", torch.float16 if case["precision"] == "fp16" else torch.float32
    model.to(dtype).cuda().train(training)
    inputs = batch_of(case, dtype)
    optimizer = OPTIMIZERS[case["optimizer"]](model.parameters(), lr=1e-5) if case["optimizer"] != "none" else None

    def step() -> None:
        model.zero_grad()
        with torch.inference_mode(not training), torch.autocast("cuda", torch.bfloat16, "amp" in case["precision"]):
            output = model(*inputs)
            loss = loss_of(output, case["loss"]) if training else None
        if loss is not None:
            loss.backward()  # type: ignore[no-untyped-call]
        if optimizer:
            optimizer.step()

    return step


def run_steps(model: torch.nn.Module, case: Case) -> None:
    step = prepare(model, case)
    for _ in range(case.get("steps", 3)):
        step()


def peaks() -> Case:
    torch.cuda.synchronize()
    pynvml.nvmlInit()
    users = pynvml.nvmlDeviceGetComputeRunningProcesses(pynvml.nvmlDeviceGetHandleByIndex(0))
    process = next((user.usedGpuMemory for user in users if user.pid == os.getpid()), None)
    return {
        "allocated": torch.cuda.max_memory_allocated(),
        "reserved": torch.cuda.max_memory_reserved(),
        "process": process,
    }


def measure(zoo: str, case: Case) -> Case:
    torch.set_num_threads(1)
    model = import_module(zoo).ZOO[case["model"]].build()
    if "cap" in case:
        torch.cuda.set_per_process_memory_fraction(case["cap"] / torch.cuda.mem_get_info()[1])
    try:
        run_steps(model, case)
    except RuntimeError as error:  # cuDNN reports a lack of memory in its own words
        return {**case, "ran": False, "error": str(error)[:200]}
    return {**case, **peaks(), "ran": True}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", type=Path)
    parser.add_argument("--workers", type=int, default=1, help="together they must leave room on the card")
    parser.add_argument("--zoo", default="benchmarks.accuracy.zoo", help="the module whose ZOO has the models")
    arguments = parser.parse_args()
    cases = map(json.loads, arguments.cases.read_text().splitlines())
    import_module(arguments.zoo)  # once, before the forks
    with multiprocessing.get_context("fork").Pool(arguments.workers, maxtasksperchild=1) as pool:
        for result in pool.imap_unordered(partial(measure, arguments.zoo), cases):
            print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
