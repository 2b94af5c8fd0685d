"""Records the sweep's architectures on a CUDA GPU, as FOLDER/peaks.jsonl and an allocation trace for each case.

python -m benchmarks.accuracy.record_sweep FOLDER [--only MODEL ...] [--workers N]
"""

from __future__ import annotations

import argparse
import copy
import gc
import json
import sys
from functools import partial
from pathlib import Path

import torch
import torch._dynamo  # optimizers import it, which is slow, so that happens once, before the forks
from torch.profiler import record_function

from benchmarks.accuracy.allocation_trace import allocations_written_to
from benchmarks.accuracy.architectures import ZOO
from benchmarks.accuracy.forks import run_in_forks
from benchmarks.accuracy.other_fields import import_libraries_for
from benchmarks.accuracy.record import Case, peaks, prepare

# Starting CUDA takes longer than a case, so a process runs two. Training loads the kernels of inference anyway.
PAIRS = {
    "fp32": (("infer", "fp32", "none", 1), ("train", "fp32", "adamw", 1)),
    "half": (("infer", "fp16", "none", 2), ("train", "amp-bf16", "adamw", 1)),
}


def measure(model: torch.nn.Module, case: Case, folder: Path) -> Case:
    with allocations_written_to(folder / f"{case['model']}.{case['mode']}.{case['precision']}.csv"):
        with record_function("setup"):
            step = prepare(copy.deepcopy(model), case)
        for label in ("step1", "step2"):
            with record_function(label):
                step()
    step()
    return {**case, **peaks()}


def start_afresh() -> None:
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()


def record_pair(name: str, pair: str, folder: Path) -> None:
    entry = ZOO[name]
    model = entry.build()
    for mode, precision, optimizer, batches in PAIRS[pair]:
        case = {"model": name, "inputs": entry.inputs, "batch": batches * entry.batch, "mode": mode}
        case |= {"precision": precision, "optimizer": optimizer, "loss": entry.loss}
        if left_over := torch.cuda.memory_reserved():
            case["left_by_the_case_before"] = left_over
        try:
            line = json.dumps(measure(model, case, folder), separators=(",", ":"))
            with (folder / "peaks.jsonl").open("a") as recorded:
                recorded.write(line + "\n")
        except RuntimeError as error:  # some models don't run in half precision
            print(f"{name}.{mode}.{precision} was not recorded: {str(error)[:200]!r}", file=sys.stderr)
        start_afresh()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", choices=ZOO, default=list(ZOO), metavar="MODEL")
    parser.add_argument("--workers", type=int, default=1, help="together they must leave room on the card")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    import_libraries_for(arguments.only)
    gc.freeze()  # collections then skip the imported modules
    jobs = {
        f"{name}.{pair}": partial(record_pair, name, pair, arguments.folder)
        for name in arguments.only
        for pair in PAIRS
    }
    return bool(run_in_forks(jobs, arguments.workers, seconds_each=90))


if __name__ == "__main__":
    sys.exit(main())
